use shardline_core::ops::general::{Around, IndexKernels, StorageKernels};
use shardline_core::ops::layers::{Destination, EmbeddingKernels};
use shardline_core::{DType, Result, Tensor, ensure};

use crate::Cuda;
use crate::launch::{Grid, array, launch, pointer};

impl EmbeddingKernels for Cuda {
    fn take_rows(&self, table: &Tensor, ids: &Tensor, out: &Tensor) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        self.index_select(table, Around { outer: 1, size: table.shape()[0], inner: out.len() / ids.len() }, ids, out)
    }

    fn embedding_backward(
        &self,
        ids: &Tensor,
        padding: Option<usize>,
        gradient: &Tensor,
        out: &Destination,
    ) -> Result<()> {
        let (table, tokens, width) = (&out.tensor, ids.len(), out.tensor.shape()[1]);
        ensure!(tokens <= 1 << 30, Shape, "embedding: {ids:?} has too many tokens; use a smaller microbatch");
        if !out.accumulate {
            self.fill(table, 0.0, 0.0)?;
        }
        let (links, padding) = (self.empty(&[tokens, 2], DType::I32)?, padding.map_or(-1, |row| row as i64));
        let grid = Grid::threads(tokens);
        launch!(
            self,
            "embedding/link_tokens",
            grid.shared(8 * grid.threads),
            array(ids),
            tokens as i32,
            pointer(&links)
        )?;
        let grid = Grid::row_packs(tokens, width);
        launch!(
            self,
            "embedding/embedding_backward",
            grid,
            array(ids),
            pointer(&links),
            padding,
            array(gradient),
            tokens,
            width,
            array(table)
        )
    }
}
