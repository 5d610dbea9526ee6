use napi::bindgen_prelude::Float64Array;
use napi_derive::napi;
use shardline_core::ops::products::{LinearCrossEntropy, WantedGradients};

use crate::boundary::{Handle, Result, guard, optional_tensor, register, tensor};

#[napi(object, object_to_js = false)]
pub struct CrossEntropyCall {
    pub hidden: Handle,
    pub weight: Handle,
    pub labels: Float64Array,
    pub ignore_index: f64,
    pub label_smoothing: f64,
    pub wants_hidden_gradient: bool,
    pub wants_weight_gradient: bool,
    /// The gradients are those of the sum of the losses times these.
    pub loss_weights: Option<Handle>,
    /// Takes the weight's gradient, which is then not returned.
    pub add_weight_gradient_to: Option<Handle>,
}

#[napi(object)]
pub struct CrossEntropyResult {
    pub losses: Handle,
    pub sum: Handle,
    pub count: f64,
    pub hidden_gradient: Option<Handle>,
    pub weight_gradient: Option<Handle>,
}

#[napi]
pub fn linear_cross_entropy(call: CrossEntropyCall) -> Result<CrossEntropyResult> {
    guard(|| {
        let (loss_weights, sum) = (optional_tensor(call.loss_weights)?, optional_tensor(call.add_weight_gradient_to)?);
        let op = LinearCrossEntropy {
            hidden: &tensor(call.hidden)?,
            weight: &tensor(call.weight)?,
            labels: &call.labels,
            ignore_index: call.ignore_index,
            smoothing: call.label_smoothing,
        };
        let result = op.compute(&WantedGradients {
            loss_weights: loss_weights.as_ref(),
            hidden: call.wants_hidden_gradient,
            weight: call.wants_weight_gradient,
            add_weight_to: sum.as_ref(),
        })?;
        Ok(CrossEntropyResult {
            losses: register(result.losses),
            sum: register(result.sum),
            count: result.count as f64,
            hidden_gradient: result.hidden_gradient.map(register),
            weight_gradient: result.weight_gradient.filter(|_| sum.is_none()).map(register),
        })
    })
}
