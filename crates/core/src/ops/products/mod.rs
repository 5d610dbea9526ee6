//! Matrix products, and the fused ops built on them.

mod attention;
mod batch;
mod cross_entropy;
mod grouped;
mod matmul;

pub use attention::*;
pub use batch::{Batch, Destination, Factor, Part};
pub use cross_entropy::*;
pub use grouped::*;
pub use matmul::*;

use crate::{Result, Tensor};

pub trait ProductKernels {
    fn multiply(&self, batch: &Batch) -> Result<()>;

    /// `out` is like `q`. `log_sums` is f32 `[tokens, heads]`: the logarithm of each softmax's denominator.
    fn attention(&self, attention: &Attention, out: &Tensor, log_sums: &Tensor) -> Result<()>;

    /// Writes every element of the three gradients.
    fn attention_backward(&self, attention: &Attention, gradients: &AttentionGradients) -> Result<()>;

    fn logit_chunk(&self) -> LogitChunk;

    /// Returns the logits' gradient, if one was asked for: in their own place, or rounded to the factors' type.
    fn cross_entropy(&self, rows: &LogitRows) -> Result<Tensor>;
}
