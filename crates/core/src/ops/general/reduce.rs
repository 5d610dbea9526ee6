//! Ops that combine the elements along some dimensions.

use super::layout::{Around, check_distinct_dims, computed_as};
use super::shape::with_dims_last;
use super::storage::full;
use crate::{DType, Result, Tensor, check, ensure};

named_ops! {
    /// The greatest and the least value are NaN if any value is.
    Reduction { Sum "sum", Mean "mean", Max "max", Min "min", Argmax "argmax", LogSumExp "logSumExp" }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fold {
    Sum,
    Max,
    Min,
}

/// No tensor that these kernels get is empty.
pub trait ReduceKernels {
    /// Folds `x` along its middle dimension in an order fixed by the shape, and divides floats by `divisor`.
    fn fold(&self, fold: Fold, x: &Tensor, around: Around, divisor: usize, out: &Tensor) -> Result<()>;
    /// The first position of each row's greatest value, or of its first NaN.
    fn argmax_rows(&self, x: &Tensor, width: usize, out: &Tensor) -> Result<()>;
    fn log_sum_exp_rows(&self, x: &Tensor, width: usize, out: &Tensor) -> Result<()>;
}

fn fold(fold: Fold, x: &Tensor, dims: &[usize], divisor: usize, out: &Tensor) -> Result<()> {
    let span = dims.first().map_or(0, |&first| first)..dims.last().map_or(0, |last| last + 1);
    if span.clone().all(|dim| dims.contains(&dim) || x.shape()[dim] == 1) {
        return x.device().fold(fold, x, Around::dims(x.shape(), span), divisor, out);
    }
    let around = Around { outer: out.len(), size: x.len() / out.len(), inner: 1 };
    x.device().fold(fold, &with_dims_last(x, dims)?, around, divisor, out)
}

/// Sums of integers and of bool are i64. So is `Argmax`, which counts row-major through the reduced dimensions.
pub fn reduce(op: Reduction, x: &Tensor, dims: &[usize], keep_dims: bool) -> Result<Tensor> {
    let (name, device) = (op.name(), x.device());
    check_distinct_dims(name, x, dims)?;
    if matches!(op, Reduction::Mean | Reduction::LogSumExp) {
        check::dtype(name, "x", x, &DType::FLOATS)?;
    }
    let dims: Vec<_> = (0..x.shape().len()).filter(|dim| dims.contains(dim)).collect();
    let kept = |(dim, &size): (usize, &usize)| if dims.contains(&dim) { keep_dims.then_some(1) } else { Some(size) };
    let shape: Vec<_> = x.shape().iter().enumerate().filter_map(kept).collect();
    let count: usize = dims.iter().map(|&dim| x.shape()[dim]).product();
    let dtype = match op {
        Reduction::Argmax => DType::I64,
        Reduction::Sum if !x.dtype().is_float() => computed_as(x.dtype()),
        _ => x.dtype(),
    };
    if x.is_empty() {
        let has_identity = matches!(op, Reduction::Sum | Reduction::Mean | Reduction::LogSumExp);
        ensure!(count > 0 || has_identity, Shape, "{name}: {x:?} has no elements along dimensions {dims:?}");
        let value = match op {
            Reduction::Mean => f64::NAN,
            Reduction::LogSumExp => f64::NEG_INFINITY,
            _ => 0.0,
        };
        return full(device, &shape, value, dtype);
    }
    let out = Tensor::empty(device, &shape, dtype)?;
    match op {
        Reduction::Sum => fold(Fold::Sum, x, &dims, 1, &out),
        Reduction::Mean => fold(Fold::Sum, x, &dims, count, &out),
        Reduction::Max => fold(Fold::Max, x, &dims, 1, &out),
        Reduction::Min => fold(Fold::Min, x, &dims, 1, &out),
        Reduction::Argmax => device.argmax_rows(&with_dims_last(x, &dims)?, count, &out),
        Reduction::LogSumExp => device.log_sum_exp_rows(&with_dims_last(x, &dims)?, count, &out),
    }?;
    Ok(out)
}
