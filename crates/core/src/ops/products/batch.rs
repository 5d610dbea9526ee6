//! The one request that every matrix product makes of a device.

use crate::{DType, Result, Tensor, check, ensure};

/// One side of a product. If `transposed`, its matrices are stored with rows and columns swapped.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub tensor: &'a Tensor,
    pub transposed: bool,
}

impl<'a> Factor<'a> {
    pub fn plain(tensor: &'a Tensor) -> Self {
        Self { tensor, transposed: false }
    }

    pub fn transposed(tensor: &'a Tensor) -> Self {
        Self { tensor, transposed: true }
    }
}

/// One product of contiguous matrices: `[rows, depth] · [depth, columns]`. Any size may be zero.
#[derive(Clone, Copy)]
pub struct Part {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// The first element in the left side, the right side and the output.
    pub starts: [usize; 3],
}

/// Products that write separate parts of one output. The tensors are all f64, or else any mix of the types that are
/// computed in f32.
pub struct Batch<'a> {
    pub left: Factor<'a>,
    pub right: Factor<'a>,
    /// `[columns]`, added to every row. Never together with `accumulate`.
    pub bias: Option<&'a Tensor>,
    pub out: &'a Tensor,
    /// Whether to add to what `out` holds.
    pub accumulate: bool,
    /// Whether each part must round as it would among any other parts, even if a faster kernel suits these.
    pub independent: bool,
    pub count: usize,
    pub part: &'a (dyn Fn(usize) -> Part + Sync),
}

/// Where a product goes.
#[derive(Clone, Copy)]
pub enum Destination<'a> {
    New(DType),
    /// A tensor with as many elements as the product.
    AddTo(&'a Tensor),
}

/// A [`Batch`] that has no output yet.
pub(super) struct Request<'a> {
    pub op: &'a str,
    pub factors: [Factor<'a>; 2],
    pub bias: Option<&'a Tensor>,
    pub shape: &'a [usize],
    pub independent: bool,
    pub count: usize,
    pub part: &'a (dyn Fn(usize) -> Part + Sync),
}

impl Request<'_> {
    /// Checks devices and types, and returns the tensor that was written. The caller has checked the factors' shapes.
    pub fn run(self, destination: Destination) -> Result<Tensor> {
        let Self { op, factors: [left, right], bias, shape, independent, count, part } = self;
        let (out, accumulate) = match destination {
            Destination::New(dtype) => (Tensor::empty(left.tensor.device(), shape, dtype)?, false),
            Destination::AddTo(out) => (out.clone(), true),
        };
        let inputs = || [left.tensor, right.tensor].into_iter().chain(bias);
        let device = check::same_device(op, &out, inputs())?;
        check::disjoint(op, &out, inputs())?;
        let fits = out.len() == crate::element_count(shape)?;
        ensure!(fits, Shape, "{op}: a product of shape {shape:?} cannot be added to {out:?}");
        let allowed: &[DType] = if left.tensor.dtype() == DType::F64 { &[DType::F64] } else { &DType::COMPUTE };
        inputs().chain([&out]).try_for_each(|tensor| check::dtype(op, "an operand", tensor, allowed))?;
        if !out.is_empty() {
            device.multiply(&Batch { left, right, bias, out: &out, accumulate, independent, count, part })?;
        }
        Ok(out)
    }
}

/// Checks that the named tensors share one float type.
pub(super) fn check_same_floats(op: &str, (name, first): (&str, &Tensor), others: &[(&str, &Tensor)]) -> Result<()> {
    check::dtype(op, name, first, &DType::FLOATS)?;
    for (other_name, other) in others {
        let same = other.dtype() == first.dtype();
        ensure!(same, DType, "{op}: {name} is {first:?} but {other_name} is {other:?}; cast them to one type");
    }
    Ok(())
}
