//! One packed block of the right side, times the rows of the left side, a band of them at a time.

use std::ops::Range;

use super::ahead::{Ahead, Region};
use super::matrix::Matrix;
use super::pack::{Layout, pack};
use super::tile::{Base, TILE_ROWS, Target, multiply_packed};
use crate::Isa;

/// The rows that are fetched while those before them are computed.
pub const BAND_ROWS: usize = 4 * TILE_ROWS;
/// The last bands of a block fetch the next one. Any earlier, it would only crowd the cache.
const FETCHING_BANDS: usize = 8;

/// The part of a product that one block of the right side takes part in.
pub struct Block<'a> {
    pub left: Matrix<'a>,
    pub right: Matrix<'a>,
    pub out: *mut f32,
    pub stride: usize,
}

/// What the start of a block reads and writes.
#[derive(Clone, Copy, Default)]
pub struct Upcoming {
    pub right: Region,
    pub first_band: [Region; 2],
}

impl Block<'_> {
    pub fn upcoming(&self) -> Upcoming {
        Upcoming { right: self.right.region(), first_band: self.regions(0) }
    }

    /// # Safety
    /// These rows of the output are in bounds, and nothing else uses them while the target does.
    pub unsafe fn target<'b>(&self, rows: Range<usize>, base: Base<'b>) -> Target<'b> {
        let shape = [rows.len(), self.right.columns];
        // SAFETY: the caller's promise.
        unsafe { Target::from_raw(self.out.add(rows.start * self.stride), shape, self.stride, base) }
    }

    /// The last band also takes the rows that would not fill a tile.
    fn bands(&self) -> usize {
        ((self.left.rows + BAND_ROWS - TILE_ROWS) / BAND_ROWS).max(1)
    }

    fn rows(&self, band: usize) -> Range<usize> {
        band * BAND_ROWS..if band + 1 == self.bands() { self.left.rows } else { (band + 1) * BAND_ROWS }
    }

    /// What a band reads of the left side, and what it writes.
    fn regions(&self, band: usize) -> [Region; 2] {
        let rows = self.rows(band);
        let (out, shape) = (self.out.wrapping_add(rows.start * self.stride), [rows.len(), self.right.columns]);
        [self.left.part(rows, 0..self.left.columns).region(), Region::new(out, shape, self.stride)]
    }

    /// While it computes a band, it asks for the next band, and toward the end for the `next` block.
    ///
    /// # Safety
    /// The output is in bounds, and nothing else uses it during the call.
    pub unsafe fn multiply(&self, isa: Isa, packed: &mut [f32], base: Base, next: Upcoming) {
        pack(isa, &self.right, packed, Layout::Panels);
        let bands = self.bands();
        let early = bands.saturating_sub(FETCHING_BANDS);
        for band in 0..bands {
            let [left, out] = if band + 1 < bands { self.regions(band + 1) } else { next.first_band };
            let right = (band >= early).then(|| next.right.share(band - early, bands - early));
            let (rows, ahead) = (self.rows(band), Ahead::new([right.unwrap_or_default(), left, out]));
            // SAFETY: the caller's promise.
            let target = unsafe { self.target(rows.clone(), base) };
            multiply_packed(isa, &self.left.part(rows, 0..self.left.columns), packed, Layout::Panels, target, ahead);
        }
    }
}
