//! Ops that take a tensor of indices.

use crate::{DType, Result, Tensor, check, ensure};

pub trait IndexKernels {
    /// The least and the greatest element of an i32 or i64 tensor that is not empty.
    fn index_bounds(&self, indices: &Tensor) -> Result<(i64, i64)>;
}

/// Checks that `indices` is an i32 or i64 tensor of values in `0..limit`. `what` names one of them: `"token id"`.
pub fn check_indices(op: &str, what: &str, indices: &Tensor, limit: usize) -> Result<()> {
    check::dtype(op, what, indices, &[DType::I32, DType::I64])?;
    if !indices.is_empty() {
        let (least, greatest) = indices.device().index_bounds(indices)?;
        let value = if least < 0 { least } else { greatest };
        let inside = usize::try_from(value).is_ok_and(|value| value < limit);
        ensure!(inside, Index, "{op}: {what} {value} is out of range; it must be at least 0 and below {limit}");
    }
    Ok(())
}
