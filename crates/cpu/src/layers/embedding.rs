use shardline_core::ops::layers::{Destination, EmbeddingKernels};
use shardline_core::{DType, Result, Tensor};

use super::tiles::{TASK, add_to, elements_of, rows_in, run_with_buffers};
use crate::Cpu;
use crate::buffer::{Output, read};
use crate::simd::read_f32;

/// Reads checked ids of either integer type.
fn id_reader(ids: &Tensor) -> impl Fn(usize) -> usize + Sync {
    let wide = (ids.dtype() == DType::I64).then(|| read::<i64>(ids));
    let narrow = read::<i32>(ids);
    move |index| wide.map_or_else(|| narrow[index] as usize, |wide| wide[index] as usize)
}

impl EmbeddingKernels for Cpu {
    fn take_rows(&self, table: &Tensor, ids: &Tensor, out: &Tensor) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let (row_bytes, id_at) = (out.bytes() / ids.len(), id_reader(ids));
        let (table, out) = (read::<u8>(table), Output::<u8>::of(out));
        self.pool().run_ranges(ids.len(), rows_in(TASK * size_of::<f32>(), row_bytes), |rows, _| {
            // SAFETY: tasks have separate rows.
            let targets = unsafe { out.slice(elements_of(&rows, row_bytes)) };
            for (target, row) in targets.chunks_exact_mut(row_bytes).zip(rows) {
                target.copy_from_slice(&table[id_at(row) * row_bytes..][..row_bytes]);
            }
        });
        Ok(())
    }

    fn embedding_backward(
        &self,
        ids: &Tensor,
        padding: Option<usize>,
        gradient: &Tensor,
        out: &Destination,
    ) -> Result<()> {
        let (isa, width, table) = (self.isa(), out.tensor.shape()[1], Output::<f32>::of(&out.tensor));
        if !out.accumulate {
            // SAFETY: tasks have separate ranges.
            self.pool().run_ranges(out.tensor.len(), TASK, |range, _| unsafe { table.slice(range) }.fill(0.0));
        }
        // All uses of an id fall to one task, which adds them in order, so the number of tasks changes nothing.
        let (tasks, id_at) = (gradient.len().div_ceil(TASK).min(self.pool().threads()), id_reader(ids));
        run_with_buffers(self, tasks, 1, width, |task, [buffer]| {
            for row in 0..ids.len() {
                let id = id_at(row);
                if id % tasks == task.start && Some(id) != padding {
                    // SAFETY: tasks have separate ids.
                    let target = unsafe { table.slice(id * width..(id + 1) * width) };
                    add_to(isa, target, read_f32(isa, gradient, row * width..(row + 1) * width, buffer));
                }
            }
        })
    }
}
