use napi_derive::napi;
use shardline_core::ops::layers::{self, Destination, Norm, NormBackward};
use shardline_core::{DType, Tensor};

use crate::boundary::{Handle, Result, guard, optional_tensor, register, tensor};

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
