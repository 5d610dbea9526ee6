//! The loss that keeps experts evenly in use, computed for each document apart.

use super::{check_operand, host_array};
use crate::ops::general::check_indices;
use crate::{DType, Result, Tensor, check, ensure, error};

const OP: &str = "balancingLoss";

pub struct RoutedLayer {
    /// i32 `[tokens, top_k]`.
    pub experts: Tensor,
    /// f32 `[tokens, experts]`.
    pub probabilities: Tensor,
}

pub struct Balance {
    /// An f32 scalar.
    pub loss: Tensor,
    /// f32 `[documents, experts]`. The loss is linear in the probabilities, and these are its coefficients.
    pub slopes: Tensor,
    /// i32 `[tokens]`: each token's row of `slopes`.
    pub documents: Tensor,
}

pub trait BalancingKernels {
    /// Writes `slopes[d, e]`, which is `factors[d]` times the number of document `d`'s choices of expert `e` in all
    /// layers, and the loss: the sum over layers of `slopes[d, e] * probabilities[t, e]` for each token `t` of `d`.
    fn balancing_loss(
        &self,
        layers: &[RoutedLayer],
        boundaries: &[usize],
        factors: &[f64],
        out: &Balance,
    ) -> Result<()>;
}

/// The sum over documents of `weight * E * Σₑ fₑ Pₑ`. Document `d` is the tokens `boundaries[d]..boundaries[d + 1]`.
pub fn balancing_loss(layers: &[RoutedLayer], boundaries: &[usize], weights: &[f64]) -> Result<Balance> {
    let first = &layers.first().ok_or_else(|| error!(Argument, "{OP}: give at least one layer"))?.probabilities;
    let [tokens, expert_count] = check::dims(OP, "probabilities", first, "[tokens, experts]")?;
    ensure!(expert_count > 0, Shape, "{OP}: probabilities has shape {:?}, but needs an expert", first.shape());
    for RoutedLayer { experts, probabilities } in layers {
        check_operand(OP, "probabilities", probabilities, first, first.shape(), &[DType::F32])?;
        let [_, top_k] = check::dims(OP, "experts", experts, "[tokens, topK]")?;
        check_operand(OP, "experts", experts, first, &[tokens, top_k], &[DType::I32])?;
        check_indices(OP, "expert", experts, expert_count)?;
    }
    let spans = boundaries.first() == Some(&0) && boundaries.last() == Some(&tokens) && boundaries.is_sorted();
    ensure!(spans, Argument, "{OP}: boundaries must start at 0, never fall, and end at the {tokens} tokens");
    let (count, given) = (boundaries.len() - 1, weights.len());
    ensure!(given == count, Argument, "{OP}: there are {count} documents, but {given} example weights");
    ensure!(weights.iter().all(|weight| weight.is_finite()), Argument, "{OP}: an example weight is not finite");

    let (mut documents, mut factors) = (host_array::<i32>(OP, tokens)?, host_array(OP, count)?);
    for (document, span) in boundaries.windows(2).enumerate().filter(|(_, span)| span[0] < span[1]) {
        documents[span[0]..span[1]].fill(document as i32);
        let rows = ((span[1] - span[0]) * layers.len()) as f64;
        factors[document] = weights[document] * expert_count as f64 / (rows * rows);
    }
    let device = first.device();
    let out = Balance {
        loss: Tensor::empty(device, &[], DType::F32)?,
        slopes: Tensor::empty(device, &[count, expert_count], DType::F32)?,
        documents: Tensor::from_slice(device, &[tokens], &documents)?,
    };
    device.balancing_loss(layers, boundaries, &factors, &out)?;
    Ok(out)
}
