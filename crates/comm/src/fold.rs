//! Elementwise reductions over several inputs, in their order. The loops are simple enough to be vectorized.

use std::ops::Add;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use shardline_core::DType;

use crate::ReduceOp;

/// Elements that pass through all inputs while they are in the first-level cache.
const TILE: usize = 1024;

#[derive(Clone, Copy)]
pub struct Folding {
    pub source: DType,
    /// The source type, or f64 for f32 sources.
    pub target: DType,
    pub op: ReduceOp,
    /// Whether the target's content is the first operand.
    pub accumulate: bool,
}

impl Folding {
    pub fn plain(dtype: DType, op: ReduceOp) -> Self {
        Self { source: dtype, target: dtype, op, accumulate: false }
    }

    /// All slices are aligned and have the same number of elements.
    pub fn apply(self, target: &mut [u8], inputs: &[&[u8]]) {
        match (self.source, self.target) {
            _ if inputs.is_empty() && self.accumulate => {}
            _ if inputs.is_empty() => target.fill(0),
            (DType::F32, DType::F64) => self.fold::<f32, f64>(target, inputs),
            (DType::F32, _) => self.fold::<f32, f32>(target, inputs),
            (DType::F64, _) => self.fold::<f64, f64>(target, inputs),
            (DType::I32, _) => self.fold::<i32, i32>(target, inputs),
            (DType::I64, _) => self.fold::<i64, i64>(target, inputs),
            (DType::Bool, _) => self.fold::<u8, u8>(target, inputs),
            (DType::BF16, _) => self.fold_halves::<bf16>(target, inputs),
            (DType::F16, _) => self.fold_halves::<f16>(target, inputs),
        }
    }

    fn fold<S: Pod + Into<T>, T: Number>(self, target: &mut [u8], inputs: &[&[u8]]) {
        for (tile, totals) in cast_slice_mut::<u8, T>(target).chunks_mut(TILE).enumerate() {
            for (index, input) in inputs.iter().enumerate() {
                self.combine(index, totals, &cast_slice::<u8, S>(input)[tile * TILE..]);
            }
        }
    }

    fn fold_halves<H: Pod>(self, target: &mut [u8], inputs: &[&[u8]])
    where
        [H]: HalfFloatSliceExt,
    {
        assert!(!self.accumulate, "16-bit targets do not accumulate");
        let (mut totals, mut values) = ([0f32; TILE], [0f32; TILE]);
        for (tile, results) in cast_slice_mut::<u8, H>(target).chunks_mut(TILE).enumerate() {
            let (totals, values) = (&mut totals[..results.len()], &mut values[..results.len()]);
            for (index, input) in inputs.iter().enumerate() {
                cast_slice::<u8, H>(input)[tile * TILE..][..values.len()].convert_to_f32_slice(values);
                self.combine(index, totals, values);
            }
            results.convert_from_f32_slice(totals);
        }
    }

    /// Brings the values of the input at `index` into the totals.
    fn combine<S: Pod + Into<T>, T: Number>(self, index: usize, totals: &mut [T], values: &[S]) {
        let pairs = totals.iter_mut().zip(values.iter().map(|&value| value.into()));
        match self.op {
            _ if index == 0 && !self.accumulate => pairs.for_each(|(total, value)| *total = value),
            ReduceOp::Sum => pairs.for_each(|(total, value)| *total = total.plus(value)),
            ReduceOp::Max => pairs.for_each(|(total, value)| *total = total.replaced_if(value > *total, value)),
            ReduceOp::Min => pairs.for_each(|(total, value)| *total = total.replaced_if(value < *total, value)),
        }
    }
}

trait Number: Pod + PartialOrd {
    fn plus(self, other: Self) -> Self;

    /// A NaN always wins, so that no reduction hides it.
    fn replaced_if(self, is_better: bool, other: Self) -> Self {
        if is_better | other.partial_cmp(&other).is_none() { other } else { self }
    }
}

macro_rules! numbers {
    ($plus:ident: $($number:ty),+) => {
        $(impl Number for $number {
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }
        })+
    };
}

numbers!(add: f32, f64);
numbers!(wrapping_add: i32, i64, u8);
