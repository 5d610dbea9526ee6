//! RMS norm and layer norm over the last dimension, with an optional residual added first.

use super::{Destination, check_operand, empty_like, row_width};
use crate::{DType, Result, Tensor, check, ensure};

#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// Layer norm subtracts each row's mean; RMS norm does not.
    pub centered: bool,
    pub eps: f32,
}

pub struct NormForward<'a> {
    pub x: &'a Tensor,
    /// The residual, and where `x + residual` goes. The norm is of that sum as it was rounded for storage.
    pub residual: Option<(&'a Tensor, &'a Tensor)>,
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub normed: &'a Tensor,
}

/// Row statistics are computed again, which costs less than storing them once the row is in cache.
pub struct NormBackward<'a> {
    /// What was normalized: the sum, if there was a residual.
    pub input: &'a Tensor,
    pub weight: &'a Tensor,
    pub normed_gradient: &'a Tensor,
    /// The gradient that reached the sum by other paths. It is added to the input's.
    pub sum_gradient: Option<&'a Tensor>,
    pub input_gradient: Option<&'a Destination>,
    pub weight_gradient: Option<&'a Destination>,
    pub bias_gradient: Option<&'a Destination>,
}

pub trait NormKernels {
    fn norm(&self, norm: Norm, tensors: &NormForward) -> Result<()>;

    fn norm_backward(&self, norm: Norm, tensors: &NormBackward) -> Result<()>;
}

/// Returns the op's name and the width of a row.
fn check_norm(norm: Norm, with_residual: bool, x: &Tensor, weight: &Tensor) -> Result<(&'static str, usize)> {
    let op = [["rmsNorm", "addRmsNorm"], ["layerNorm", "addLayerNorm"]][norm.centered as usize][with_residual as usize];
    let eps = norm.eps;
    ensure!(eps.is_finite() && eps >= 0.0, Argument, "{op}: eps is {eps}, but must be finite and not negative");
    let width = row_width(op, "x", x)?;
    check_operand(op, "weight", weight, x, &[width], &DType::COMPUTE)?;
    Ok((op, width))
}

/// Returns the normalized rows and, given a residual, `x + residual`.
pub fn norm(
    norm: Norm,
    x: &Tensor,
    residual: Option<&Tensor>,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<(Tensor, Option<Tensor>)> {
    let (op, width) = check_norm(norm, residual.is_some(), x, weight)?;
    if let Some(residual) = residual {
        check_operand(op, "residual", residual, x, x.shape(), &[x.dtype()])?;
    }
    if let Some(bias) = bias {
        check_operand(op, "bias", bias, x, &[width], &DType::COMPUTE)?;
    }
    let (normed, sum) = (empty_like(x)?, residual.map(empty_like).transpose()?);
    if !x.is_empty() {
        let residual = residual.zip(sum.as_ref());
        x.device().norm(norm, &NormForward { x, residual, weight, bias, normed: &normed })?;
    }
    Ok((normed, sum))
}

pub fn norm_backward(norm: Norm, tensors: &NormBackward) -> Result<()> {
    let &NormBackward { input, weight, normed_gradient, sum_gradient, .. } = tensors;
    let (op, width) = check_norm(norm, sum_gradient.is_some(), input, weight)?;
    let mut used = vec![input, weight];
    for gradient in [normed_gradient].into_iter().chain(sum_gradient) {
        check_operand(op, "the gradient of a result", gradient, input, input.shape(), &DType::COMPUTE)?;
        used.push(gradient);
    }
    for (name, destination, shape) in [
        ("the gradient of x", tensors.input_gradient, input.shape()),
        ("the gradient of weight", tensors.weight_gradient, weight.shape()),
        ("the gradient of bias", tensors.bias_gradient, weight.shape()),
    ] {
        if let Some(Destination { tensor, .. }) = destination {
            check_operand(op, name, tensor, input, shape, &DType::COMPUTE)?;
            check::disjoint(op, tensor, used.iter().copied())?;
            used.push(tensor);
        }
    }
    if width == 0 { Ok(()) } else { input.device().norm_backward(norm, tensors) }
}
