//! Optimizer steps.

use napi::bindgen_prelude::External;
use napi_derive::napi;
use shardline_core::{self as core, error};
use shardline_optim::update::{Algorithm, Edges, Rule, State};
use shardline_optim::{Clip, ParameterGroup, Shard};

use crate::boundary::{Handle, Result, guard, optional_tensor, register, size, tensor, tensors};
use crate::comm::groups::NativeGroup;

/// An algorithm's name and its options. TypeScript fills in the defaults.
#[napi(object, object_to_js = false)]
pub struct AlgorithmSpec {
    pub name: String,
    pub custom_slots: Option<Vec<String>>,
    pub weight_decay: Option<f64>,
    pub maximize: Option<bool>,
    pub betas: Option<Vec<f64>>,
    pub eps: Option<f64>,
    pub amsgrad: Option<bool>,
    pub cautious: Option<bool>,
    pub momentum: Option<f64>,
    pub dampening: Option<f64>,
    pub nesterov: Option<bool>,
    pub lr_decay: Option<f64>,
    pub initial_accumulator_value: Option<f64>,
    pub alpha: Option<f64>,
    pub centered: Option<bool>,
    pub no_prox: Option<bool>,
}

impl AlgorithmSpec {
    fn betas<const N: usize>(&self) -> core::Result<[f64; N]> {
        let betas = self.betas.as_deref().and_then(|betas| betas.try_into().ok());
        betas.ok_or_else(|| error!(Argument, "{}: betas must be {N} numbers", self.name))
    }

    fn algorithm(&self) -> core::Result<Algorithm> {
        let (number, flag) = (Option::<f64>::unwrap_or_default, Option::<bool>::unwrap_or_default);
        let (eps, momentum) = (number(self.eps), number(self.momentum));
        let rule = match (&self.custom_slots, self.name.as_str()) {
            (Some(slots), name) => Rule::Custom { name: name.into(), slots: slots.clone() },
            (None, name @ ("adam" | "adamw")) => {
                let (amsgrad, cautious) = (flag(self.amsgrad), flag(self.cautious));
                Rule::Adam { betas: self.betas()?, eps, amsgrad, decoupled: name == "adamw", cautious }
            }
            (None, "adamw8bit") => Rule::Adam8Bit { betas: self.betas()?, eps },
            (None, "sgd") => Rule::Sgd { momentum, dampening: number(self.dampening), nesterov: flag(self.nesterov) },
            (None, "adagrad") => Rule::Adagrad {
                lr_decay: number(self.lr_decay),
                initial_sum: number(self.initial_accumulator_value),
                eps,
            },
            (None, "rmsprop") => {
                Rule::RmsProp { alpha: number(self.alpha), eps, momentum, centered: flag(self.centered) }
            }
            (None, "adan") => Rule::Adan { betas: self.betas()?, eps, no_prox: flag(self.no_prox) },
            (None, other) => return Err(error!(Argument, "there is no algorithm {other:?}")),
        };
        Ok(Algorithm { rule, weight_decay: number(self.weight_decay), maximize: flag(self.maximize) })
    }
}

#[napi(object, object_to_js = false)]
pub struct ClipSpec {
    pub by: String,
    pub limit: f64,
}

impl ClipSpec {
    fn clip(self) -> core::Result<Clip> {
        match self.by.as_str() {
            "value" => Ok(Clip::Value(self.limit)),
            "parameter-norm" => Ok(Clip::ParameterNorm(self.limit)),
            "model-norm" => Ok(Clip::ModelNorm(self.limit)),
            other => Err(error!(Argument, "cannot clip by {other:?}")),
        }
    }
}

#[napi(object)]
pub struct StateHandles {
    pub slots: Vec<Handle>,
    pub master: Option<Handle>,
}

#[napi(object, object_to_js = false)]
pub struct StepShard {
    pub path: String,
    pub weight: Handle,
    pub length: f64,
    pub counted: bool,
    pub gradient: Option<Handle>,
    pub steps: f64,
    pub state: Option<StateHandles>,
    /// For moments in 8 bits: how far into a block the shard starts, and other ranks' gradients in its outer blocks.
    pub lead: Option<f64>,
    pub edges: Option<Handle>,
}

impl StepShard {
    fn shard(self) -> core::Result<Shard> {
        let steps = size("the step count", self.steps)? as u64;
        let state = |held: StateHandles| {
            Ok(State { steps, slots: tensors(&held.slots)?, master: optional_tensor(held.master)? })
        };
        Ok(Shard {
            path: self.path,
            weight: tensor(self.weight)?,
            length: size("the region's length", self.length)?,
            counted: self.counted,
            gradient: optional_tensor(self.gradient)?,
            state: self.state.map(state).transpose()?,
            edges: Edges { lead: size("the lead", self.lead.unwrap_or(0.0))?, gradients: optional_tensor(self.edges)? },
        })
    }
}

#[napi(object, object_to_js = false)]
pub struct StepGroup {
    pub algorithm: AlgorithmSpec,
    pub lr: f64,
    pub clip: Option<ClipSpec>,
    pub masters: bool,
    pub shards: Vec<StepShard>,
}

impl StepGroup {
    fn group(self) -> core::Result<ParameterGroup> {
        Ok(ParameterGroup {
            algorithm: self.algorithm.algorithm()?,
            lr: self.lr,
            clip: self.clip.map(ClipSpec::clip).transpose()?,
            masters: self.masters,
            shards: self.shards.into_iter().map(StepShard::shard).collect::<core::Result<_>>()?,
        })
    }
}

#[napi(object, object_from_js = false)]
pub struct ShardResult {
    /// What the gradient was multiplied by.
    pub factor: f64,
    /// The state that a first step made, which JavaScript must free.
    pub created: Option<StateHandles>,
}

#[napi(object, object_from_js = false)]
pub struct StepOutcome {
    pub norm: f64,
    /// For each shard of each group in turn; nothing for one that was left alone.
    pub shards: Vec<Option<ShardResult>>,
}

/// Checks an algorithm's options, and names the state that it keeps.
#[napi]
pub fn algorithm_slots(spec: AlgorithmSpec) -> Result<Vec<String>> {
    guard(|| {
        let algorithm = spec.algorithm()?;
        algorithm.check()?;
        Ok(algorithm.slots().into_iter().map(String::from).collect())
    })
}

#[napi]
pub fn optimizer_step(
    ranks: Option<&External<NativeGroup>>,
    groups: Vec<StepGroup>,
    scale: f64,
) -> Result<StepOutcome> {
    guard(|| {
        let channel = ranks.map(|ranks| &**ranks);
        let groups: core::Result<Vec<_>> = groups.into_iter().map(StepGroup::group).collect();
        let mut groups = groups.map_err(|error| shardline_optim::share_failure(&channel, error))?;
        let outcome = shardline_optim::step(&channel, &mut groups, scale)?;
        let result = |(shard, factor): (Shard, Option<f64>)| {
            let (factor, first) = (factor?, shard.state.filter(|state| state.steps == 1));
            let created = first.map(|State { slots, master, .. }| StateHandles {
                slots: slots.into_iter().map(register).collect(),
                master: master.map(register),
            });
            Some(ShardResult { factor, created })
        };
        let shards = groups.into_iter().flat_map(|group| group.shards).zip(outcome.factors).map(result).collect();
        Ok(StepOutcome { norm: outcome.norm, shards })
    })
}

/// Stands in for `optimizerStep` on a rank that cannot take the step, and makes it fail on the others.
#[napi]
pub fn refuse_optimizer_step(ranks: &External<NativeGroup>, code: String, reason: String) -> Result<()> {
    guard(|| shardline_optim::refuse(&**ranks, &code, &reason))
}
