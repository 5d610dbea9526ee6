//! Cross-entropy of rows of logits, which can be replaced by their gradient while they are in cache.

use shardline_core::ops::products::LogitRows;

use crate::Cpu;
use crate::buffer::{Output, read};
use crate::simd::{Math, Vector, dispatch};

/// Sums run in f32 over this many logits, and in f64 from there on.
const RUN: usize = 1024;
/// Smaller probabilities become zero, so that no subnormal number slows the products that follow.
const NEGLIGIBLE: f32 = 1e-24;

pub fn cross_entropy(cpu: &Cpu, rows: &LogitRows) {
    let (isa, classes, labels) = (cpu.isa(), rows.logits.shape()[1], read::<i64>(rows.labels));
    let (logits, losses) = (Output::<f32>::of(rows.logits), Output::<f32>::of(rows.losses));
    let weights = rows.gradient_weights.map(read::<f32>);
    cpu.pool().run_ranges(labels.len(), (1 << 15) / classes.max(1), |range, _| {
        for row in range {
            // SAFETY: each task has its own rows.
            let (logits, loss) =
                unsafe { (logits.slice(row * classes..(row + 1) * classes), losses.slice(row..row + 1)) };
            let (label, weight) = (labels[row] as usize, weights.map(|weights| weights[row]));
            loss[0] = dispatch!(isa, V => row_loss::<V>(logits, label, rows.smoothing, weight));
        }
    });
}

#[inline(always)]
fn row_loss<V: Vector>(logits: &mut [f32], label: usize, smoothing: f64, weight: Option<f32>) -> f32 {
    let (mut greatest, mut logit_sum) = (V::splat(f32::NEG_INFINITY), 0.0);
    for run in logits.chunks(RUN) {
        let mut sum = V::zero();
        for chunk in run.chunks(V::LANES) {
            greatest = greatest.max(V::load_partial(chunk, f32::NEG_INFINITY));
            sum = sum + V::load_partial(chunk, 0.0);
        }
        logit_sum += f64::from(sum.reduce_sum());
    }
    let (greatest, chosen) = (greatest.reduce_max(), f64::from(logits[label]));

    let mut total = 0.0;
    for run in logits.chunks_mut(RUN) {
        let mut sum = V::zero();
        for chunk in run.chunks_mut(V::LANES) {
            let power = (V::load_partial(chunk, f32::NEG_INFINITY) - V::splat(greatest)).exp();
            power.store_partial(chunk);
            sum = sum + power;
        }
        total += f64::from(sum.reduce_sum());
    }

    let share = smoothing / logits.len() as f64;
    if let Some(weight) = weight.map(f64::from) {
        let at_label = weight * (f64::from(logits[label]) / total - share - (1.0 - smoothing));
        let (scale, shift) = (V::splat((weight / total) as f32), V::splat((-weight * share) as f32));
        for chunk in logits.chunks_mut(V::LANES) {
            let power = V::load_partial(chunk, 0.0);
            V::select(power.lt(V::splat(NEGLIGIBLE)), V::zero(), power).mul_add(scale, shift).store_partial(chunk);
        }
        logits[label] = at_label as f32;
    }
    // Without smoothing, a logit of minus infinity elsewhere must not turn the loss into NaN.
    let expected = if smoothing > 0.0 { (1.0 - smoothing) * chosen + share * logit_sum } else { chosen };
    (f64::from(greatest) - expected + total.ln()) as f32
}
