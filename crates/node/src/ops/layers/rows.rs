//! Norms, rotary embedding, activations and embedding.

use napi_derive::napi;
use shardline_core::ops::layers::{self, Activated, Destination, Norm, NormBackward};
use shardline_core::{self as core, DType, Tensor};

use crate::boundary::{Handle, Result, guard, optional_tensor, register, size, sizes, tensor};

#[napi(object)]
pub struct NormSettings {
    pub centered: bool,
    pub eps: f64,
}

impl From<NormSettings> for Norm {
    fn from(NormSettings { centered, eps }: NormSettings) -> Self {
        Self { centered, eps: eps as f32 }
    }
}

#[napi(object)]
pub struct Normed {
    pub normed: Handle,
    pub sum: Option<Handle>,
}

#[napi]
pub fn norm_forward(
    settings: NormSettings,
    x: Handle,
    residual: Option<Handle>,
    weight: Handle,
    bias: Option<Handle>,
) -> Result<Normed> {
    guard(|| {
        let (residual, bias) = (optional_tensor(residual)?, optional_tensor(bias)?);
        let (normed, sum) =
            layers::norm(settings.into(), &tensor(x)?, residual.as_ref(), &tensor(weight)?, bias.as_ref())?;
        Ok(Normed { normed: register(normed), sum: sum.map(register) })
    })
}

/// Asks for a gradient: added to `existing`, or else returned as a new tensor.
#[napi(object)]
pub struct WantedGradient {
    pub existing: Option<Handle>,
}

#[napi(object)]
pub struct WantedNormGradients {
    pub input: Option<WantedGradient>,
    pub weight: Option<WantedGradient>,
    pub bias: Option<WantedGradient>,
}

/// Returns the new gradients of the input, the weight and the bias.
#[napi]
pub fn norm_backward(
    settings: NormSettings,
    input: Handle,
    weight: Handle,
    normed_gradient: Handle,
    sum_gradient: Option<Handle>,
    wanted: WantedNormGradients,
) -> Result<Vec<Option<Handle>>> {
    guard(|| {
        let (input, weight, sum_gradient) = (tensor(input)?, tensor(weight)?, optional_tensor(sum_gradient)?);
        let destination = |wanted: Option<WantedGradient>, like: &Tensor, dtype| {
            wanted
                .map(|wanted| Destination::new(optional_tensor(wanted.existing)?, like, like.shape(), dtype))
                .transpose()
        };
        let destinations = [
            destination(wanted.input, &input, input.dtype())?,
            destination(wanted.weight, &weight, DType::F32)?,
            destination(wanted.bias, &weight, DType::F32)?,
        ];
        let [input_gradient, weight_gradient, bias_gradient] = destinations.each_ref().map(Option::as_ref);
        let tensors = NormBackward {
            input: &input,
            weight: &weight,
            normed_gradient: &tensor(normed_gradient)?,
            sum_gradient: sum_gradient.as_ref(),
            input_gradient,
            weight_gradient,
            bias_gradient,
        };
        layers::norm_backward(settings.into(), &tensors)?;
        Ok(destinations.map(|destination| destination?.into_new().map(register)).into())
    })
}

#[napi]
pub fn rotary_angles(positions: Handle, inverse_frequencies: Handle, scale: f64) -> Result<Handle> {
    guard(|| layers::rotary_angles(&tensor(positions)?, &tensor(inverse_frequencies)?, scale as f32).map(register))
}

#[napi]
pub fn rotary(x: Handle, angles: Handle, backward: bool) -> Result<Handle> {
    guard(|| layers::rotary(&tensor(x)?, &tensor(angles)?, backward).map(register))
}

/// Without `up`, `halves` tells whether each row of `x` holds a gate half and an up half.
fn operands(x: Handle, up: Option<Handle>, halves: bool) -> core::Result<Activated> {
    let x = tensor(x)?;
    Ok(match optional_tensor(up)? {
        Some(up) => Activated::Gated { gate: x, up },
        None if halves => Activated::Halves(x),
        None => Activated::Plain(x),
    })
}

#[napi]
pub fn activation(kind: String, x: Handle, up: Option<Handle>, halves: bool) -> Result<Handle> {
    guard(|| layers::activation(kind.parse()?, &operands(x, up, halves)?).map(register))
}

/// Returns one gradient for each tensor operand.
#[napi]
pub fn activation_backward(
    kind: String,
    x: Handle,
    up: Option<Handle>,
    halves: bool,
    gradient: Handle,
) -> Result<Vec<Handle>> {
    guard(|| {
        Ok(match layers::activation_backward(kind.parse()?, &operands(x, up, halves)?, &tensor(gradient)?)? {
            Activated::Plain(only) | Activated::Halves(only) => vec![register(only)],
            Activated::Gated { gate, up } => vec![register(gate), register(up)],
        })
    })
}

fn padding_row(padding: Option<f64>) -> core::Result<Option<usize>> {
    padding.map(|row| size("embedding: paddingIndex", row)).transpose()
}

#[napi]
pub fn embedding(weight: Handle, ids: Handle, padding: Option<f64>) -> Result<Handle> {
    guard(|| layers::embedding(&tensor(weight)?, &tensor(ids)?, padding_row(padding)?).map(register))
}

/// Adds to `existing`, or else returns a new gradient of the weight's `shape`.
#[napi]
pub fn embedding_backward(
    shape: Vec<f64>,
    ids: Handle,
    padding: Option<f64>,
    gradient: Handle,
    existing: Option<Handle>,
) -> Result<Option<Handle>> {
    guard(|| {
        let gradient = tensor(gradient)?;
        let out = Destination::new(optional_tensor(existing)?, &gradient, &sizes("a dimension", &shape)?, DType::F32)?;
        layers::embedding_backward(&tensor(ids)?, padding_row(padding)?, &gradient, &out)?;
        Ok(out.into_new().map(register))
    })
}
