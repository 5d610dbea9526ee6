//! The constants of one step. They are worked out here in f64, so that every device gets the same f32 values.
//!
//! Below, `p` is the weight and `g` the unscaled, clipped gradient. A quotient with a zero divisor is zero.

use super::{Algorithm, Rule};

/// `average ← keep · average + take · value`
#[derive(Clone, Copy, Debug)]
pub struct Average {
    pub keep: f32,
    pub take: f32,
}

impl Average {
    fn with_decay(beta: f64) -> Self {
        Self { keep: beta as f32, take: (1.0 - beta) as f32 }
    }
}

/// `g += l2·p`, then `p ← shrink·p − lr·m / (correction·√v + eps)`.
#[derive(Clone, Copy, Debug)]
pub struct Adam {
    pub first: Average,
    pub second: Average,
    pub correction: f32,
    pub eps: f32,
    pub lr: f32,
    pub l2: f32,
    pub shrink: f32,
    pub amsgrad: bool,
    pub cautious: bool,
}

/// `g += l2·p`, then `p −= lr·g`, where the momentum buffer may stand in for `g`.
#[derive(Clone, Copy, Debug)]
pub struct Sgd {
    pub momentum: Option<Average>,
    pub nesterov: bool,
    pub lr: f32,
    pub l2: f32,
}

/// `g += l2·p`, then `p −= lr·g / (√v + eps)`. AdaGrad is the case whose average keeps and takes everything.
#[derive(Clone, Copy, Debug)]
pub struct RmsProp {
    pub average: Average,
    pub centered: bool,
    pub momentum: Option<f32>,
    pub eps: f32,
    pub lr: f32,
    pub l2: f32,
}

/// `p ← shrink·p − (first_lr·m + change_lr·d) / (correction·√n + eps)`
#[derive(Clone, Copy, Debug)]
pub struct Adan {
    pub first: Average,
    pub change: Average,
    pub second: Average,
    pub first_lr: f32,
    pub change_lr: f32,
    pub correction: f32,
    pub eps: f32,
    pub shrink: f32,
    /// False at the first step, whose change of gradient is zero.
    pub has_previous: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Formula {
    Adam(Adam),
    Sgd(Sgd),
    RmsProp(RmsProp),
    Adan(Adan),
}

impl Algorithm {
    /// The formula of step number `step`, counted from 1. A custom algorithm has none.
    pub fn formula(&self, lr: f64, step: u64) -> Option<Formula> {
        let bias = |beta: f64| 1.0 - beta.powf(step as f64);
        let (l2, decay) = (self.weight_decay as f32, lr * self.weight_decay);
        Some(match self.rule {
            Rule::Adam { betas: [first, second], eps, amsgrad, decoupled, cautious } => Formula::Adam(Adam {
                first: Average::with_decay(first),
                second: Average::with_decay(second),
                correction: bias(second).sqrt().recip() as f32,
                eps: eps as f32,
                lr: (lr / bias(first)) as f32,
                l2: if decoupled { 0.0 } else { l2 },
                shrink: if decoupled { (1.0 - decay) as f32 } else { 1.0 },
                amsgrad,
                cautious,
            }),
            Rule::Adam8Bit { betas, eps } => {
                let rule = Rule::Adam { betas, eps, amsgrad: false, decoupled: true, cautious: false };
                return Self { rule, ..*self }.formula(lr, step);
            }
            Rule::Sgd { momentum, dampening, nesterov } => {
                // As in torch.optim, the first gradient is not dampened.
                let take = if step == 1 { 1.0 } else { (1.0 - dampening) as f32 };
                let momentum = (momentum > 0.0).then_some(Average { keep: momentum as f32, take });
                Formula::Sgd(Sgd { momentum, nesterov, lr: lr as f32, l2 })
            }
            Rule::Adagrad { lr_decay, eps, .. } => Formula::RmsProp(RmsProp {
                average: Average { keep: 1.0, take: 1.0 },
                centered: false,
                momentum: None,
                eps: eps as f32,
                lr: (lr / (1.0 + (step - 1) as f64 * lr_decay)) as f32,
                l2,
            }),
            Rule::RmsProp { alpha, eps, momentum, centered } => Formula::RmsProp(RmsProp {
                average: Average::with_decay(alpha),
                centered,
                momentum: (momentum > 0.0).then_some(momentum as f32),
                eps: eps as f32,
                lr: lr as f32,
                l2,
            }),
            Rule::Adan { betas: [first, change, second], eps, no_prox } => {
                let (shrink, lr) = if no_prox { (1.0 - decay, lr) } else { (1.0 / (1.0 + decay), lr / (1.0 + decay)) };
                Formula::Adan(Adan {
                    first: Average::with_decay(first),
                    change: Average::with_decay(change),
                    second: Average::with_decay(second),
                    first_lr: (lr / bias(first)) as f32,
                    change_lr: (lr * change / bias(change)) as f32,
                    correction: bias(second).sqrt().recip() as f32,
                    eps: eps as f32,
                    shrink: shrink as f32,
                    has_previous: step > 1,
                })
            }
            Rule::Custom { .. } => return None,
        })
    }
}
