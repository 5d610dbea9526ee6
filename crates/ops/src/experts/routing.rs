//! Choosing each token's experts from the router's logits.

use shardline_core::{DType, Result, Tensor, ensure};

use crate::general::indexing::check_indices;
use crate::support::{check_operand, empty_like, input_dims};

const OP: &str = "route";

/// Added to a sum of scores before dividing by it, as in DeepSeek-V3, because every sigmoid of a row may be zero.
pub const SCORE_SUM_FLOOR: f32 = 1e-20;

named_enum! {
    Scoring { Softmax "softmax", Sigmoid "sigmoid" }
}

named_enum! {
    /// A group of experts scores as its best one, or as the sum of its best two.
    GroupScore { Max "max", TopTwo "top-two" }
}

/// A [`Router`], as JavaScript gives it.
pub struct RouterSettings {
    pub scoring: Scoring,
    pub top_k: usize,
    pub groups: usize,
    pub top_groups: usize,
    pub group_score: GroupScore,
    pub renormalize: bool,
    pub scale: f32,
}

/// Limits a token's choice to the best `kept` of `count` equal runs of experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
    /// A group's score is the sum of its best so many experts' scores.
    pub summed: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Router {
    pub scoring: Scoring,
    pub top_k: usize,
    pub groups: ExpertGroups,
    /// Whether a token's weights are divided by their sum.
    pub renormalize: bool,
    pub scale: f32,
}

impl From<RouterSettings> for Router {
    fn from(settings: RouterSettings) -> Self {
        let RouterSettings { scoring, top_k, groups: count, top_groups: kept, renormalize, scale, .. } = settings;
        let summed = if settings.group_score == GroupScore::Max { 1 } else { 2 };
        Self { scoring, top_k, groups: ExpertGroups { count, kept, summed }, renormalize, scale }
    }
}

pub struct Routing {
    /// i32 `[tokens, top_k]`, the best first.
    pub experts: Tensor,
    /// f32 `[tokens, top_k]`.
    pub weights: Tensor,
    /// f32 `[tokens, experts]`: the scores, divided by their sum.
    pub probabilities: Tensor,
}

pub struct RouteBackward<'a> {
    pub logits: &'a Tensor,
    pub experts: &'a Tensor,
    pub weights_gradient: Option<&'a Tensor>,
    pub probabilities_gradient: Option<&'a Tensor>,
}

pub(crate) trait RoutingKernels {
    /// Experts are ranked by score plus `bias`. The lower index wins a tie, and NaN ranks as minus infinity.
    fn route(
        &self,
        router: Router,
        logits: &Tensor,
        bias: Option<&Tensor>,
        given: Option<&Tensor>,
        out: &Routing,
    ) -> Result<()>;

    fn route_backward(&self, router: Router, tensors: &RouteBackward, out: &Tensor) -> Result<()>;
}

/// Returns the numbers of tokens and experts.
fn check_router(router: Router, logits: &Tensor) -> Result<[usize; 2]> {
    let [tokens, experts] = input_dims(OP, "logits", logits, "[tokens, experts]")?;
    let Router { top_k, scale, groups: ExpertGroups { count, kept, summed }, .. } = router;
    let indexable = (1..=i32::MAX as usize).contains(&experts);
    ensure!(indexable, Shape, "{OP}: logits has shape {:?}, but needs 1 to 2^31 - 1 experts", logits.shape());
    ensure!(scale.is_finite(), Argument, "{OP}: scale is {scale}, but must be finite");
    ensure!(experts.is_multiple_of(count), Argument, "{OP}: groups is {count}, but must divide the {experts} experts");
    ensure!((1..=count).contains(&kept), Argument, "{OP}: topGroups is {kept}, but must be from 1 to {count}");
    let size = experts / count;
    let scorable = (1..=size).contains(&summed);
    ensure!(scorable, Argument, "{OP}: groupScore sums {summed} experts, but a group has {size}; use 'max'");
    let eligible = kept * size;
    ensure!((1..=eligible).contains(&top_k), Argument, "{OP}: topK is {top_k}, but must be from 1 to {eligible}");
    Ok([tokens, experts])
}

/// `given` is i32 `[tokens, top_k]`. Each of its entries that names an expert takes the place of the router's choice.
pub fn route(
    settings: RouterSettings,
    logits: &Tensor,
    bias: Option<&Tensor>,
    given: Option<&Tensor>,
) -> Result<Routing> {
    let router = Router::from(settings);
    let ([tokens, experts], device) = (check_router(router, logits)?, logits.device());
    if let Some(bias) = bias {
        check_operand(OP, "bias", bias, logits, &[experts], &DType::COMPUTE)?;
    }
    if let Some(given) = given {
        check_operand(OP, "experts", given, logits, &[tokens, router.top_k], &[DType::I32])?;
    }
    let out = Routing {
        experts: Tensor::empty(device, &[tokens, router.top_k], DType::I32)?,
        weights: Tensor::empty(device, &[tokens, router.top_k], DType::F32)?,
        probabilities: Tensor::empty(device, &[tokens, experts], DType::F32)?,
    };
    kernel!(device, route(router, logits, bias, given, &out))?;
    out.experts.set_bounds(Some((0, experts as i64 - 1)));
    Ok(out)
}

/// Returns the gradient of the logits.
pub fn route_backward(
    settings: RouterSettings,
    logits: &Tensor,
    experts: &Tensor,
    weights_gradient: Option<&Tensor>,
    probabilities_gradient: Option<&Tensor>,
) -> Result<Tensor> {
    let (router, tensors) =
        (settings.into(), &RouteBackward { logits, experts, weights_gradient, probabilities_gradient });
    let [tokens, experts] = check_router(router, logits)?;
    let choices = [tokens, router.top_k];
    check_operand(OP, "experts", tensors.experts, logits, &choices, &[DType::I32])?;
    check_indices(OP, "expert", tensors.experts, experts)?;
    if let Some(gradient) = tensors.weights_gradient {
        check_operand(OP, "the gradient of weights", gradient, logits, &choices, &[DType::F32])?;
    }
    if let Some(gradient) = tensors.probabilities_gradient {
        check_operand(OP, "the gradient of probabilities", gradient, logits, logits.shape(), &[DType::F32])?;
    }
    let out = empty_like(logits)?;
    kernel!(logits.device(), route_backward(router, tensors, &out))?;
    Ok(out)
}

mod cpu {
    use shardline_core::{Result, Tensor};
    use shardline_cpu::Cpu;
    use shardline_cpu::buffer::{Output, read};
    use shardline_cpu::rows::{TILE, dot, elements_of, rows_in, run_with_buffers, sum, to_f32};
    use shardline_cpu::simd::{Math, Vector, copy_to_f32, dispatch, produce_f32};

    use super::{RouteBackward, Router, Routing, RoutingKernels, SCORE_SUM_FLOOR, Scoring};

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
        (bias, given): (&[f32], &[i32]),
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
        for (expert, &given) in experts.iter_mut().zip(given) {
            if (given as usize) < row.len() {
                *expert = given;
            }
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

    fn row_or_empty<T: bytemuck::Pod>(tensor: Option<&Tensor>, token: usize) -> &[T] {
        tensor.map_or(&[], |tensor| &read(tensor)[elements_of(&(token..token + 1), tensor.shape()[1])])
    }

    impl RoutingKernels for Cpu {
        fn route(
            &self,
            router: Router,
            logits: &Tensor,
            bias: Option<&Tensor>,
            given: Option<&Tensor>,
            out: &Routing,
        ) -> Result<()> {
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
                dispatch!(isa, V => for ((row, choices), token) in rows.chunks_exact_mut(width).zip(choices).zip(tokens) {
                    route_row::<V>(router, (bias, row_or_empty(given, token)), row, choices, [ranks, spare]);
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
                    let fill = |out: &mut [f32]| dispatch!(isa, V => differentiate_row::<V>(router, row, experts, gradients, out));
                    // SAFETY: tasks have separate tokens.
                    unsafe { produce_f32(isa, out, token * width..(token + 1) * width, out_buffer, fill) };
                }
            })
        }
    }
}

mod cuda {
    use shardline_core::{Result, Tensor};
    use shardline_cuda::Cuda;
    use shardline_cuda::launch::{Grid, array, launch, pointer};

    use super::{ExpertGroups, RouteBackward, Routing, RoutingKernels, SCORE_SUM_FLOOR, Scoring};

    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Router {
        /// The experts, the top k, and the groups' count, kept and summed.
        sizes: [i32; 5],
        is_sigmoid: i32,
        renormalize: i32,
        scale: f32,
        sum_floor: f32,
    }

    /// A warp for each token, with three rows of shared memory.
    fn routing_launch(router: super::Router, logits: &Tensor) -> (Grid, Router) {
        let (tokens, experts, ExpertGroups { count, kept, summed }) =
            (logits.shape()[0], logits.shape()[1], router.groups);
        let router = Router {
            sizes: [experts, router.top_k, count, kept, summed].map(|size| size as i32),
            is_sigmoid: (router.scoring == Scoring::Sigmoid).into(),
            renormalize: router.renormalize.into(),
            scale: router.scale,
            sum_floor: SCORE_SUM_FLOOR,
        };
        (Grid::blocks(tokens, 32).shared(3 * experts * size_of::<f32>()), router)
    }

    impl RoutingKernels for Cuda {
        fn route(
            &self,
            router: super::Router,
            logits: &Tensor,
            bias: Option<&Tensor>,
            given: Option<&Tensor>,
            out: &Routing,
        ) -> Result<()> {
            let (grid, router) = routing_launch(router, logits);
            let [experts, weights, probabilities] = [&out.experts, &out.weights, &out.probabilities].map(pointer);
            let (logits, bias, given) = (array(logits), array(bias), pointer(given));
            launch!(self, "routing/route", grid, router, logits, bias, given, experts, weights, probabilities)
        }

        fn route_backward(&self, router: super::Router, tensors: &RouteBackward, out: &Tensor) -> Result<()> {
            let &RouteBackward { logits, experts, weights_gradient, probabilities_gradient } = tensors;
            let ((grid, router), [weights, probabilities]) =
                (routing_launch(router, logits), [weights_gradient, probabilities_gradient].map(pointer));
            launch!(
                self,
                "routing/route_backward",
                grid,
                router,
                array(logits),
                pointer(experts),
                weights,
                probabilities,
                array(out)
            )
        }
    }
}
