//! Filling tensors, converting their type, and changing them in place.

use super::Operand;
use crate::{DType, DeviceRef, Result, Tensor, check, ensure};

pub trait StorageKernels {
    /// Element `i` becomes `start + i * step`. For the types that are not floats, both are whole numbers.
    fn fill(&self, target: &Tensor, start: f64, step: f64) -> Result<()>;
    /// The tensors have equally many elements, of any types.
    fn convert(&self, target: &Tensor, x: &Tensor) -> Result<()>;
    /// A scale that is a tensor has one element, of a float type.
    fn add_scaled(&self, target: &Tensor, x: &Tensor, scale: &Operand) -> Result<()>;
    fn scale(&self, target: &Tensor, scale: &Operand) -> Result<()>;
}

/// Integer types take only the numbers that they hold exactly.
pub(super) fn check_number(op: &str, value: f64, dtype: DType) -> Result<()> {
    let range = match dtype {
        DType::I32 => f64::from(i32::MIN)..-f64::from(i32::MIN),
        DType::I64 => i64::MIN as f64..-(i64::MIN as f64),
        DType::Bool => 0.0..2.0,
        _ => return Ok(()),
    };
    let exact = range.contains(&value) && value.fract() == 0.0;
    ensure!(exact, Argument, "{op}: {dtype} cannot hold the number {value}; use a float type");
    Ok(())
}

pub fn full(device: DeviceRef, shape: &[usize], value: f64, dtype: DType) -> Result<Tensor> {
    check_number("full", value, dtype)?;
    let out = Tensor::empty(device, shape, dtype)?;
    device.fill(&out, value, 0.0)?;
    Ok(out)
}

/// The numbers from `start` up to, and not including, `end`.
pub fn arange(device: DeviceRef, start: f64, end: f64, step: f64, dtype: DType) -> Result<Tensor> {
    let valid = start.is_finite() && end.is_finite() && step.is_finite() && step != 0.0;
    ensure!(valid, Argument, "arange: from {start} to {end} by {step}; all must be finite, and the step not zero");
    let count = ((end - start) / step).ceil().max(0.0);
    for value in [start, step, start + (count - 1.0).max(0.0) * step] {
        check_number("arange", value, dtype)?;
    }
    let out = Tensor::empty(device, &[count as usize], dtype)?;
    device.fill(&out, start, step)?;
    Ok(out)
}

/// Always a new buffer. Floats become integers by rounding toward zero, within the type's range, and NaN becomes 0.
pub fn cast(x: &Tensor, dtype: DType) -> Result<Tensor> {
    let out = Tensor::empty(x.device(), x.shape(), dtype)?;
    x.device().convert(&out, x)?;
    Ok(out)
}

fn check_in_place(op: &str, target: &Tensor, x: &Tensor) -> Result<DeviceRef> {
    ensure!(target.len() == x.len(), Shape, "{op}: {target:?} and {x:?} must have equally many elements");
    check::disjoint(op, target, [x])?;
    check::same_device(op, target, [x])
}

/// Overwrites `target` with the elements of `x`, converted as by [`cast`].
pub fn copy_into(target: &Tensor, x: &Tensor) -> Result<()> {
    let device = check_in_place("copyInto", target, x)?;
    target.block.set_bounds(None);
    device.convert(target, x)
}

/// A scale may be a tensor, so that nobody has to wait for the device to read it.
fn check_scale(op: &str, target: &Tensor, scale: &Operand) -> Result<()> {
    check::dtype(op, "the target", target, &DType::FLOATS)?;
    let Operand::Tensor(scale) = scale else { return Ok(()) };
    check::dtype(op, "the scale", scale, &DType::FLOATS)?;
    ensure!(scale.len() == 1, Shape, "{op}: the scale is {scale:?}, but must have one element");
    check::same_device(op, target, [scale])?;
    check::disjoint(op, target, [scale])
}

/// `target += scale * x`, computed in f64 if either is f64, and otherwise in f32.
pub fn add_into(target: &Tensor, x: &Tensor, scale: &Operand) -> Result<()> {
    check_scale("addInto", target, scale)?;
    check::dtype("addInto", "x", x, &DType::FLOATS)?;
    check_in_place("addInto", target, x)?.add_scaled(target, x, scale)
}

/// `target *= scale`.
pub fn scale_into(target: &Tensor, scale: &Operand) -> Result<()> {
    check_scale("scaleInto", target, scale)?;
    target.device().scale(target, scale)
}
