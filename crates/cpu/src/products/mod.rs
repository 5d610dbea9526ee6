//! Matrix products, and the fused ops built on them.

mod ahead;
mod attention;
mod bands;
mod batch;
mod blocked;
mod cross_entropy;
mod cut;
mod matrix;
mod pack;
#[cfg(test)]
mod tests;
mod thin;
mod tile;
mod transpose;

use shardline_core::ops::products::{Attention, AttentionGradients, Batch, LogitChunk, LogitRows, ProductKernels};
use shardline_core::{Result, Tensor};

use crate::Cpu;

impl ProductKernels for Cpu {
    fn multiply(&self, batch: &Batch) -> Result<()> {
        batch::multiply(self, batch)
    }

    fn attention(&self, attention: &Attention, out: &Tensor, log_sums: &Tensor) -> Result<()> {
        attention::forward(self, attention, out, log_sums)
    }

    fn attention_backward(&self, attention: &Attention, gradients: &AttentionGradients) -> Result<()> {
        attention::backward(self, attention, gradients)
    }

    fn logit_chunk(&self) -> LogitChunk {
        LogitChunk { logits: 18 << 20, rows: 512 }
    }

    fn cross_entropy(&self, rows: &LogitRows) -> Result<Tensor> {
        cross_entropy::cross_entropy(self, rows);
        Ok(rows.logits.clone())
    }
}
