use shardline_core::ops::layers::{Distribution, RandomKernels};
use shardline_core::random::{Dropout, NormalStream, SEQUENCE_ROW, Stream};
use shardline_core::{Result, Tensor};

use super::tiles::{TASK, TILE, row_pieces, run_with_buffers};
use crate::buffer::read;
use crate::random::{fill_columns, keep_factors};
use crate::simd::{dispatch, produce_f32, read_f32};
use crate::{Cpu, Isa};

fn drop_columns(isa: Isa, dropout: Dropout, stream: Stream, first_column: u32, x: &[f32], out: &mut [f32]) {
    keep_factors(isa, dropout, stream, first_column, out);
    dispatch!(isa, _V => {
        for (out, x) in out.iter_mut().zip(x) {
            *out *= x;
        }
    })
}

fn draw(isa: Isa, distribution: Distribution, key: u64, row: u64, first_column: u32, out: &mut [f32]) {
    match distribution {
        Distribution::Normal { mean, std } => {
            let stream = NormalStream::new(key, row);
            fill_columns(
                isa,
                first_column,
                out,
                #[inline(always)]
                move |column| mean + std * stream.normal(column),
            );
        }
        Distribution::Uniform { low, high } => {
            let stream = Stream::new(key, row, 0);
            fill_columns(isa, first_column, out, move |column| low + (high - low) * stream.uniform(column));
        }
    }
}

impl RandomKernels for Cpu {
    fn dropout(&self, dropout: Dropout, key: u64, row_keys: &Tensor, x: &Tensor, out: &Tensor) -> Result<()> {
        let (isa, row_keys) = (self.isa(), read::<u64>(row_keys));
        let width = x.len() / row_keys.len();
        run_with_buffers(self, x.len(), TASK, TILE, |task, [x_buffer, out_buffer]| {
            for (row, columns) in row_pieces(task, width) {
                let range = row * width + columns.start..row * width + columns.end;
                let (x, stream) = (read_f32(isa, x, range.clone(), x_buffer), Stream::new(key, row_keys[row], 0));
                let fill = |out: &mut [f32]| drop_columns(isa, dropout, stream, columns.start as u32, x, out);
                // SAFETY: tasks have separate ranges.
                unsafe { produce_f32(isa, out, range, out_buffer, fill) };
            }
        })
    }

    fn fill_random(&self, distribution: Distribution, key: u64, start: usize, out: &Tensor) -> Result<()> {
        let isa = self.isa();
        run_with_buffers(self, out.len(), TASK, TILE, |task, [buffer]| {
            for (row, columns) in row_pieces(start + task.start..start + task.end, SEQUENCE_ROW) {
                let first = row * SEQUENCE_ROW + columns.start - start;
                let fill = |out: &mut [f32]| draw(isa, distribution, key, row as u64, columns.start as u32, out);
                // SAFETY: tasks have separate ranges.
                unsafe { produce_f32(isa, out, first..first + columns.len(), buffer, fill) };
            }
        })
    }
}
