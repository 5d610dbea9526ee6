use shardline_core::ops::layers::{RouteBackward, Router, Routing, RoutingKernels, SCORE_SUM_FLOOR, Scoring};
use shardline_core::{Result, Tensor};

use super::tiles::{TILE, dot, elements_of, rows_in, run_with_buffers, sum, to_f32};
use crate::Cpu;
use crate::buffer::{Output, read};
use crate::simd::{Math, Vector, copy_to_f32, dispatch, produce_f32};

/// Marks what may not be chosen. Ranks are finite, so anything that may be chosen beats it.
const EXCLUDED: f32 = f32::NEG_INFINITY;

#[inline(always)]
fn greatest<V: Vector>(values: &[f32]) -> f32 {
    let mut greatest = V::splat(f32::NEG_INFINITY);
    for chunk in values.chunks(V::LANES) {
        greatest = V::load_partial(chunk, f32::NEG_INFINITY).max(greatest);
    }
    greatest.reduce_max()
}

/// Excludes the greatest rank, the first of several, and returns its index and value.
#[inline(always)]
fn take_best<V: Vector>(ranks: &mut [f32]) -> (usize, f32) {
    let (best, mut start) = (greatest::<V>(ranks), 0);
    while start + V::LANES < ranks.len() && V::load(&ranks[start..]).reduce_max() < best {
        start += V::LANES;
    }
    let index = start + ranks[start..].iter().position(|&rank| rank == best).expect("ranks are never NaN");
    ranks[index] = EXCLUDED;
    (index, best)
}

/// Brings NaN and the infinities into the finite numbers.
#[inline(always)]
fn rank_of(score: f32) -> f32 {
    if score > f32::MIN { score.min(f32::MAX) } else { f32::MIN }
}

/// Turns a row of logits into scores, and returns what they are divided by to give probabilities.
#[inline(always)]
fn score_row<V: Vector>(scoring: Scoring, row: &mut [f32]) -> f32 {
    if scoring == Scoring::Sigmoid {
        for chunk in row.chunks_mut(V::LANES) {
            V::load_partial(chunk, 0.0).sigmoid().store_partial(chunk);
        }
        return sum::<V>(row) + SCORE_SUM_FLOOR;
    }
    let shift = V::splat(greatest::<V>(row));
    for chunk in row.chunks_mut(V::LANES) {
        (V::load_partial(chunk, 0.0) - shift).exp().store_partial(chunk);
    }
    let total = sum::<V>(row);
    for score in row {
        *score /= total;
    }
    1.0
}

/// Excludes the experts of all but the best groups. `spare` is as long as `ranks`.
#[inline(always)]
fn keep_best_groups<V: Vector>(router: Router, ranks: &mut [f32], spare: &mut [f32]) {
    let size = ranks.len() / router.groups.count;
    spare.copy_from_slice(ranks);
    // A group's score overwrites a place that has been read already.
    for group in 0..router.groups.count {
        let mut score = 0.0;
        for _ in 0..router.groups.summed {
            score += take_best::<V>(&mut spare[group * size..][..size]).1;
        }
        spare[group] = rank_of(score);
    }
    let group_ranks = &mut spare[..router.groups.count];
    for _ in 0..router.groups.kept {
        take_best::<V>(group_ranks);
    }
    for (members, &rank) in ranks.chunks_exact_mut(size).zip(&*group_ranks) {
        if rank != EXCLUDED {
            members.fill(EXCLUDED);
        }
    }
}

/// What the scores of a token's experts are divided by.
#[inline(always)]
fn weight_divisor(router: Router, scores: &[f32], experts: &[i32]) -> f32 {
    let chosen = experts.iter().map(|&expert| scores[expert as usize]);
    if router.renormalize { chosen.sum::<f32>() + SCORE_SUM_FLOOR } else { 1.0 }
}

/// `row` arrives as logits and leaves as probabilities.
#[inline(always)]
fn route_row<V: Vector>(
    router: Router,
    bias: &[f32],
    row: &mut [f32],
    (experts, weights): (&mut [i32], &mut [f32]),
    [ranks, spare]: [&mut [f32]; 2],
) {
    let total = score_row::<V>(router.scoring, row);
    for (rank, score) in ranks.iter_mut().zip(&*row) {
        *rank = rank_of(*score);
    }
    for ((rank, score), bias) in ranks.iter_mut().zip(&*row).zip(bias) {
        *rank = rank_of(score + bias);
    }
    if router.groups.kept < router.groups.count {
        keep_best_groups::<V>(router, ranks, spare);
    }
    for expert in &mut *experts {
        *expert = take_best::<V>(ranks).0 as i32;
    }
    let divisor = weight_divisor(router, row, experts);
    for (weight, &expert) in weights.iter_mut().zip(&*experts) {
        *weight = row[expert as usize] / divisor * router.scale;
    }
    for score in row {
        *score /= total;
    }
}

/// `row` arrives as logits and is overwritten. An empty gradient is an absent one.
#[inline(always)]
fn differentiate_row<V: Vector>(
    router: Router,
    row: &mut [f32],
    experts: &[i32],
    [weights_gradient, probabilities_gradient]: [&[f32]; 2],
    out: &mut [f32],
) {
    let total = score_row::<V>(router.scoring, row);
    let scores = &*row;
    // First the gradient of the scores. Dividing by a sum takes away the gradient's mean under the quotients.
    out.fill(0.0);
    let mean = dot::<V>(probabilities_gradient, scores) / total;
    for (out, gradient) in out.iter_mut().zip(probabilities_gradient) {
        *out = (gradient - mean) / total;
    }
    let (divisor, choices) = (weight_divisor(router, scores, experts), experts.iter().zip(weights_gradient));
    let weighted = choices.clone().map(|(&expert, gradient)| gradient * scores[expert as usize]);
    let mean = if router.renormalize { weighted.sum::<f32>() / divisor } else { 0.0 };
    for (&expert, gradient) in choices {
        out[expert as usize] += (gradient - mean) / divisor * router.scale;
    }

    if router.scoring == Scoring::Sigmoid {
        for (out, score) in out.iter_mut().zip(scores) {
            *out *= score * (1.0 - score);
        }
    } else {
        let mean = dot::<V>(out, scores);
        for (out, score) in out.iter_mut().zip(scores) {
            *out = (*out - mean) * score;
        }
    }
}

fn row_or_empty(tensor: Option<&Tensor>, token: usize) -> &[f32] {
    tensor.map_or(&[], |tensor| &read(tensor)[elements_of(&(token..token + 1), tensor.shape()[1])])
}

impl RoutingKernels for Cpu {
    fn route(&self, router: Router, logits: &Tensor, bias: Option<&Tensor>, out: &Routing) -> Result<()> {
        let (isa, tokens, width, top_k) = (self.isa(), logits.shape()[0], logits.shape()[1], router.top_k);
        let bias = bias.map(|bias| to_f32(self, bias)).transpose()?;
        let bias = bias.as_deref().unwrap_or_default();
        run_with_buffers(self, tokens, rows_in(TILE, width), width, |tokens, [ranks, spare]| {
            // SAFETY: tasks have separate tokens.
            let (experts, weights, rows) = unsafe {
                (
                    Output::<i32>::of(&out.experts).slice(elements_of(&tokens, top_k)),
                    Output::<f32>::of(&out.weights).slice(elements_of(&tokens, top_k)),
                    Output::<f32>::of(&out.probabilities).slice(elements_of(&tokens, width)),
                )
            };
            copy_to_f32(isa, logits, tokens.start * width, rows);
            let choices = experts.chunks_exact_mut(top_k).zip(weights.chunks_exact_mut(top_k));
            dispatch!(isa, V => for (row, choices) in rows.chunks_exact_mut(width).zip(choices) {
                route_row::<V>(router, bias, row, choices, [ranks, spare]);
            });
        })
    }

    fn route_backward(&self, router: Router, tensors: &RouteBackward, out: &Tensor) -> Result<()> {
        let (isa, tokens, width) = (self.isa(), out.shape()[0], out.shape()[1]);
        run_with_buffers(self, tokens, rows_in(TILE, width), width, |tokens, [row, out_buffer]| {
            for token in tokens {
                copy_to_f32(isa, tensors.logits, token * width, row);
                let experts = &read(tensors.experts)[token * router.top_k..][..router.top_k];
                let gradients = [tensors.weights_gradient, tensors.probabilities_gradient];
                let gradients = gradients.map(|gradient| row_or_empty(gradient, token));
                let fill =
                    |out: &mut [f32]| dispatch!(isa, V => differentiate_row::<V>(router, row, experts, gradients, out));
                // SAFETY: tasks have separate tokens.
                unsafe { produce_f32(isa, out, token * width..(token + 1) * width, out_buffer, fill) };
            }
        })
    }
}
