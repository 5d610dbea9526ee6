use shardline_core::ops::layers::{Distribution, RandomKernels};
use shardline_core::random::Dropout;
use shardline_core::{Result, Tensor};

use crate::Cuda;
use crate::launch::{Grid, array, launch, pointer};

impl RandomKernels for Cuda {
    fn dropout(&self, dropout: Dropout, key: u64, row_keys: &Tensor, x: &Tensor, out: &Tensor) -> Result<()> {
        let (rows, width) = (row_keys.len(), x.len() / row_keys.len());
        launch!(
            self,
            "random/dropout",
            Grid::row_packs(rows, width),
            dropout,
            key,
            pointer(row_keys),
            array(x),
            rows,
            width,
            array(out)
        )
    }

    fn fill_random(&self, distribution: Distribution, key: u64, start: usize, out: &Tensor) -> Result<()> {
        let (is_normal, offset, spread) = match distribution {
            Distribution::Normal { mean, std } => (1, mean, std),
            Distribution::Uniform { low, high } => (0, low, high - low),
        };
        launch!(
            self,
            "random/fill_random",
            Grid::threads(out.len()),
            is_normal,
            offset,
            spread,
            key,
            start,
            out.len(),
            array(out)
        )
    }
}
