use shardline_core::ops::general::{Around, Fold, Operand, ReduceKernels, StorageKernels};
use shardline_core::ops::layers::{self, Destination, NormBackward, NormForward, NormKernels};
use shardline_core::{DType, Result, Tensor};

use crate::Cuda;
use crate::launch::{Array, Grid, PACK, Target, are_aligned_bf16, array, launch};

/// A norm's backward pass has at most this many blocks, each with its own sums for the parameters. They fill a GPU, and
/// do not depend on which it is.
const NORM_BLOCKS: usize = 512;
/// The packs of a row that each thread of rms_norm.cu holds.
const HELD_PACKS: usize = 2;

#[derive(Clone, Copy)]
#[repr(C)]
struct Norm {
    rows: usize,
    width: usize,
    eps: f32,
    centered: i32,
}

impl Norm {
    fn of(norm: layers::Norm, x: &Tensor, weight: &Tensor) -> Self {
        Self { rows: x.len() / weight.len(), width: weight.len(), eps: norm.eps, centered: norm.centered.into() }
    }

    /// The file of kernels for these arrays, and their grid. `is_plain` says that only the usual tensors are involved.
    fn kernels(&self, blocks: usize, is_plain: bool, arrays: &[Array]) -> (&'static str, Grid) {
        let threads = self.width.div_ceil(HELD_PACKS * PACK).next_multiple_of(32);
        match is_plain && self.centered == 0 && threads <= 512 && are_aligned_bf16(self.width, arrays) {
            true => ("rms_norm", Grid::blocks(blocks, threads)),
            false => ("norm", Grid::rows(blocks, self.width)),
        }
    }
}

impl NormKernels for Cuda {
    fn norm(&self, norm: layers::Norm, tensors: &NormForward) -> Result<()> {
        let &NormForward { x, residual, weight, bias, normed } = tensors;
        let (norm, (residual, sum)) = (Norm::of(norm, x, weight), residual.unzip());
        let arrays @ [x, residual, sum, weight, out] = [Some(x), residual, sum, Some(weight), Some(normed)].map(array);
        let (file, grid) = norm.kernels(norm.rows, bias.is_none(), &arrays);
        launch!(self, format!("{file}/norm_forward"), grid, norm, x, residual, sum, weight, array(bias), out)
    }

    fn norm_backward(&self, norm: layers::Norm, tensors: &NormBackward) -> Result<()> {
        let &NormBackward { input, weight, normed_gradient, sum_gradient, input_gradient, .. } = tensors;
        let norm = Norm::of(norm, input, weight);
        let (blocks, parameters) = (norm.rows.min(NORM_BLOCKS), [tensors.weight_gradient, tensors.bias_gradient]);
        let [weight_sums, bias_sums] =
            parameters.map(|wanted| wanted.map(|_| self.empty(&[blocks, norm.width], DType::F32)));
        let sums = [weight_sums.transpose()?, bias_sums.transpose()?];
        let target = |to: &Destination| Target { array: array(&to.tensor), accumulate: to.accumulate.into() };
        let (dx, [weight_sums, bias_sums]) =
            (input_gradient.map(target).unwrap_or_default(), sums.each_ref().map(|sums| array(sums.as_ref())));
        let ([x, weight, dy], passed) = ([input, weight, normed_gradient].map(array), array(sum_gradient));
        let is_plain = bias_sums.address == 0 && input_gradient.is_some();
        let (file, grid) = norm.kernels(blocks, is_plain, &[x, weight, dy, passed, dx.array]);
        launch!(self, format!("{file}/norm_backward"), grid, norm, x, weight, dy, passed, dx, weight_sums, bias_sums)?;

        for (Destination { tensor, accumulate }, sums) in parameters.into_iter().flatten().zip(sums.iter().flatten()) {
            let total = if *accumulate { self.empty(&[norm.width], DType::F32)? } else { tensor.clone() };
            match blocks {
                0 => self.fill(&total, 0.0, 0.0),
                _ => self.fold(Fold::Sum, sums, Around { outer: 1, size: blocks, inner: norm.width }, 1, &total),
            }?;
            if *accumulate {
                self.add_scaled(tensor, &total, &Operand::Number(1.0))?;
            }
        }
        Ok(())
    }
}
