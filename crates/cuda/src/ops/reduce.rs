use shardline_core::ops::general::{Around, Fold, ReduceKernels, Softmax, SoftmaxKernels, computed_as};
use shardline_core::{Result, Tensor};

use crate::Cuda;
use crate::launch::{Array, Grid, array, launch, pointer, variant};

/// How many values a pass folds into one: in a block along the last dimension, and in a thread along any other.
const BLOCK_RUN: usize = 1 << 14;
const THREAD_RUN: usize = 32;
/// Follows the kinds of [`Softmax`] in the kernel's list.
const LOG_SUM_EXP: i32 = 2;

#[derive(Clone, Copy)]
#[repr(C)]
struct Pass {
    x: Array,
    out: Array,
    around: [usize; 3],
    run: usize,
    runs: usize,
    divisor: usize,
    fold: i32,
}

impl Cuda {
    fn normalize_rows(&self, kind: i32, x: &Tensor, width: usize, out: &Tensor) -> Result<()> {
        launch!(
            self,
            variant("softmax/softmax", x.dtype()),
            Grid::rows(x.len() / width, width),
            kind,
            array(x),
            width,
            array(out)
        )
    }
}

impl ReduceKernels for Cuda {
    fn fold(&self, fold: Fold, x: &Tensor, around: Around, divisor: usize, out: &Tensor) -> Result<()> {
        let Around { outer, size, inner } = around;
        let by_block = inner == 1 && size > THREAD_RUN;
        let run = if by_block { BLOCK_RUN } else { THREAD_RUN };
        let runs = size.div_ceil(run);
        let partials = (runs > 1).then(|| self.empty(&[outer, runs, inner], computed_as(x.dtype()))).transpose()?;
        let pass = Pass {
            x: array(x),
            out: array(partials.as_ref().unwrap_or(out)),
            around: [outer, size, inner],
            run,
            runs,
            divisor: if runs > 1 { 1 } else { divisor },
            fold: fold as i32,
        };
        match by_block {
            true => launch!(self, variant("reduce/fold_rows", x.dtype()), Grid::rows(outer * runs, size), pass),
            false => {
                launch!(self, variant("reduce/fold_columns", x.dtype()), Grid::threads(outer * runs * inner), pass)
            }
        }?;
        partials.map_or(Ok(()), |partials| self.fold(fold, &partials, Around { size: runs, ..around }, divisor, out))
    }

    fn argmax_rows(&self, x: &Tensor, width: usize, out: &Tensor) -> Result<()> {
        launch!(self, variant("reduce/argmax", x.dtype()), Grid::rows(out.len(), width), array(x), width, pointer(out))
    }

    fn log_sum_exp_rows(&self, x: &Tensor, width: usize, out: &Tensor) -> Result<()> {
        self.normalize_rows(LOG_SUM_EXP, x, width, out)
    }
}

impl SoftmaxKernels for Cuda {
    fn softmax_rows(&self, op: Softmax, x: &Tensor, width: usize, out: &Tensor) -> Result<()> {
        self.normalize_rows(op as i32, x, width, out)
    }

    fn softmax_rows_backward(&self, op: Softmax, y: &Tensor, grad: &Tensor, width: usize, out: &Tensor) -> Result<()> {
        let (kernel, grid) = (variant("softmax/softmax_backward", y.dtype()), Grid::rows(y.len() / width, width));
        launch!(self, kernel, grid, op as i32, array(y), array(grad), width, array(out))
    }
}
