//! Optimizer updates and gradient norms. Each is one launch over blocks of all parameters.

mod denormals;
mod rules;
mod step;

use std::ops::Range;

use bytemuck::Pod;
use shardline_core::ops::update::{Update, UpdateKernels};
use shardline_core::{DType, Result, Tensor};

use crate::Cpu;
use crate::buffer::{Output, read};
use crate::simd::{dispatch, prefetch};
use denormals::Flushing;

/// Elements per task: long enough for the hardware's prefetch to settle.
const BLOCK: usize = 1 << 16;

/// Numbers the blocks of several tensors in one sequence.
struct Blocks {
    /// Each tensor's length and block numbers.
    tensors: Vec<(usize, Range<usize>)>,
    count: usize,
}

impl Blocks {
    fn of(lengths: impl Iterator<Item = usize>) -> Self {
        let mut blocks = Self { tensors: Vec::new(), count: 0 };
        for length in lengths {
            let first = blocks.count;
            blocks.count += length.div_ceil(BLOCK);
            blocks.tensors.push((length, first..blocks.count));
        }
        blocks
    }

    /// A block's tensor, and its elements there.
    fn locate(&self, block: usize) -> (usize, Range<usize>) {
        let tensor = self.tensors.partition_point(|(_, numbers)| numbers.end <= block);
        let (length, numbers) = &self.tensors[tensor];
        let start = (block - numbers.start) * BLOCK;
        (tensor, start..(start + BLOCK).min(*length))
    }
}

/// The compiler turns the fixed set of sums into f64 vectors. An f32's square is exact in them and cannot overflow.
#[inline(always)]
fn squared_sum<T: Pod + Into<f64>>(values: &[T]) -> f64 {
    const SUMS: usize = 32;
    const AHEAD: usize = 1024;
    let mut sums = [0.0; SUMS];
    let (body, rest) = values.as_chunks::<SUMS>();
    let mut padded = [T::zeroed(); SUMS];
    padded[..rest.len()].copy_from_slice(rest);
    for chunks in [body, &[padded]] {
        for chunk in chunks {
            for line in [0, SUMS / 2] {
                prefetch(chunk.as_ptr().wrapping_add(AHEAD + line));
            }
            for lane in 0..SUMS {
                let value: f64 = chunk[lane].into();
                sums[lane] += value * value;
            }
        }
    }
    sums.iter().sum()
}

impl UpdateKernels for Cpu {
    fn squared_sums(&self, tensors: &[&Tensor]) -> Result<Vec<f64>> {
        let blocks = Blocks::of(tensors.iter().map(|tensor| tensor.len()));
        let mut partial = self.scratch::<f64>(blocks.count)?;
        let output = Output::from_slice(&mut partial);
        self.pool().run(blocks.count, |block, _| {
            let _flushing = Flushing::begin();
            let (index, range) = blocks.locate(block);
            // SAFETY: each task writes the one element that has its number.
            let sum = unsafe { &mut output.slice(block..block + 1)[0] };
            *sum = match tensors[index].dtype() {
                DType::F64 => dispatch!(self.isa(), _V => squared_sum::<f64>(&read(tensors[index])[range])),
                _ => dispatch!(self.isa(), _V => squared_sum::<f32>(&read(tensors[index])[range])),
            };
        });
        Ok(blocks.tensors.into_iter().map(|(_, numbers)| partial[numbers].iter().sum()).collect())
    }

    fn update(&self, updates: &[&Update]) -> Result<()> {
        let blocks = Blocks::of(updates.iter().map(|update| update.weight.len()));
        self.pool().run(blocks.count, |block, _| {
            let _flushing = Flushing::begin();
            let (index, range) = blocks.locate(block);
            // SAFETY: blocks do not overlap, and the batch has checked that written tensors do not either.
            unsafe { step::update_block(self.isa(), updates[index], range) };
        });
        Ok(())
    }
}
