//! Choosing each token's experts from the router's logits.

use super::{check_operand, empty_like, input_dims};
use crate::ops::general::check_indices;
use crate::{DType, Result, Tensor, ensure};

const OP: &str = "route";

/// Added to a sum of scores before dividing by it, as in DeepSeek-V3, because every sigmoid of a row may be zero.
pub const SCORE_SUM_FLOOR: f32 = 1e-20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// Limits a token's choice to the best `kept` of `count` equal runs of experts.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
    /// A group's score is the sum of its best so many experts' scores.
    pub summed: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Router {
    pub scoring: Scoring,
    pub top_k: usize,
    pub groups: ExpertGroups,
    /// Whether a token's weights are divided by their sum.
    pub renormalize: bool,
    pub scale: f32,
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

pub trait RoutingKernels {
    /// Experts are ranked by score plus `bias`. The lower index wins a tie, and NaN ranks as minus infinity.
    fn route(&self, router: Router, logits: &Tensor, bias: Option<&Tensor>, out: &Routing) -> Result<()>;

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

pub fn route(router: Router, logits: &Tensor, bias: Option<&Tensor>) -> Result<Routing> {
    let ([tokens, experts], device) = (check_router(router, logits)?, logits.device());
    if let Some(bias) = bias {
        check_operand(OP, "bias", bias, logits, &[experts], &DType::COMPUTE)?;
    }
    let out = Routing {
        experts: Tensor::empty(device, &[tokens, router.top_k], DType::I32)?,
        weights: Tensor::empty(device, &[tokens, router.top_k], DType::F32)?,
        probabilities: Tensor::empty(device, &[tokens, experts], DType::F32)?,
    };
    device.route(router, logits, bias, &out)?;
    out.experts.block.set_bounds(Some((0, experts as i64 - 1)));
    Ok(out)
}

/// Returns the gradient of the logits.
pub fn route_backward(router: Router, tensors: &RouteBackward) -> Result<Tensor> {
    let logits = tensors.logits;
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
    logits.device().route_backward(router, tensors, &out)?;
    Ok(out)
}
