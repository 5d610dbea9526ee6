//! Choosing each row's next token from its logits.
//!
//! # Note: a token's share of the draws
//! The tokens that top-k and top-p keep lie side by side in the order of their ids, each as wide as its probability, and
//! the row's uniform number points at one. Both cuts are a least logit, so tokens that tie stay together.

use shardline_core::{DType, Result, Tensor, check, ensure};

const OP: &str = "sampleTokens";

/// Between these, a temperature and its reciprocal are ordinary numbers in f32.
const TEMPERATURES: [f64; 2] = [1e-30, 1e30];

/// How one row's token is chosen.
pub struct TokenDraw {
    /// 0 takes the likeliest token, and the first of several.
    pub temperature: f64,
    /// 0 keeps all.
    pub top_k: usize,
    pub top_p: f64,
    /// Divides the positive logits of the `seen` tokens, and multiplies the negative ones.
    pub penalty: f32,
    pub seen: Vec<usize>,
    /// In [0, 1).
    pub uniform: f64,
}

impl TokenDraw {
    /// That of the log-probability, which for the likeliest token is the model's own.
    fn softmax_temperature(&self) -> f32 {
        if self.temperature == 0.0 { 1.0 } else { self.temperature.clamp(TEMPERATURES[0], TEMPERATURES[1]) as f32 }
    }

    /// Leaves each seen token once, and no top-k that would keep all.
    fn check(&mut self, classes: usize) -> Result<()> {
        let Self { temperature, top_p, penalty, uniform, .. } = *self;
        ensure!(temperature >= 0.0, Argument, "{OP}: temperature is {temperature}, but must be 0 or more");
        ensure!(top_p > 0.0 && top_p <= 1.0, Argument, "{OP}: topP is {top_p}, but must be above 0 and at most 1");
        ensure!(penalty.is_normal() && penalty > 0.0, Argument, "{OP}: the penalty is {penalty}, but must be above 0");
        ensure!((0.0..1.0).contains(&uniform), Argument, "{OP}: uniform is {uniform}, but must be from 0 to below 1");
        self.seen.sort_unstable();
        self.seen.dedup();
        let last = self.seen.last().copied().unwrap_or(0);
        ensure!(last < classes, Index, "{OP}: the seen token {last} is out of range; it must be below {classes}");
        if self.top_k >= classes {
            self.top_k = 0;
        }
        Ok(())
    }
}

pub(crate) trait SamplingKernels {
    fn sample_tokens(&self, logits: &Tensor, draws: &[TokenDraw], out: &Tensor) -> Result<()>;
}

/// Takes f32 `[rows, classes]`, and returns f64 `[rows, 2]`: each token, and its log-probability after the temperature
/// alone. That is NaN for logits that give no distribution.
pub fn sample_tokens(logits: &Tensor, draws: Vec<TokenDraw>) -> Result<Tensor> {
    let ([rows, classes], mut draws) = (check::dims(OP, "logits", logits, "[rows, classes]")?, draws);
    check::dtype(OP, "logits", logits, &[DType::F32])?;
    ensure!((1..1 << 30).contains(&classes), Shape, "{OP}: logits {logits:?} must have from 1 to 2^30 - 1 classes");
    ensure!(draws.len() == rows, Shape, "{OP}: there are {} draws for the logits {logits:?}", draws.len());
    draws.iter_mut().try_for_each(|draw| draw.check(classes))?;
    let out = Tensor::empty(logits.device(), &[rows, 2], DType::F64)?;
    if rows > 0 {
        kernel!(logits.device(), sample_tokens(logits, &draws, &out))?;
    }
    Ok(out)
}

mod cpu {
    use shardline_core::{Result, Tensor};
    use shardline_cpu::Cpu;
    use shardline_cpu::buffer::{Output, read_range};
    use shardline_cpu::rows::run_with_buffers;
    use shardline_cpu::simd::{Vector, dispatch};

    use super::{SamplingKernels, TokenDraw};
    use crate::matmul::logit_row::{Softmax, load_logits, sum_over};

    /// The draw passes this many tokens at a time, until it comes to its own.
    const RUN: usize = 256;

    /// Moves the logits that `keeps` to the start of `kept`, and returns them.
    #[inline(always)]
    fn filtered<'a>(logits: &[f32], kept: &'a mut [f32], keeps: impl Fn(usize) -> bool) -> &'a mut [f32] {
        let mut count = 0;
        for (token, &logit) in logits.iter().enumerate() {
            kept[count] = logit;
            count += usize::from(keeps(token));
        }
        &mut kept[..count]
    }

    /// Zeroes the powers of the logits below `least`, and returns the sum of the others.
    #[inline(always)]
    fn cut<V: Vector>(logits: &[f32], least: f32, powers: &mut [f32]) -> f64 {
        sum_over(
            logits.len(),
            #[inline(always)]
            |at| {
                let stays = load_logits::<V>(&logits[at.clone()]).ge(V::splat(least));
                let power = V::select(stays, V::load_partial(&powers[at.clone()], 0.0), V::zero());
                power.store_partial(&mut powers[at]);
                power
            },
        )
    }

    /// The least logit among the fewest likeliest tokens whose powers are this `share` of their `total`.
    #[inline(always)]
    fn least_of_top<V: Vector>(
        softmax: Softmax,
        [logits, powers]: [&[f32]; 2],
        [share, total]: [f64; 2],
        spare: &mut [f32],
    ) -> f32 {
        // Even all tokens with less than this cannot make up the rest, so they need no sorting.
        let slight = ((1.0 - share) * total / logits.len() as f64) as f32;
        let likely = filtered(logits, spare, |token| powers[token] >= slight);
        likely.sort_unstable_by(|a, b| b.total_cmp(a));
        let mut needed = share * total;
        for &logit in &*likely {
            needed -= f64::from(softmax.power(V::splat(logit)).reduce_max());
            if needed <= 0.0 {
                return logit;
            }
        }
        likely.last().copied().unwrap_or(softmax.greatest)
    }

    /// The token whose share holds `target`. Where the sums' rounding leaves some over, it is the last that has one.
    #[inline(always)]
    fn token_at<V: Vector>(powers: &[f32], mut target: f64) -> Option<usize> {
        for (run, members) in powers.chunks(RUN).enumerate() {
            let sum = sum_over(
                members.len(),
                #[inline(always)]
                |at| V::load_partial(&members[at], 0.0),
            );
            if target >= sum {
                target -= sum;
                continue;
            }
            for (token, &power) in members.iter().enumerate() {
                if target < f64::from(power) {
                    return Some(run * RUN + token);
                }
                target -= f64::from(power);
            }
        }
        powers.iter().rposition(|&power| power > 0.0)
    }

    #[inline(always)]
    fn sample<V: Vector>(logits: &[f32], draw: &TokenDraw, [powers, penalized, spare]: [&mut [f32]; 3]) -> [f64; 2] {
        powers.copy_from_slice(logits);
        let plain = Softmax::in_place::<V>(powers, draw.softmax_temperature());
        if !plain.total.is_normal() {
            return [0.0, f64::NAN];
        }
        let (mut scores, mut softmax) = (logits, plain);
        if !draw.seen.is_empty() {
            penalized.copy_from_slice(logits);
            for &token in &draw.seen {
                let logit = logits[token];
                penalized[token] = if logit < 0.0 { logit * draw.penalty } else { logit / draw.penalty };
            }
            powers.copy_from_slice(penalized);
            (scores, softmax) = (penalized, Softmax::in_place::<V>(powers, draw.softmax_temperature()));
        }
        let mut drawn = None;
        if draw.temperature > 0.0 && softmax.total.is_normal() {
            let mut total = softmax.total;
            if draw.top_k > 0 {
                spare.copy_from_slice(scores);
                let least = *spare.select_nth_unstable_by(draw.top_k - 1, |a, b| b.total_cmp(a)).1;
                total = cut::<V>(scores, least, powers);
            }
            if draw.top_p < 1.0 {
                let least = least_of_top::<V>(softmax, [scores, powers], [draw.top_p, total], spare);
                total = cut::<V>(scores, least, powers);
            }
            drawn = token_at::<V>(powers, draw.uniform * total);
        }
        let token = drawn.or_else(|| scores.iter().position(|&score| score == softmax.greatest)).unwrap_or(0);
        [token as f64, f64::from(-plain.loss(f64::from(logits[token])))]
    }

    impl SamplingKernels for Cpu {
        fn sample_tokens(&self, logits: &Tensor, draws: &[TokenDraw], out: &Tensor) -> Result<()> {
            let (isa, classes) = (self.isa(), logits.shape()[1]);
            run_with_buffers(self, draws.len(), 1, classes, |rows, [powers, penalized, spare]| {
                for row in rows {
                    let (own, draw) = (read_range(logits, row * classes..(row + 1) * classes), &draws[row]);
                    let buffers = [&mut *powers, &mut *penalized, &mut *spare];
                    let choice = dispatch!(isa, V => sample::<V>(own, draw, buffers));
                    // SAFETY: tasks have separate rows.
                    unsafe { Output::<f64>::of(out).slice(2 * row..2 * row + 2) }.copy_from_slice(&choice);
                }
            })
        }
    }
}

mod cuda {
    use shardline_core::{DType, Result, Tensor};
    use shardline_cuda::Cuda;
    use shardline_cuda::launch::{Grid, array, launch, pointer};

    use super::{SamplingKernels, TokenDraw};
    use crate::general::storage::cast;

    #[derive(Clone, Copy, bytemuck::NoUninit)]
    #[repr(C)]
    struct Draw {
        top_p: f64,
        uniform: f64,
        /// Where its seen tokens start and end among all.
        seen: [usize; 2],
        sharpness: f32,
        penalty: f32,
        top_k: u32,
        is_greedy: u32,
    }

    impl SamplingKernels for Cuda {
        fn sample_tokens(&self, logits: &Tensor, draws: &[TokenDraw], out: &Tensor) -> Result<()> {
            let (mut table, mut seen) = (Vec::new(), Vec::new());
            for draw in draws {
                let &TokenDraw { top_p, uniform, penalty, .. } = draw;
                let (sharpness, start) = (draw.softmax_temperature().recip(), seen.len());
                let (top_k, is_greedy) = (draw.top_k as u32, u32::from(draw.temperature == 0.0));
                seen.extend(draw.seen.iter().map(|&token| token as u32));
                table.push(Draw { top_p, uniform, seen: [start, seen.len()], sharpness, penalty, top_k, is_greedy });
            }
            let scores = if seen.is_empty() { logits.clone() } else { cast(logits, DType::F32)? };
            let seen = (!seen.is_empty()).then(|| self.table(&seen)).transpose()?;
            let (table, rows, classes) = (self.table(&table)?, draws.len(), logits.shape()[1]);
            let grid = if classes > 4096 { Grid::blocks(rows, 512) } else { Grid::rows(rows, classes) };
            let (kernel, tokens) = ("sampling/sample_tokens", pointer(seen.as_ref()));
            launch!(self, kernel, grid, array(logits), array(&scores), classes, pointer(&table), tokens, pointer(out))
        }
    }
}
