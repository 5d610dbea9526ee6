//! Looking up rows of a table.

use super::{Destination, check_operand, input_dims};
use crate::ops::general::check_indices;
use crate::{DType, Result, Tensor, check, ensure};

const OP: &str = "embedding";

pub trait EmbeddingKernels {
    /// Row `i` of `out` is row `ids[i]` of `table`. Ids are i32 or i64.
    fn take_rows(&self, table: &Tensor, ids: &Tensor, out: &Tensor) -> Result<()>;

    /// Adds row `i` of `gradient` to row `ids[i]` of `out`, in rising order of `i`, unless that id is `padding`.
    fn embedding_backward(
        &self,
        ids: &Tensor,
        padding: Option<usize>,
        gradient: &Tensor,
        out: &Destination,
    ) -> Result<()>;
}

/// Returns the shape of the result.
fn check_embedding(weight: &Tensor, ids: &Tensor, padding: Option<usize>) -> Result<Vec<usize>> {
    check::same_device(OP, weight, [ids])?;
    let [vocabulary, width] = input_dims(OP, "weight", weight, "[vocabulary, width]")?;
    check::dtype(OP, "ids", ids, &[DType::I32, DType::I64])?;
    if let Some(row) = padding {
        ensure!(row < vocabulary, Index, "{OP}: paddingIndex is {row}, but the vocabulary has {vocabulary} tokens");
    }
    check_indices(OP, "token id", ids, vocabulary)?;
    Ok([ids.shape(), &[width]].concat())
}

/// `padding` is only checked here; it takes effect in the backward pass.
pub fn embedding(weight: &Tensor, ids: &Tensor, padding: Option<usize>) -> Result<Tensor> {
    let out = Tensor::empty(weight.device(), &check_embedding(weight, ids, padding)?, weight.dtype())?;
    weight.device().take_rows(weight, ids, &out)?;
    Ok(out)
}

/// `out` is the weight's gradient, in f32.
pub fn embedding_backward(ids: &Tensor, padding: Option<usize>, gradient: &Tensor, out: &Destination) -> Result<()> {
    let table = &out.tensor;
    check::dtype(OP, "the gradient of weight", table, &[DType::F32])?;
    check_operand(OP, "the gradient", gradient, table, &check_embedding(table, ids, padding)?, &DType::COMPUTE)?;
    check::disjoint(OP, table, [ids, gradient])?;
    if table.is_empty() { Ok(()) } else { table.device().embedding_backward(ids, padding, gradient, out) }
}
