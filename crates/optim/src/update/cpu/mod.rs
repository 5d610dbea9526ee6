//! Optimizer updates and gradient norms. Each is one launch over blocks of all parameters.

mod coded;
mod denormals;
mod rules;
mod squares;
mod step;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use shardline_core::{DType, Result, Tensor};
use shardline_cpu::Cpu;
use shardline_cpu::buffer::read;
use shardline_cpu::simd::dispatch;

use crate::update::{SquareSum, Update, UpdateKernels};
use denormals::Flushing;
use squares::squared_sum;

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

impl UpdateKernels for Cpu {
    fn squared_sums(&self, tensors: &[&Tensor]) -> Result<Vec<SquareSum>> {
        let blocks = Blocks::of(tensors.iter().map(|tensor| tensor.len()));
        let sums: Vec<_> = tensors.iter().map(|_| Mutex::new(SquareSum::default())).collect();
        self.pool().run(blocks.count, |block, _| {
            let _flushing = Flushing::begin();
            let (index, range) = blocks.locate(block);
            let part = match tensors[index].dtype() {
                DType::F64 => dispatch!(self.isa(), _V => squared_sum::<f64>(&read(tensors[index])[range])),
                _ => dispatch!(self.isa(), _V => squared_sum::<f32>(&read(tensors[index])[range])),
            };
            let mut sum = sums[index].lock().unwrap_or_else(PoisonError::into_inner);
            *sum = sum.plus(part);
        });
        Ok(sums.into_iter().map(|sum| sum.into_inner().unwrap_or_else(PoisonError::into_inner)).collect())
    }

    fn update(&self, updates: &[&Update]) -> Result<()> {
        let blocks = Blocks::of(updates.iter().map(|update| update.initial_state.map_or(0, |_| update.weight.len())));
        self.pool().run(blocks.count, |block, _| {
            let (index, range) = blocks.locate(block);
            // SAFETY: blocks do not overlap, and the batch has checked that written tensors do not either.
            unsafe { step::initialize_block(self.isa(), updates[index], range) };
        });
        let blocks = Blocks::of(updates.iter().map(|update| update.positions()));
        self.pool().run(blocks.count, |block, _| {
            let _flushing = Flushing::begin();
            let (index, range) = blocks.locate(block);
            let (isa, update) = (self.isa(), updates[index]);
            // SAFETY: as above.
            unsafe {
                match update.edges {
                    Some(edges) => coded::update_blocks(isa, update, edges, range),
                    None => step::update_block(isa, update, range),
                }
            }
        });
        Ok(())
    }
}
