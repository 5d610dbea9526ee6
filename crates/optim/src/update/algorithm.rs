//! Each algorithm's options, their checks and the state that it keeps.

use shardline_core::{Result, ensure};

use super::codes;

#[derive(Clone, Debug, PartialEq)]
pub struct Algorithm {
    pub rule: Rule,
    pub weight_decay: f64,
    pub maximize: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    /// AdamW when `decoupled`.
    Adam {
        betas: [f64; 2],
        eps: f64,
        amsgrad: bool,
        decoupled: bool,
        cautious: bool,
    },
    /// AdamW whose moments are kept as codes.
    Adam8Bit {
        betas: [f64; 2],
        eps: f64,
    },
    Sgd {
        momentum: f64,
        dampening: f64,
        nesterov: bool,
    },
    Adagrad {
        lr_decay: f64,
        initial_sum: f64,
        eps: f64,
    },
    RmsProp {
        alpha: f64,
        eps: f64,
        momentum: f64,
        centered: bool,
    },
    Adan {
        betas: [f64; 3],
        eps: f64,
        no_prox: bool,
    },
    /// The caller computes this update itself. The kernel only sets up the state, at the first step.
    Custom {
        name: String,
        slots: Vec<String>,
    },
}

/// Kernels compute in f32, so "finite" means finite there.
pub fn check_amount(op: &str, name: &str, value: f64) -> Result<()> {
    let valid = (0.0..=f64::from(f32::MAX)).contains(&value);
    ensure!(valid, Argument, "{op}: {name} is {value:?}, but must be finite and not negative");
    Ok(())
}

impl Algorithm {
    pub fn name(&self) -> &str {
        match self.rule {
            Rule::Adam { decoupled: true, .. } => "adamw",
            Rule::Adam { .. } => "adam",
            Rule::Adam8Bit { .. } => "adamw8bit",
            Rule::Sgd { .. } => "sgd",
            Rule::Adagrad { .. } => "adagrad",
            Rule::RmsProp { .. } => "rmsprop",
            Rule::Adan { .. } => "adan",
            Rule::Custom { ref name, .. } => name,
        }
    }

    pub fn check(&self) -> Result<()> {
        let op = self.name();
        let amount = |name, value| check_amount(op, name, value);
        let fraction = |name, value: f64| {
            ensure!((0.0..=1.0).contains(&value), Argument, "{op}: {name} is {value}, but must be from 0 to 1");
            Ok(())
        };
        let decay_rates = |betas: &[f64]| {
            let valid = betas.iter().all(|beta| (0.0..1.0).contains(beta));
            ensure!(valid, Argument, "{op}: betas is {betas:?}, but each must be at least 0 and below 1");
            Ok(())
        };
        amount("weightDecay", self.weight_decay)?;
        match self.rule {
            Rule::Adam { betas, eps, .. } | Rule::Adam8Bit { betas, eps } => {
                decay_rates(&betas).and(amount("eps", eps))
            }
            Rule::Adan { betas, eps, .. } => decay_rates(&betas).and(amount("eps", eps)),
            Rule::Sgd { momentum, dampening, nesterov } => {
                amount("momentum", momentum).and(fraction("dampening", dampening))?;
                let plain = momentum > 0.0 && dampening == 0.0;
                ensure!(!nesterov || plain, Argument, "{op}: nesterov needs a momentum above 0, and no dampening");
                Ok(())
            }
            Rule::Adagrad { lr_decay, initial_sum, eps } => {
                amount("lrDecay", lr_decay).and(amount("initialAccumulatorValue", initial_sum)).and(amount("eps", eps))
            }
            Rule::RmsProp { alpha, eps, momentum, .. } => {
                fraction("alpha", alpha).and(amount("eps", eps)).and(amount("momentum", momentum))
            }
            Rule::Custom { .. } => Ok(()),
        }
    }

    /// The tensors kept for each parameter, in the order that kernels take them, under `torch.optim`'s names.
    pub fn slots(&self) -> Vec<&str> {
        let kept: &[(&str, bool)] = match self.rule {
            Rule::Adam { amsgrad, .. } => &[("exp_avg", true), ("exp_avg_sq", true), ("max_exp_avg_sq", amsgrad)],
            Rule::Sgd { momentum, .. } => &[("momentum_buffer", momentum > 0.0)],
            Rule::Adagrad { .. } => &[("sum", true)],
            Rule::RmsProp { momentum, centered, .. } => {
                &[("square_avg", true), ("grad_avg", centered), ("momentum_buffer", momentum > 0.0)]
            }
            Rule::Adan { .. } => {
                &[("exp_avg", true), ("exp_avg_diff", true), ("exp_avg_sq", true), ("previous_grad", true)]
            }
            Rule::Adam8Bit { .. } => return codes::SLOTS.map(|(name, ..)| name).into(),
            Rule::Custom { ref slots, .. } => return slots.iter().map(String::as_str).collect(),
        };
        kept.iter().filter(|(_, kept)| *kept).map(|(name, _)| *name).collect()
    }

    pub fn keeps_codes(&self) -> bool {
        matches!(self.rule, Rule::Adam8Bit { .. })
    }

    /// What each slot holds before the first step.
    pub fn initial_state(&self) -> f32 {
        if let Rule::Adagrad { initial_sum, .. } = self.rule { initial_sum as f32 } else { 0.0 }
    }
}
