use shardline_core::ops::layers::{NF4_LEVELS, Nf4Kernels};
use shardline_core::{Result, Tensor};

use crate::Cuda;
use crate::launch::{Grid, array, launch, pointer};

impl Nf4Kernels for Cuda {
    fn nf4_quantize(&self, values: &Tensor, packed: &Tensor) -> Result<()> {
        launch!(
            self,
            "nf4/nf4_quantize",
            Grid::packs(values.len()),
            NF4_LEVELS,
            array(values),
            values.len(),
            pointer(packed)
        )
    }

    fn nf4_dequantize(&self, packed: &Tensor, values: &Tensor) -> Result<()> {
        launch!(
            self,
            "nf4/nf4_dequantize",
            Grid::packs(values.len()),
            NF4_LEVELS,
            pointer(packed),
            values.len(),
            array(values)
        )
    }
}
