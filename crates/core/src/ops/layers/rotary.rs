//! Rotary position embedding in the rotate-half form: element `i` of a head pairs with element `i + size / 2`.

use super::{check_operand, empty_like, input_dims};
use crate::{DType, Result, Tensor, check, ensure};

pub trait RotaryKernels {
    fn rotary_angles(&self, positions: &Tensor, inverse_frequencies: &Tensor, scale: f32, out: &Tensor) -> Result<()>;

    fn rotary(&self, x: &Tensor, angles: &Tensor, backward: bool, out: &Tensor) -> Result<()>;
}

/// Returns f32 `[tokens, size]`: a token's cosines and then its sines, times `scale`. An angle is the f32 product of
/// position and inverse frequency, as in transformers.
pub fn rotary_angles(positions: &Tensor, inverse_frequencies: &Tensor, scale: f32) -> Result<Tensor> {
    const OP: &str = "rotaryAngles";
    let device = check::same_device(OP, positions, [inverse_frequencies])?;
    check::dtype(OP, "positions", positions, &[DType::I32])?;
    check::dtype(OP, "inverseFrequencies", inverse_frequencies, &[DType::F32])?;
    let [tokens] = check::dims(OP, "positions", positions, "[tokens]")?;
    let [half] = check::dims(OP, "inverseFrequencies", inverse_frequencies, "[head size / 2]")?;
    ensure!(scale.is_finite(), Argument, "{OP}: scale is {scale}, but must be finite");
    let out = Tensor::empty(device, &[tokens, 2 * half], DType::F32)?;
    if !out.is_empty() {
        device.rotary_angles(positions, inverse_frequencies, scale, &out)?;
    }
    Ok(out)
}

/// The `backward` pass is the rotation the other way.
pub fn rotary(x: &Tensor, angles: &Tensor, backward: bool) -> Result<Tensor> {
    const OP: &str = "rotary";
    let [tokens, _, size] = input_dims(OP, "x", x, "[tokens, heads, head size]")?;
    ensure!(size % 2 == 0, Shape, "{OP}: x has shape {:?}, but its head size must be even", x.shape());
    check_operand(OP, "angles", angles, x, &[tokens, size], &[DType::F32])?;
    let out = empty_like(x)?;
    if !out.is_empty() {
        x.device().rotary(x, angles, backward, &out)?;
    }
    Ok(out)
}
