//! Routing, dispatch and the balancing loss.

use napi_derive::napi;
use shardline_core::ops::layers::{self, CombineBackward, ExpertGroups, RouteBackward, RoutedLayer, Router, Scoring};
use shardline_core::{self as core, error};

use crate::boundary::{Handle, Result, guard, optional_tensor, register, size, sizes, tensor};

#[napi(object)]
pub struct RouterSettings {
    pub scoring: String,
    pub top_k: f64,
    pub groups: f64,
    pub top_groups: f64,
    pub group_score: String,
    pub renormalize: bool,
    pub scale: f64,
}

fn router(settings: RouterSettings) -> core::Result<Router> {
    let scoring = match settings.scoring.as_str() {
        "softmax" => Scoring::Softmax,
        "sigmoid" => Scoring::Sigmoid,
        other => return Err(error!(Argument, "route: unknown scoring {other:?}; use softmax or sigmoid")),
    };
    let summed = match settings.group_score.as_str() {
        "max" => 1,
        "top-two" => 2,
        other => return Err(error!(Argument, "route: unknown groupScore {other:?}; use max or top-two")),
    };
    let (count, kept) = (size("route: groups", settings.groups)?, size("route: topGroups", settings.top_groups)?);
    Ok(Router {
        scoring,
        top_k: size("route: topK", settings.top_k)?,
        groups: ExpertGroups { count, kept, summed },
        renormalize: settings.renormalize,
        scale: settings.scale as f32,
    })
}

#[napi(object)]
pub struct Routed {
    pub experts: Handle,
    pub weights: Handle,
    pub probabilities: Handle,
}

#[napi]
pub fn route(settings: RouterSettings, logits: Handle, bias: Option<Handle>) -> Result<Routed> {
    guard(|| {
        let out = layers::route(router(settings)?, &tensor(logits)?, optional_tensor(bias)?.as_ref())?;
        let [experts, weights, probabilities] = [out.experts, out.weights, out.probabilities].map(register);
        Ok(Routed { experts, weights, probabilities })
    })
}

#[napi]
pub fn route_backward(
    settings: RouterSettings,
    logits: Handle,
    experts: Handle,
    weights_gradient: Option<Handle>,
    probabilities_gradient: Option<Handle>,
) -> Result<Handle> {
    guard(|| {
        let (weights, probabilities) = (optional_tensor(weights_gradient)?, optional_tensor(probabilities_gradient)?);
        let tensors = RouteBackward {
            logits: &tensor(logits)?,
            experts: &tensor(experts)?,
            weights_gradient: weights.as_ref(),
            probabilities_gradient: probabilities.as_ref(),
        };
        layers::route_backward(router(settings)?, &tensors).map(register)
    })
}

#[napi(object)]
pub struct SortedChoices {
    pub counts: Vec<f64>,
    pub tokens: Handle,
    pub choices: Handle,
    pub slots: Handle,
}

#[napi]
pub fn sort_by_expert(experts: Handle, expert_count: f64) -> Result<SortedChoices> {
    guard(|| {
        let order = layers::sort_by_expert(&tensor(experts)?, size("sortByExpert: expertCount", expert_count)?)?;
        let [tokens, choices, slots] = [order.tokens, order.choices, order.slots].map(register);
        Ok(SortedChoices { counts: order.counts.iter().map(|&count| count as f64).collect(), tokens, choices, slots })
    })
}

#[napi]
pub fn dispatch_rows(x: Handle, tokens: Handle, slots: Handle) -> Result<Handle> {
    guard(|| layers::dispatch_rows(&tensor(x)?, &tensor(tokens)?, &tensor(slots)?).map(register))
}

#[napi]
pub fn combine_rows(rows: Handle, weights: Option<Handle>, slots: Handle) -> Result<Handle> {
    guard(|| layers::combine_rows(&tensor(rows)?, optional_tensor(weights)?.as_ref(), &tensor(slots)?).map(register))
}

/// Returns the gradients of the rows and of the weights.
#[napi]
pub fn combine_rows_backward(
    rows: Handle,
    weights: Handle,
    choices: Handle,
    slots: Handle,
    gradient: Handle,
) -> Result<Vec<Handle>> {
    guard(|| {
        let tensors = CombineBackward {
            rows: &tensor(rows)?,
            weights: &tensor(weights)?,
            choices: &tensor(choices)?,
            gradient: &tensor(gradient)?,
        };
        let (rows, weights) = layers::combine_rows_backward(&tensors, &tensor(slots)?)?;
        Ok(vec![register(rows), register(weights)])
    })
}

#[napi]
pub fn regroup_rows(x: Handle, counts: Vec<Vec<f64>>) -> Result<Handle> {
    guard(|| {
        let counts = counts.iter().map(|list| sizes("regroupRows: a count", list)).collect::<core::Result<Vec<_>>>()?;
        layers::regroup_rows(&tensor(x)?, &counts).map(register)
    })
}

#[napi(object)]
pub struct BalancedLayer {
    pub experts: Handle,
    pub probabilities: Handle,
}

#[napi(object)]
pub struct Balanced {
    pub loss: Handle,
    pub slopes: Handle,
    pub documents: Handle,
}

#[napi]
pub fn balancing_loss(routed: Vec<BalancedLayer>, boundaries: &[f64], weights: &[f64]) -> Result<Balanced> {
    guard(|| {
        let resolve = |layer: &BalancedLayer| {
            Ok(RoutedLayer { experts: tensor(layer.experts)?, probabilities: tensor(layer.probabilities)? })
        };
        let routed = routed.iter().map(resolve).collect::<core::Result<Vec<_>>>()?;
        let out = layers::balancing_loss(&routed, &sizes("balancingLoss: a boundary", boundaries)?, weights)?;
        let [loss, slopes, documents] = [out.loss, out.slopes, out.documents].map(register);
        Ok(Balanced { loss, slopes, documents })
    })
}
