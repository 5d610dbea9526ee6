//! The CPU's arithmetic on one row of logits. Losses and sampling share it, so that their log-probabilities have the
//! same bits.

use std::ops::Range;

use shardline_cpu::simd::{Math, Vector};

/// Sums run in f32 over this many logits, and in f64 from there on.
const RUN: usize = 1024;
/// Smaller probabilities become zero, so that no subnormal number slows the matmuls that follow.
const NEGLIGIBLE: f32 = 1e-24;

/// Adds up what `term` gives for each vector's range of a row. The last range may be shorter.
#[inline(always)]
pub(crate) fn sum_over<V: Vector>(len: usize, mut term: impl FnMut(Range<usize>) -> V) -> f64 {
    let mut total = 0.0;
    for first in (0..len).step_by(RUN) {
        let (end, mut at, mut sum) = (len.min(first + RUN), first, V::zero());
        while at + V::LANES <= end {
            sum = sum + term(at..at + V::LANES);
            at += V::LANES;
        }
        if at < end {
            sum = sum + term(at..end);
        }
        total += f64::from(sum.reduce_sum());
    }
    total
}

/// Lanes past the end have no probability.
#[inline(always)]
pub(crate) fn load_logits<V: Vector>(logits: &[f32]) -> V {
    V::load_partial(logits, f32::NEG_INFINITY)
}

/// `value`, or zero where `probability` is negligible.
#[inline(always)]
pub(crate) fn unless_negligible<V: Vector>(probability: V, value: V) -> V {
    V::select(probability.lt(V::splat(NEGLIGIBLE)), V::zero(), value)
}

#[inline(always)]
pub(crate) fn apply_cap<V: Vector>(logits: &mut [f32], softcap: Option<f32>) {
    let Some(cap) = softcap else { return };
    let cap = V::splat(cap);
    for chunk in logits.chunks_mut(V::LANES) {
        (cap * (V::load_partial(chunk, 0.0) / cap).tanh()).store_partial(chunk);
    }
}

/// Takes a slope back through the cap that gave `capped`.
#[inline(always)]
pub(crate) fn through_cap<V: Vector>(slope: V, capped: V, softcap: Option<f32>) -> V {
    let Some(cap) = softcap else { return slope };
    let squashed = capped / V::splat(cap);
    slope * (V::splat(1.0) - squashed * squashed)
}

#[inline(always)]
fn greatest<V: Vector>(logits: &[f32]) -> f32 {
    // Several at once, so that none waits for the comparison before it.
    let mut most = [V::splat(f32::NEG_INFINITY); 4];
    let mut groups = logits.chunks_exact(most.len() * V::LANES);
    for group in &mut groups {
        for (index, most) in most.iter_mut().enumerate() {
            *most = most.max(V::load(&group[index * V::LANES..]));
        }
    }
    for chunk in groups.remainder().chunks(V::LANES) {
        most[0] = most[0].max(load_logits(chunk));
    }
    most[0].max(most[1]).max(most[2].max(most[3])).reduce_max()
}

/// What turns a row's logits into probabilities at a temperature.
#[derive(Clone, Copy)]
pub(crate) struct Softmax {
    pub greatest: f32,
    /// One over the temperature.
    pub sharpness: f32,
    /// The sum of all powers.
    pub total: f64,
}

impl Softmax {
    #[inline(always)]
    fn without_total<V: Vector>(logits: &[f32], temperature: f32) -> Self {
        Self { greatest: greatest::<V>(logits), sharpness: temperature.recip(), total: 0.0 }
    }

    #[inline(always)]
    pub fn of<V: Vector>(logits: &[f32], temperature: f32) -> Self {
        let softmax = Self::without_total::<V>(logits, temperature);
        let total = sum_over(
            logits.len(),
            #[inline(always)]
            |at| softmax.power(load_logits::<V>(&logits[at])),
        );
        Self { total, ..softmax }
    }

    /// Like [`Self::of`], but leaves each logit's power in its place.
    #[inline(always)]
    pub fn in_place<V: Vector>(logits: &mut [f32], temperature: f32) -> Self {
        let softmax = Self::without_total::<V>(logits, temperature);
        let total = sum_over(
            logits.len(),
            #[inline(always)]
            |at| {
                let chunk = &mut logits[at];
                let power = softmax.power(load_logits::<V>(chunk));
                power.store_partial(chunk);
                power
            },
        );
        Self { total, ..softmax }
    }

    /// The logarithm of [`Self::power`].
    #[inline(always)]
    pub fn exponent<V: Vector>(&self, logits: V) -> V {
        (logits - V::splat(self.greatest)) * V::splat(self.sharpness)
    }

    /// The probability times `total`.
    #[inline(always)]
    pub fn power<V: Vector>(&self, logits: V) -> V {
        self.exponent(logits).exp()
    }

    /// Minus the log-probability of a token with this logit.
    pub fn loss(&self, logit: f64) -> f32 {
        ((f64::from(self.greatest) - logit) * f64::from(self.sharpness) + self.total.ln()) as f32
    }
}
