//! Squared norms, as [`SquareSum`] defines them. The compiler turns the loops into vectors.

use bytemuck::Pod;
use shardline_cpu::simd::{MAX_LANES, prefetch};

use crate::update::SquareSum;

/// Elements that are read twice while they are in the first-level cache.
const TILE: usize = 512;
/// How far ahead they are fetched, so that memory is not idle during the second reading.
const AHEAD: usize = 2 * TILE;

pub trait Element: Pod + Into<f64> {
    /// The one with the greatest magnitude, or a NaN if there is any.
    fn largest(values: &[Self]) -> Self;
}

macro_rules! elements {
    ($($float:ty: $bits:ty),+) => {
        $(impl Element for $float {
            #[inline(always)]
            fn largest(values: &[Self]) -> Self {
                Self::from_bits(values.iter().fold(0, |most: $bits, value| most.max(value.abs().to_bits())))
            }
        })+
    };
}

elements!(f32: u32, f64: u64);

#[inline(always)]
fn of_tile<T: Element>(values: &[T]) -> SquareSum {
    let largest: f64 = T::largest(values).into();
    let bin = SquareSum::bin_of(largest * largest);
    let (coarse, fine) = (SquareSum::rounder(bin), SquareSum::rounder(bin - 1));
    let (mut high, mut low) = (0u64, 0u64);
    for &value in values {
        let value: f64 = value.into();
        let square = value * value;
        let rounded = square + coarse;
        high = high.wrapping_add(rounded.to_bits());
        low = low.wrapping_add((square - (rounded - coarse) + fine).to_bits());
    }
    // Each term brought the rounder's own bits along.
    let units = |sum: u64, rounder: f64| sum.wrapping_sub((values.len() as u64).wrapping_mul(rounder.to_bits())) as i64;
    SquareSum::new(bin, units(high, coarse), units(low, fine))
}

#[inline(always)]
pub fn squared_sum<T: Element>(values: &[T]) -> SquareSum {
    // A loop, since an iterator's closure would not be compiled for the caller's instruction set.
    let mut sum = SquareSum::default();
    for tile in values.chunks(TILE) {
        (0..TILE).step_by(MAX_LANES).for_each(|at| prefetch(tile.as_ptr().wrapping_add(AHEAD + at)));
        sum = sum.plus(of_tile(tile));
    }
    sum
}

#[cfg(test)]
mod tests {
    use crate::update::UpdateKernels;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use shardline_core::Tensor;

    use super::*;
    use shardline_cpu::{Cpu, Isa};

    /// Magnitudes that span several bins, in runs so that whole tiles differ in their largest.
    fn values() -> impl Strategy<Value = Vec<f32>> {
        let run = (-60..60, prop::collection::vec(-1f32..1.0, 0..3000))
            .prop_map(|(exponent, run)| run.into_iter().map(|value| value * 2f32.powi(exponent)).collect::<Vec<_>>());
        prop::collection::vec(run, 1..5).prop_map(|runs| runs.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_cut_or_order_changes_a_sum(values in values(), slot in 1..5000usize) {
            let whole = squared_sum(&values);
            let reversed: Vec<_> = values.iter().rev().copied().collect();
            let cpu = Cpu::start(Isa::choose(None).unwrap(), 1).unwrap();
            let shards: Vec<_> = reversed.chunks(slot).map(|shard| Tensor::from_slice(cpu, &[shard.len()], shard).unwrap()).collect();
            let sums = cpu.squared_sums(&shards.iter().collect::<Vec<_>>()).unwrap();
            prop_assert_eq!(sums.into_iter().map(|sum| SquareSum::from_bytes(&sum.to_bytes())).sum::<SquareSum>(), whole);

            let plain: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
            prop_assert!((whole.value() - plain).abs() <= 1e-10 * plain);
        }
    }

    #[test]
    fn extremes_are_kept() {
        let of = |values: &[f32]| squared_sum(values).value();
        assert_eq!(of(&[]), 0.0);
        assert_eq!(of(&[f32::MAX, -f32::MAX]), 2.0 * f64::from(f32::MAX).powi(2));
        assert_eq!(of(&[f32::MIN_POSITIVE]), f64::from(f32::MIN_POSITIVE).powi(2));
        assert_eq!(of(&[1.0, f32::NEG_INFINITY]), f64::INFINITY);
        assert!(of(&[f32::INFINITY, f32::NAN, 1.0]).is_nan());
        assert!(squared_sum(&[f32::NAN]).plus(squared_sum(&[f32::INFINITY])).value().is_nan());
        assert_eq!(squared_sum(&[1e200f64]).value(), f64::INFINITY);
    }
}
