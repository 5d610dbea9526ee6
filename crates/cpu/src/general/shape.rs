use bytemuck::Pod;
use shardline_core::ops::general::{ShapeKernels, Strided};
use shardline_core::{Result, Tensor};

use super::number::with_word;
use super::strided::walk;
use super::tiles::{GRAIN, pieces, row_runs, split_output};
use crate::Cpu;
use crate::buffer::{Output, read};

/// A transposition goes in blocks of this side, so that it uses all of each cache line that it fetches.
const BLOCK: usize = 32;

fn copy_strided<W: Pod + Sync>(cpu: &Cpu, x: &Strided, out: &Tensor) {
    let (source, levels) = (read::<W>(&x.tensor), &x.levels[..]);
    match *levels {
        [.., _, (width, step)] if step > 1 && width > BLOCK => {
            split_output(cpu, out, GRAIN.next_multiple_of(BLOCK * width), &|range, target| {
                for band in pieces(0..range.len(), BLOCK * width) {
                    for columns in pieces(0..width, BLOCK) {
                        for first in band.clone().step_by(width).map(|row| row + columns.start) {
                            walk(source, levels, range.start + first, &mut target[first..][..columns.len()]);
                        }
                    }
                }
            });
        }
        _ => split_output(cpu, out, GRAIN, &|range, target| walk(source, levels, range.start, target)),
    }
}

impl ShapeKernels for Cpu {
    fn copy_strided(&self, x: &Strided, out: &Tensor) -> Result<()> {
        with_word!(out.dtype(), W => copy_strided::<W>(self, x, out));
        Ok(())
    }

    fn concat_rows(&self, parts: &[Tensor], rows: usize, out: &Tensor) -> Result<()> {
        let (output, out_width, pool) = (Output::<u8>::of(out), out.bytes() / rows, self.pool());
        let mut offset = 0;
        for part in parts {
            let (source, width) = (read::<u8>(part), part.bytes() / rows);
            pool.run_ranges(source.len(), 4 * GRAIN, |range, _| {
                for (row, columns, places) in row_runs(range.clone(), width) {
                    let start = row * out_width + offset + columns.start;
                    // SAFETY: each byte of the part has a place of its own in the output, and belongs to one task.
                    let target = unsafe { output.slice(start..start + columns.len()) };
                    target.copy_from_slice(&source[range.clone()][places]);
                }
            });
            offset += width;
        }
        Ok(())
    }
}
