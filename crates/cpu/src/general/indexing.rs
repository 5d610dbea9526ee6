use shardline_core::ops::general::IndexKernels;
use shardline_core::{Result, Tensor};

use super::tiles::{Reader, TILE, pieces};
use crate::Cpu;
use crate::simd::dispatch;

impl IndexKernels for Cpu {
    fn index_bounds(&self, indices: &Tensor) -> Result<(i64, i64)> {
        let (mut least, mut greatest) = (i64::MAX, i64::MIN);
        let mut reader = Reader::<i64>::new(self.isa(), indices);
        for tile in pieces(0..indices.len(), TILE) {
            let values = reader.tile(tile);
            dispatch!(self.isa(), _V => for &value in values {
                (least, greatest) = (least.min(value), greatest.max(value));
            });
        }
        Ok((least, greatest))
    }
}
