//! A few rows times a layer's weight, as in decoding and in experts, computed as the transpose of the swapped product.
//!
//! Packing the weight would take about as long as multiplying it. So the weight's rows stream through the tile in place,
//! and only the few rows are packed. The terms and runs are those of [`super::blocked`], and so are the bits.

use std::ops::Range;

use super::blocked::run_of;
use super::macro_kernel::ROW_BLOCK;
use super::pack::{Layout, pack};
use super::thin::THIN_ROWS;
use super::tile::{Base, Target, multiply_packed, panel_width};
use crate::Pool;
use crate::buffer::{Output, carve};
use crate::gemm::ahead::{Ahead, Region, Upcoming};
use crate::gemm::matmul::{Matmul, Method};
use crate::gemm::matrix::{Matrix, Values};
use crate::simd::{MAX_LANES, Vector, copy_to_f32, dispatch, write_f32};

/// The packed rows of one run stay in a second-level cache.
const MAX_PACKED: usize = 80 << 10;
const MAX_ROWS: usize = 128;
/// The columns of a task, whose sums are turned and written together.
const BLOCK_COLUMNS: usize = 2 * ROW_BLOCK;
// Turning writes whole vectors, which must not reach into the next row.
const _: () = assert!(BLOCK_COLUMNS.is_multiple_of(MAX_LANES));

pub struct Swapped<'a>(Matmul<'a>);

impl<'a> Swapped<'a> {
    /// If this way is the faster one. Turning the sums costs more than it saves where the depth is small.
    pub fn of(matmul: Matmul<'a>) -> Option<Self> {
        let Matrix { rows, columns: depth, .. } = matmul.left;
        let is_few = rows > THIN_ROWS && rows <= MAX_ROWS.min(depth / 2) && rows * run_of(depth) <= MAX_PACKED;
        (is_few && matmul.right.transposed && matmul.right.columns >= BLOCK_COLUMNS).then_some(Self(matmul))
    }

    fn runs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let depth = self.0.left.columns;
        (0..depth).step_by(run_of(depth)).map(move |step| step..depth.min(step + run_of(depth)))
    }

    /// The rows, padded to whole panels.
    fn lanes(&self) -> usize {
        self.0.left.rows.next_multiple_of(dispatch!(self.0.isa, V => panel_width::<V>()).max(MAX_LANES))
    }

    /// A block's sums as they are computed and as they are written, and rows of a weight that is not f32.
    fn worker_parts(&self) -> [usize; 3] {
        let is_wide = matches!(self.0.right.values, Values::F32(_));
        let sums = BLOCK_COLUMNS * self.lanes();
        [sums, sums, if is_wide { 0 } else { ROW_BLOCK * run_of(self.0.left.columns) }]
    }

    /// Each run of the depth, with each few rows of the weight.
    fn pieces(&self, columns: Range<usize>) -> impl Iterator<Item = [Range<usize>; 2]> + use<> {
        self.runs().flat_map(move |steps| {
            let end = columns.end;
            columns.clone().step_by(ROW_BLOCK).map(move |first| [first..end.min(first + ROW_BLOCK), steps.clone()])
        })
    }

    /// # Safety
    /// Nothing else uses these columns of the output during the call.
    unsafe fn block(&self, packed: &[f32], columns: Range<usize>, memory: &mut [f32], after: Region) {
        let Matmul { isa, left, right, bias, out, out_start, accumulate } = self.0;
        let (weight, lanes, count) = (right.transpose(), self.lanes(), columns.len());
        let [sums, turned, widened] = carve(memory, self.worker_parts());
        if let Some(bias) = bias {
            copy_to_f32(isa, bias, columns.start, &mut turned[..count]);
            sums.chunks_exact_mut(lanes).zip(&turned[..count]).for_each(|(sums, &bias)| sums.fill(bias));
        }
        let start_of = |row: usize| out_start + row * right.columns + columns.start;
        if accumulate {
            for (row, values) in turned.chunks_exact_mut(BLOCK_COLUMNS).take(left.rows).enumerate() {
                copy_to_f32(isa, out, start_of(row), &mut values[..count]);
            }
            let held = Matrix::of_floats(turned, [left.rows, count], BLOCK_COLUMNS);
            pack(isa, &held.transpose(), sums, Layout::Rows(lanes));
        }
        let following = columns.end..weight.rows.min(columns.end + ROW_BLOCK);
        let region = |[rows, steps]: [Range<usize>; 2]| weight.part(rows, steps).region();
        let mut upcoming = self.pieces(columns.clone()).skip(1).chain(self.pieces(following)).map(region);
        for [rows, steps] in self.pieces(columns.clone()) {
            let base = if steps.start > 0 || bias.is_some() || accumulate { Base::Target } else { Base::Zero };
            // The padding is zeros, and whole vectors spare the tile its edge.
            let shape = [rows.len(), dispatch!(isa, V => left.rows.next_multiple_of(V::LANES))];
            let target = Target::new(&mut sums[(rows.start - columns.start) * lanes..], shape, lanes, base);
            let mut piece = weight.part(rows, steps.clone());
            if !widened.is_empty() {
                let stride = run_of(left.columns);
                pack(isa, &piece, widened, Layout::Rows(stride));
                piece = Matrix::of_floats(widened, [piece.rows, piece.columns], stride);
            }
            let ahead = Ahead::of(upcoming.next().unwrap_or(after));
            multiply_packed(isa, &piece, &packed[steps.start * lanes..], Layout::Panels, target, ahead);
        }
        pack(isa, &Matrix::of_floats(sums, [count, left.rows], lanes).transpose(), turned, Layout::Rows(BLOCK_COLUMNS));
        for (row, values) in turned.chunks_exact(BLOCK_COLUMNS).take(left.rows).enumerate() {
            // SAFETY: the caller's promise.
            unsafe { write_f32(isa, out, start_of(row), &values[..count]) };
        }
    }
}

impl Method for Swapped<'_> {
    fn memory(&self, threads: usize) -> usize {
        self.0.left.columns * self.lanes() + threads * self.worker_parts().iter().sum::<usize>()
    }

    fn upcoming(&self) -> Upcoming {
        let Matmul { left, right, .. } = self.0;
        let first = right.part(0..left.columns.min(run_of(left.columns)), 0..ROW_BLOCK);
        Upcoming { right: first.region(), first_rows: [left.region(), Region::default()] }
    }

    unsafe fn compute(&self, pool: &Pool, memory: &mut [f32], after: Upcoming) {
        let (Matmul { isa, left, right, .. }, lanes) = (self.0, self.lanes());
        let (packed, private) = memory.split_at_mut(left.columns * lanes);
        for steps in self.runs() {
            let rows = left.part(0..left.rows, steps.clone()).transpose();
            pack(isa, &rows, &mut packed[steps.start * lanes..], Layout::Panels);
        }
        let (private, each) = (Output::from_slice(private), self.worker_parts().iter().sum::<usize>());
        pool.run_ranges(right.columns, BLOCK_COLUMNS, |columns, worker| {
            // SAFETY: each worker has its own memory, and each task its own columns.
            unsafe { self.block(packed, columns, private.slice(worker * each..(worker + 1) * each), after.right) };
        });
    }
}
