use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use shardline_core::ops::layers::RotaryKernels;
use shardline_core::{Result, Tensor};

use super::tiles::{TASK, TILE, elements_of, rows_in, run_with_buffers};
use crate::Cpu;
use crate::buffer::{Output, read};
use crate::simd::{Vector, dispatch, produce_f32, read_f32};

/// Taylor's series of the cosine (`first` = 0), or of the sine over its angle (1), good to 1e-11 within π/4.
#[inline(always)]
fn series(square: f64, first: u32) -> f64 {
    let mut sum = 1.0;
    for term in [11, 9, 7, 5, 3, 1] {
        sum = 1.0 - sum * square * (1.0 / f64::from((term + first) * (term + first + 1)));
    }
    sum
}

/// Unlike the system's functions, this vectorizes and gives the same bits everywhere. Angles are up to 2³¹.
#[inline(always)]
fn cos_and_sin(angle: f32) -> (f32, f32) {
    // Adding 1.5 · 2⁵² rounds to a whole number of quarter turns, and leaves that number in the lowest bits.
    const ROUNDER: f64 = 6_755_399_441_055_744.0;
    // π/2 in two parts. The first has 22 bits, so that its product with the number of turns is exact.
    const HIGH: f64 = f64::from_bits(FRAC_PI_2.to_bits() >> 31 << 31);
    const LOW: f64 = FRAC_PI_2 - HIGH + 6.123_233_995_736_766e-17;
    let shifted = f64::from(angle) * FRAC_2_PI + ROUNDER;
    let (turns, quadrant) = (shifted - ROUNDER, shifted.to_bits() as u32);
    let rest = f64::from(angle) - turns * HIGH - turns * LOW;
    let (cos, sin) = (series(rest * rest, 0) as f32, (rest * series(rest * rest, 1)) as f32);
    let (cos, sin) = if quadrant & 1 == 0 { (cos, sin) } else { (-sin, cos) };
    if quadrant & 2 == 0 { (cos, sin) } else { (-cos, -sin) }
}

/// Rotates all heads of one token. `direction` is 1 or -1.
#[inline(always)]
fn rotate_heads<V: Vector>(x: &[f32], angles: &[f32], direction: f32, out: &mut [f32]) {
    let (size, half) = (angles.len(), angles.len() / 2);
    let (cosines, sines) = angles.split_at(half);
    for start in (0..half).step_by(V::LANES) {
        let cos = V::load_partial(&cosines[start..], 0.0);
        let sin = V::load_partial(&sines[start..], 0.0) * V::splat(direction);
        for (x, out) in x.chunks_exact(size).zip(out.chunks_exact_mut(size)) {
            let (low, high) = (V::load_partial(&x[start..half], 0.0), V::load_partial(&x[half + start..], 0.0));
            (low * cos - high * sin).store_partial(&mut out[start..half]);
            (high * cos + low * sin).store_partial(&mut out[half + start..]);
        }
    }
}

impl RotaryKernels for Cpu {
    fn rotary_angles(&self, positions: &Tensor, inverse_frequencies: &Tensor, scale: f32, out: &Tensor) -> Result<()> {
        let (positions, frequencies) = (read::<i32>(positions), read::<f32>(inverse_frequencies));
        let (size, out) = (2 * frequencies.len(), Output::<f32>::of(out));
        self.pool().run_ranges(positions.len(), rows_in(TILE, size), |tokens, _| {
            // SAFETY: tasks have separate tokens.
            let rows = unsafe { out.slice(elements_of(&tokens, size)) };
            dispatch!(self.isa(), _V => for (row, &position) in rows.chunks_exact_mut(size).zip(&positions[tokens]) {
                let (cosines, sines) = row.split_at_mut(frequencies.len());
                for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                    let (cos, sin) = cos_and_sin(position as f32 * frequency);
                    (*cosine, *sine) = (cos * scale, sin * scale);
                }
            })
        });
        Ok(())
    }

    fn rotary(&self, x: &Tensor, angles: &Tensor, backward: bool, out: &Tensor) -> Result<()> {
        let (isa, tokens, size) = (self.isa(), x.shape()[0], x.shape()[2]);
        let (width, angles, direction) = (x.len() / tokens, read::<f32>(angles), if backward { -1.0 } else { 1.0 });
        run_with_buffers(self, tokens, rows_in(TASK, width), width, |tokens, [x_buffer, out_buffer]| {
            for token in tokens {
                let (range, angles) = (token * width..(token + 1) * width, &angles[token * size..][..size]);
                let x = read_f32(isa, x, range.clone(), x_buffer);
                let fill = |out: &mut [f32]| dispatch!(isa, V => rotate_heads::<V>(x, angles, direction, out));
                // SAFETY: tasks have separate tokens.
                unsafe { produce_f32(isa, out, range, out_buffer, fill) };
            }
        })
    }
}
