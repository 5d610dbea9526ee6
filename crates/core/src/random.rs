//! Counter-based random numbers: a value is a pure function of a key, a row, a sub-stream and a column.
//!
//! # Note: every device computes the same bits
//! The 64-bit mixing is done once per row, and a column costs three 32-bit multiplications. The floating-point steps
//! use only operations that IEEE 754 rounds exactly, none of them fused, so a kernel that repeats them agrees.

use std::f32::consts::{LN_2, PI};

use crate::{Result, ensure};

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// One step of SplitMix64, with `word` folded in first.
fn absorb(state: u64, word: u64) -> u64 {
    let mut x = (state ^ word).wrapping_add(GOLDEN_GAMMA);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The key of the numbers that `name` draws under `seed`.
pub fn key(seed: u64, name: &str) -> u64 {
    name.bytes().fold(absorb(0, seed), |state, byte| absorb(state, byte.into()))
}

/// Identifies a token whichever rank, microbatch or packed row holds it.
pub fn row_key(example: u64, position: u64) -> u64 {
    absorb(absorb(0, example), position)
}

/// The random numbers of one row.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    offset: u32,
    salt: u32,
}

impl Stream {
    /// `substream` separates several uses of one row, such as attention heads.
    #[inline]
    pub fn new(key: u64, row_key: u64, substream: u32) -> Self {
        let state = absorb(absorb(absorb(0, key), row_key), substream.into());
        Self { offset: state as u32, salt: (state >> 32) as u32 }
    }

    /// Wellons's `triple32` hash. The salt keeps streams whose counters overlap from being shifted copies.
    #[inline(always)]
    pub fn bits(self, column: u32) -> u32 {
        let mut x = column.wrapping_add(self.offset);
        x = (x ^ (x >> 17)).wrapping_mul(0xed5a_d4bb) ^ self.salt;
        x = (x ^ (x >> 11)).wrapping_mul(0xac4c_1b51);
        x = (x ^ (x >> 15)).wrapping_mul(0x3184_8bab);
        x ^ (x >> 14)
    }

    /// Uniform in [0, 1).
    #[inline(always)]
    pub fn uniform(self, column: u32) -> f32 {
        (self.bits(column) >> 8) as i32 as f32 / (1 << 24) as f32
    }
}

/// Which elements dropout keeps, and what it multiplies them by.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Dropout {
    /// Out of 2³¹, so that a probability of 1 fits.
    threshold: u32,
    scale: f32,
}

impl Dropout {
    pub fn new(op: &str, probability: f64) -> Result<Self> {
        let valid = (0.0..=1.0).contains(&probability);
        ensure!(valid, Argument, "{op}: the dropout probability is {probability}, but must be from 0 to 1");
        let scale = if probability < 1.0 { (1.0 / (1.0 - probability)) as f32 } else { 0.0 };
        Ok(Self { threshold: (probability * f64::from(1u32 << 31)).round() as u32, scale })
    }

    /// 0 for a dropped element, and 1 / (1 - probability) for a kept one.
    #[inline(always)]
    pub fn factor(self, stream: Stream, column: u32) -> f32 {
        if stream.bits(column) >> 1 >= self.threshold { self.scale } else { 0.0 }
    }
}

/// A random tensor is a range of an endless sequence, which is cut into rows of this length.
pub const SEQUENCE_ROW: usize = 1 << 16;

/// Standard normal values by the Box-Muller transform, from sub-streams 1 and 2 of a row.
#[derive(Clone, Copy, Debug)]
pub struct NormalStream {
    radius: Stream,
    angle: Stream,
}

impl NormalStream {
    pub fn new(key: u64, row_key: u64) -> Self {
        Self { radius: Stream::new(key, row_key, 1), angle: Stream::new(key, row_key, 2) }
    }

    #[inline(always)]
    pub fn normal(self, column: u32) -> f32 {
        let above_zero = ((self.radius.bits(column) >> 1) as i32 as f32 + 0.5) / (1u32 << 31) as f32;
        (-2.0 * ln(above_zero)).sqrt() * sin(PI * (self.angle.uniform(column) - 0.5))
    }
}

/// For positive normal numbers: the exponent, plus the series of 2 atanh for a mantissa in [√½, √2).
#[inline(always)]
fn ln(x: f32) -> f32 {
    let bits = x.to_bits() as i32;
    let exponent = (bits - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f32::from_bits((bits - (exponent << 23)) as u32);
    let z = (mantissa - 1.0) / (mantissa + 1.0);
    let w = z * z;
    exponent as f32 * LN_2 + z * (2.0 + w * (2.0 / 3.0 + w * (2.0 / 5.0 + w * (2.0 / 7.0 + w * (2.0 / 9.0)))))
}

/// Taylor's series, for |x| ≤ π/2.
#[inline(always)]
fn sin(x: f32) -> f32 {
    let w = x * x;
    let tail = -1.0 / 5040.0 + w * (1.0 / 362_880.0 - w * (1.0 / 39_916_800.0));
    x * (1.0 + w * (-1.0 / 6.0 + w * (1.0 / 120.0 + w * tail)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_match_the_standard_library() {
        for step in 1..=4096 {
            let unit = step as f32 / 4096.0;
            let (small, angle) = (unit.powi(3), PI * (unit - 0.5));
            assert!((ln(small) - small.ln()).abs() <= 4e-7 * small.ln().abs(), "ln {small}");
            assert!((sin(angle) - angle.sin()).abs() <= 3e-7, "sin {angle}");
        }
    }

    #[test]
    fn each_bit_of_each_input_flips_each_output_bit_half_the_time() {
        const TRIALS: u64 = 4096;
        let draw =
            |[key, row, substream, column]: [u64; 4]| Stream::new(key, row, substream as u32).bits(column as u32);
        for (input, width) in [64, 64, 32, 32].into_iter().enumerate() {
            for bit in 0..width {
                let mut flips = [0; 32];
                for trial in 0..TRIALS {
                    let plain = [7, trial / 64, 0, trial % 64];
                    let mut changed = plain;
                    changed[input] ^= 1 << bit;
                    let difference = draw(plain) ^ draw(changed);
                    flips.iter_mut().enumerate().for_each(|(out, count)| *count += u64::from(difference >> out & 1));
                }
                // Five standard deviations where each pair is met twice, as it is for the low bits of the counters.
                assert!(flips.iter().all(|count| count.abs_diff(TRIALS / 2) < 226), "input {input}, bit {bit}");
            }
        }
    }
}
