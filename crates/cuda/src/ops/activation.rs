use shardline_core::ops::layers::{Activated, Activation, ActivationKernels};
use shardline_core::{Result, Tensor};

use crate::Cuda;
use crate::launch::{Array, Grid, are_aligned_bf16, array, launch};

#[derive(Clone, Copy)]
#[repr(C)]
struct Operands {
    gate: Array,
    up: Array,
    stride: usize,
}

impl Operands {
    fn kernel(&self, kind: Activation, width: usize, others: &[Array]) -> &'static str {
        let is_gated_silu = matches!(kind, Activation::Silu) && self.up.address != 0;
        match is_gated_silu && are_aligned_bf16(width, &[self.gate, self.up]) && are_aligned_bf16(width, others) {
            true => "activation/gated_silu_bf16",
            false => "activation/activation",
        }
    }

    /// Also returns the rows and the width of the result.
    fn of(activated: &Activated) -> (Self, [usize; 2]) {
        let flat = |gate: &Tensor, up: Option<&Tensor>| {
            (Self { gate: array(gate), up: array(up), stride: 0 }, [1, gate.len()])
        };
        match activated {
            Activated::Plain(x) => flat(x, None),
            Activated::Gated { gate, up } => flat(gate, Some(up)),
            Activated::Halves(both) => {
                let (gate, stride) = (array(both), both.shape()[both.shape().len() - 1]);
                let mut up = gate;
                up.address += stride / 2 * both.dtype().size();
                (Self { gate, up, stride }, [both.len() / stride, stride / 2])
            }
        }
    }
}

impl ActivationKernels for Cuda {
    fn activation(&self, kind: Activation, input: &Activated, out: &Tensor) -> Result<()> {
        let (input, [rows, width]) = Operands::of(input);
        let (out, grid) = (array(out), Grid::row_packs(rows, width));
        launch!(self, input.kernel(kind, width, &[out]), grid, kind as i32, rows, width, input, out)
    }

    fn activation_backward(
        &self,
        kind: Activation,
        input: &Activated,
        gradient: &Tensor,
        out: &Activated,
    ) -> Result<()> {
        let ((input, [rows, width]), (out, _)) = (Operands::of(input), Operands::of(out));
        let (gradient, grid) = (array(gradient), Grid::row_packs(rows, width));
        let kernel = format!("{}_backward", input.kernel(kind, width, &[gradient, out.gate, out.up]));
        launch!(self, kernel, grid, kind as i32, rows, width, input, gradient, out)
    }
}
