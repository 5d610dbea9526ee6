//! One matrix product, cut into blocks that fit the caches and into tasks for the threads.
//!
//! A task packs a block of the right side, which then stays in its core's second-level cache while the rows of the left
//! side stream past. The left side is read in place if it is row-major f32, and is otherwise converted first.
//!
//! # Note: only the depth decides the rounding
//! The depth is cut into equal runs by its size alone, and their sums are added to the output in order. Every other
//! cut, which may depend on the number of threads, only decides who computes an element.

use std::ops::Range;

use shardline_core::{DType, Tensor};

use super::matrix::{Matrix, Values};
use super::pack::{Layout, pack};
use super::thin::{THIN_COLUMNS, THIN_ROWS, multiply_thin};
use super::tile::{Base, TILE_ROWS, Target, multiply_packed};
use crate::buffer::Output;
use crate::simd::{MAX_LANES, copy_to_f32, write_f32};
use crate::{Isa, Pool};

const MAX_RUN: usize = 1024;
/// Columns are dealt out in multiples of this, which every panel width divides.
const STRIP: usize = 64;
const MAX_BLOCK_COLUMNS: usize = 512;
/// The elements of a packed block: at most half of a second-level cache.
const BLOCK_ELEMENTS: usize = 128 << 10;
/// Rows are taken a slab at a time, which bounds the working memory.
const SLAB_ELEMENTS: usize = 2 << 20;
const SLAB_ROWS: Range<usize> = 192..2048;
/// Fewer rows than this do not repay a task's packing.
const MIN_TASK_ROWS: usize = 8 * TILE_ROWS;
/// Fewer multiply-adds than this take less time than handing them to another thread.
const MIN_TASK_WORK: usize = 1 << 19;

pub struct Product<'a> {
    pub left: Matrix<'a>,
    pub right: Matrix<'a>,
    pub bias: Option<&'a Tensor>,
    pub out: &'a Tensor,
    pub out_start: usize,
    pub accumulate: bool,
}

/// The working memory of a product, in elements.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub shared: usize,
    pub per_worker: usize,
}

/// The size of the fewest equal pieces of at most `limit` that cover `total`, rounded up to a multiple of `unit`.
fn even_piece(total: usize, limit: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit).max(1)).max(1).next_multiple_of(unit)
}

fn piece(index: usize, size: usize, total: usize) -> Range<usize> {
    (index * size).min(total)..((index + 1) * size).min(total)
}

impl Product<'_> {
    /// A measure of time in multiply-adds. With few rows, it goes to reading the right side.
    pub fn work(&self) -> usize {
        (self.left.rows + 16).saturating_mul(self.right.columns).saturating_mul(self.left.columns + 16)
    }

    pub fn needs(&self) -> Needs {
        let shared = if self.converts_left() { self.slab_rows() * self.converted_stride() } else { 0 };
        Needs { shared, per_worker: self.worker_parts().iter().sum() }
    }

    /// The packed block, the bias, and the f32 sums of an output of a half type.
    fn worker_parts(&self) -> [usize; 3] {
        let staged_rows = if self.out.dtype() == DType::F32 { 0 } else { self.slab_rows() };
        [if self.is_thin() { 0 } else { self.run() }, 1, staged_rows].map(|rows| rows * self.block_columns())
    }

    fn is_thin(&self) -> bool {
        self.left.rows <= THIN_ROWS && self.left.columns > 0
    }

    fn converts_left(&self) -> bool {
        self.left.transposed || !matches!(self.left.values, Values::F32(_))
    }

    /// An odd number of cache lines, so that neighbouring rows do not compete for the same cache sets.
    fn converted_stride(&self) -> usize {
        (self.left.columns.div_ceil(MAX_LANES) | 1) * MAX_LANES
    }

    fn run(&self) -> usize {
        even_piece(self.left.columns, MAX_RUN, MAX_LANES)
    }

    fn slab_rows(&self) -> usize {
        let fitting = if self.converts_left() { SLAB_ELEMENTS / self.converted_stride() } else { usize::MAX };
        even_piece(self.left.rows, fitting.clamp(SLAB_ROWS.start, SLAB_ROWS.end), TILE_ROWS)
    }

    fn block_columns(&self) -> usize {
        let fitting = if self.is_thin() { THIN_COLUMNS } else { BLOCK_ELEMENTS / self.run() / STRIP * STRIP };
        fitting.clamp(STRIP, MAX_BLOCK_COLUMNS).min(self.right.columns.next_multiple_of(STRIP))
    }

    /// `memory` holds the shared part of [`Self::needs`] and then a part for each of the pool's threads.
    ///
    /// # Safety
    /// Nothing else uses this product's part of the output during the call.
    pub unsafe fn compute(&self, isa: Isa, pool: &Pool, memory: &mut [f32]) {
        let (Matrix { rows, columns: depth, .. }, columns) = (self.left, self.right.columns);
        if columns == 0 {
            return;
        }
        let (needs, slab_rows) = (self.needs(), self.slab_rows());
        let (shared, private) = memory.split_at_mut(needs.shared);
        let private = Output::from_slice(private);
        let threads = pool.threads().min(self.work() / MIN_TASK_WORK).max(1);
        for first_row in (0..rows).step_by(slab_rows) {
            let mut left = self.left.part(first_row..rows.min(first_row + slab_rows), 0..depth);
            if self.converts_left() {
                left = convert(isa, pool, left, shared, self.converted_stride());
            }
            let cut = Cut::new([left.rows, columns], self.block_columns(), threads);
            pool.run(cut.tasks(), |task, worker| {
                let (rows, columns) = cut.task(task);
                // SAFETY: each worker has its own memory, and the tasks' rectangles do not overlap.
                unsafe {
                    let memory = private.slice(worker * needs.per_worker..(worker + 1) * needs.per_worker);
                    self.rectangle(isa, left.part(rows.clone(), 0..depth), first_row + rows.start, columns, memory);
                }
            });
        }
    }

    /// # Safety
    /// Nothing else uses this rectangle of the output during the call.
    unsafe fn rectangle(&self, isa: Isa, left: Matrix, first_row: usize, columns: Range<usize>, memory: &mut [f32]) {
        let (shape @ [rows, width], depth, stride) = ([left.rows, columns.len()], left.columns, self.right.columns);
        if rows == 0 || width == 0 {
            return;
        }
        let [packed_len, bias_len, _] = self.worker_parts();
        let (packed, memory) = memory.split_at_mut(packed_len);
        let (bias, staged) = memory.split_at_mut(bias_len);
        let (start, in_place) = (self.out_start + first_row * stride + columns.start, self.out.dtype() == DType::F32);
        assert!(start + (rows - 1) * stride + width <= self.out.len());

        let mut base = if self.accumulate { Base::Target } else { Base::Zero };
        if let Some(tensor) = self.bias {
            copy_to_f32(isa, tensor, columns.start, &mut bias[..width]);
            base = Base::Row(bias);
        }
        if self.accumulate && !in_place {
            for (row, values) in staged.chunks_exact_mut(width).take(rows).enumerate() {
                copy_to_f32(isa, self.out, start + row * stride, values);
            }
        }
        for run in 0..depth.div_ceil(self.run()).max(1) {
            let steps = piece(run, self.run(), depth);
            let (left, right) = (left.part(0..rows, steps.clone()), self.right.part(steps, columns.clone()));
            let target = if in_place {
                // SAFETY: the rectangle was checked to be in bounds, and the caller has it to itself.
                unsafe { Target::from_raw((self.out.address() as *mut f32).add(start), shape, stride, base) }
            } else {
                Target::new(staged, shape, width, base)
            };
            if self.is_thin() {
                multiply_thin(isa, &left, &right, target);
            } else {
                pack(isa, &right, packed, Layout::Panels);
                multiply_packed(isa, &left, packed, Layout::Panels, target);
            }
            base = Base::Target;
        }
        if !in_place {
            for (row, values) in staged.chunks_exact(width).take(rows).enumerate() {
                // SAFETY: the caller has the rectangle to itself.
                unsafe { write_f32(isa, self.out, start + row * stride, values) };
            }
        }
    }
}

/// A row-major f32 copy of `matrix`.
fn convert<'a>(isa: Isa, pool: &Pool, matrix: Matrix, memory: &'a mut [f32], stride: usize) -> Matrix<'a> {
    let copy = Output::from_slice(memory);
    pool.run_ranges(matrix.rows, STRIP, |rows, _| {
        // SAFETY: each task has its own rows.
        let target = unsafe { copy.slice(rows.start * stride..rows.end * stride) };
        pack(isa, &matrix.part(rows, 0..matrix.columns), target, Layout::Rows(stride));
    });
    Matrix::of_floats(memory, [matrix.rows, matrix.columns], stride)
}

/// Cuts an output into tasks. Each thread's share of the strips is cut into blocks of whole columns, so that nothing is
/// packed twice. The strips left over come last and are cut by rows, which evens out the threads.
struct Cut {
    shape: [usize; 2],
    blocks: usize,
    block_strips: usize,
    leftover_strips: usize,
    row_pieces: usize,
}

impl Cut {
    fn new(shape @ [rows, columns]: [usize; 2], block_columns: usize, threads: usize) -> Self {
        let strips = columns.div_ceil(STRIP);
        let (share, leftover_strips) = (strips / threads, strips % threads);
        let blocks = share.div_ceil(block_columns / STRIP) * threads;
        let even = (1..threads).find(|pieces| (pieces * leftover_strips).is_multiple_of(threads)).unwrap_or(threads);
        let row_pieces = even.min(rows / MIN_TASK_ROWS).max(1);
        Self { shape, blocks, block_strips: share * threads, leftover_strips, row_pieces }
    }

    fn tasks(&self) -> usize {
        self.blocks + self.leftover_strips * self.row_pieces
    }

    fn task(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let [rows, columns] = self.shape;
        if let Some(index) = index.checked_sub(self.blocks) {
            let height = rows.div_ceil(self.row_pieces).next_multiple_of(TILE_ROWS);
            let strip = self.block_strips + index / self.row_pieces;
            return (piece(index % self.row_pieces, height, rows), piece(strip, STRIP, columns));
        }
        let (narrow, wider) = (self.block_strips / self.blocks, self.block_strips % self.blocks);
        let edge = |block: usize| ((block * narrow + block.min(wider)) * STRIP).min(columns);
        (0..rows, edge(index)..edge(index + 1))
    }
}
