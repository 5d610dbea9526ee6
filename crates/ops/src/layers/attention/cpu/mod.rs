//! Tiled attention over packed documents.
//!
//! # Note: queries lie along the lanes
//! The queries of all heads that share a key-value head form one list, token by token, which is cut into blocks. Scores
//! are held as [keys, queries], so a softmax needs no sum across lanes, keys and values need no transposing, and the
//! heads of a group share each tile of keys. Every cut starts from the document's own first query and key, so its
//! result does not depend on its neighbours.

mod backward;
mod block;
mod cache;
mod forward;
mod lone;

use shardline_core::{Result, Tensor};
use shardline_cpu::Cpu;

use super::{Attention, AttentionGradients, AttentionKernels};

impl AttentionKernels for Cpu {
    fn attention(&self, attention: &Attention, out: &Tensor, log_sums: &Tensor) -> Result<()> {
        forward::forward(self, attention, out, log_sums)
    }

    fn attention_backward(&self, attention: &Attention, gradients: &AttentionGradients) -> Result<()> {
        backward::backward(self, attention, gradients)
    }

    fn store_in_cache(&self, cache: &Tensor, rows: &Tensor, x: &Tensor) -> Result<()> {
        cache::store(self, cache, rows, x);
        Ok(())
    }
}
