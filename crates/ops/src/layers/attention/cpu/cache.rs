//! Keys and values whose rows lie anywhere in a cache.

use bytemuck::{Pod, cast_slice_mut};
use shardline_core::{DType, Tensor};
use shardline_cpu::Cpu;
use shardline_cpu::buffer::{Output, read};
use shardline_cpu::gemm::matrix::{Matrix, Values};
use shardline_cpu::simd::prefetch;

pub const CACHE_LINE: usize = 64;

/// One head of some rows of a cache `[rows, heads, size]`.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub cache: &'a Tensor,
    pub head: usize,
    pub rows: &'a [i32],
}

impl Rows<'_> {
    #[inline(always)]
    fn start(&self, row: i32) -> usize {
        (row as usize * self.cache.shape()[1] + self.head) * self.cache.shape()[2]
    }

    /// Brings the rows together, in the cache's type. It asks for those that come `next`, as no hardware foresees them.
    pub fn gather<'b>(self, next: Self, buffer: &'b mut [f32]) -> Matrix<'b> {
        let values = match self.cache.dtype() {
            DType::BF16 => Values::BF16(self.copy(next, cast_slice_mut(buffer))),
            DType::F16 => Values::F16(self.copy(next, cast_slice_mut(buffer))),
            _ => Values::F32(self.copy(next, buffer)),
        };
        let size = self.cache.shape()[2];
        Matrix::new(values, 0, [self.rows.len(), size], size)
    }

    fn copy<T: Pod>(self, next: Self, buffer: &mut [T]) -> &[T] {
        let ([own, later], [size, later_size]) =
            ([self, next].map(|one| read::<T>(one.cache)), [self, next].map(|one| one.cache.shape()[2]));
        for (index, (&row, target)) in self.rows.iter().zip(buffer.chunks_exact_mut(size)).enumerate() {
            if let Some(&row) = next.rows.get(index) {
                let wanted = &later[next.start(row)..][..later_size];
                wanted.chunks(CACHE_LINE / size_of::<T>()).for_each(|line| prefetch(line.as_ptr()));
            }
            target.copy_from_slice(&own[self.start(row)..][..size]);
        }
        &buffer[..self.rows.len() * size]
    }
}

/// It is one task, so rows that repeat do no harm.
pub fn store(cpu: &Cpu, cache: &Tensor, rows: &Tensor, x: &Tensor) {
    let bytes = x.bytes() / rows.len();
    cpu.pool().run(1, |_, _| {
        for (&row, values) in read::<i32>(rows).iter().zip(read::<u8>(x).chunks_exact(bytes)) {
            let start = row as usize * bytes;
            // SAFETY: no other task runs.
            unsafe { Output::<u8>::of(cache).slice(start..start + bytes) }.copy_from_slice(values);
        }
    });
}
