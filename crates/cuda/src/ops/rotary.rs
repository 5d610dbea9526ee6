use shardline_core::ops::layers::RotaryKernels;
use shardline_core::{Result, Tensor};

use crate::Cuda;
use crate::launch::{Grid, are_aligned_bf16, array, launch, pointer};

impl RotaryKernels for Cuda {
    fn rotary_angles(&self, positions: &Tensor, inverse_frequencies: &Tensor, scale: f32, out: &Tensor) -> Result<()> {
        let (tokens, half) = (positions.len(), inverse_frequencies.len());
        let [positions, frequencies, out] = [positions, inverse_frequencies, out].map(pointer);
        launch!(
            self,
            "rotary/rotary_angles",
            Grid::threads(tokens * half),
            positions,
            frequencies,
            tokens,
            half,
            scale,
            out
        )
    }

    fn rotary(&self, x: &Tensor, angles: &Tensor, backward: bool, out: &Tensor) -> Result<()> {
        let (heads, half, direction) = (x.shape()[1], x.shape()[2] / 2, if backward { -1f32 } else { 1.0 });
        let (rows, [x, angles, out]) = (x.shape()[0] * heads, [x, angles, out].map(array));
        let is_aligned = are_aligned_bf16(half, &[x, out]) && angles.address.is_multiple_of(16);
        let kernel = if is_aligned { "rotary/rotary_bf16" } else { "rotary/rotary" };
        launch!(self, kernel, Grid::row_packs(rows, half), x, angles, rows, heads, half, direction, out)
    }
}
