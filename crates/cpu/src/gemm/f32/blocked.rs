//! One matmul, cut into blocks that fit the caches and into tasks for the threads.
//!
//! A task packs a block of the right side, which then stays in its core's second-level cache while the rows of the left
//! side stream past. The left side is read in place if it is f32 and lies well, and is otherwise converted first.
//!
//! # Note: only the depth decides the rounding
//! The depth is cut into equal runs by its size alone, and their sums are added to the output in order. Every other
//! cut, which may depend on the number of threads, only decides who computes an element.

use std::ops::{Deref, Range};

use shardline_core::DType;

use super::cut::{STRIP, cut};
use super::macro_kernel::{Block, ROW_BLOCK};
use super::pack::{Layout, pack};
use super::thin::{THIN_COLUMNS, THIN_ROWS, multiply_thin};
use super::tile::{Base, TILE_ROWS, panel_width};
use crate::buffer::Output;
use crate::gemm::ahead::{Region, Upcoming};
use crate::gemm::even_piece;
use crate::gemm::matmul::{Matmul, Method};
use crate::gemm::matrix::{Matrix, Values};
use crate::simd::{MAX_LANES, copy_to_f32, dispatch, write_f32};
use crate::{Isa, Pool};

const MAX_RUN: usize = 1024;
const GREAT_DEPTH: usize = 8 * MAX_RUN;
const MAX_BLOCK_COLUMNS: usize = 512;
/// The elements of a packed block: with the next one on its way, they fit a second-level cache.
const BLOCK_ELEMENTS: usize = 64 << 10;
/// Rows are taken a slab at a time, which bounds the working memory.
const SLAB_ELEMENTS: usize = 2 << 20;
const SLAB_ROWS: Range<usize> = 192..2048;
/// The elements after which the sets of a second-level cache repeat, and how many lines of a set a row block may take.
const CACHE_WAY: usize = 32 << 10;
const SPARE_WAYS: usize = 4;
/// Fewer multiply-adds than this take less time than handing them to another thread.
const MIN_TASK_WORK: usize = 1 << 19;

/// The length of the runs that a depth is cut into.
pub fn run_of(depth: usize) -> usize {
    even_piece(depth, MAX_RUN, MAX_LANES)
}

pub struct Blocked<'a> {
    matmul: Matmul<'a>,
    run: usize,
}

impl<'a> Deref for Blocked<'a> {
    type Target = Matmul<'a>;

    fn deref(&self) -> &Matmul<'a> {
        &self.matmul
    }
}

impl Method for Blocked<'_> {
    fn memory(&self, threads: usize) -> usize {
        let each = |section: Self| section.shared_len() + threads * section.worker_len();
        self.sections().map(each).max().unwrap_or(0)
    }

    fn upcoming(&self) -> Upcoming {
        let (steps, columns) = (0..self.left.columns.min(self.run), self.right.columns);
        let right = self.right.part(steps.clone(), 0..columns.min(even_piece(columns, self.block_columns(), STRIP)));
        let left = self.left.part(0..self.left.rows.min(ROW_BLOCK), steps);
        Upcoming { right: right.region(), first_rows: [left.region(), Region::default()] }
    }

    unsafe fn compute(&self, pool: &Pool, memory: &mut [f32], after: Upcoming) {
        // SAFETY: the caller's promise.
        self.sections().for_each(|section| unsafe { section.compute_section(pool, memory, after) });
    }
}

impl<'a> Blocked<'a> {
    pub fn new(matmul: Matmul<'a>) -> Self {
        Self { matmul, run: run_of(matmul.left.columns) }
    }

    /// A great depth, such as a vocabulary, is taken a run at a time. The left side then comes from memory once,
    /// and not once for each block of columns. An output of a half type would be rounded between them, so it has one.
    fn sections(&self) -> impl Iterator<Item = Self> + use<'a> {
        let Self { matmul: whole @ Matmul { left, right, .. }, run } = *self;
        let depth = left.columns.max(1);
        let length = if whole.out.dtype() == DType::F32 && depth > GREAT_DEPTH { run } else { depth };
        (0..depth).step_by(length).map(move |first| {
            let steps = first..left.columns.min(first + length);
            let (left, right) = (left.part(0..left.rows, steps.clone()), right.part(steps, 0..right.columns));
            let (bias, accumulate) = (whole.bias.filter(|_| first == 0), whole.accumulate || first > 0);
            Self { matmul: Matmul { left, right, bias, accumulate, ..whole }, run }
        })
    }

    /// # Safety
    /// As for [`Method::compute`].
    unsafe fn compute_section(&self, pool: &Pool, memory: &mut [f32], after: Upcoming) {
        let (Matrix { rows, columns: depth, .. }, columns) = (self.left, self.right.columns);
        if columns == 0 {
            return;
        }
        let (each, slab_rows) = (self.worker_len(), self.slab_rows());
        let (shared, private) = memory.split_at_mut(self.shared_len());
        let private = Output::from_slice(private);
        let threads = pool.threads().min(self.work() / MIN_TASK_WORK).max(1);
        for first_row in (0..rows).step_by(slab_rows) {
            let mut left = self.left.part(first_row..rows.min(first_row + slab_rows), 0..depth);
            if self.converts_left() {
                left = convert(self.isa, pool, left, shared, self.converted_stride());
            }
            let tasks = cut([left.rows, columns], threads);
            pool.run(tasks.len(), |task, worker| {
                let [rows, columns] = tasks[task].clone();
                // SAFETY: each worker has its own memory, and the tasks' rectangles do not overlap.
                unsafe {
                    let memory = private.slice(worker * each..(worker + 1) * each);
                    self.rectangle(left.part(rows.clone(), 0..depth), first_row + rows.start, columns, memory, after);
                }
            });
        }
    }

    /// The converted left side, which the threads share.
    fn shared_len(&self) -> usize {
        if self.converts_left() { self.slab_rows() * self.converted_stride() } else { 0 }
    }

    fn worker_len(&self) -> usize {
        self.worker_parts().iter().sum()
    }

    /// The packed block, the bias, and the f32 sums of an output of a half type.
    fn worker_parts(&self) -> [usize; 3] {
        let staged_rows = if self.out.dtype() == DType::F32 { 0 } else { self.slab_rows() };
        [if self.is_thin() { 0 } else { self.run }, 1, staged_rows].map(|rows| rows * self.block_columns())
    }

    fn is_thin(&self) -> bool {
        self.left.rows <= THIN_ROWS && self.left.columns > 0
    }

    fn converts_left(&self) -> bool {
        !matches!(self.left.values, Values::F32(_)) || self.left.transposed && !self.reads_across()
    }

    /// Whether a transposed left side is read in place, which takes a cache line for every step of a tile. That beats a
    /// copy if each element is used only a few times, or if tiles are wide and those lines stay in the cache together.
    fn reads_across(&self) -> bool {
        let spacing = (1 << self.left.stride.trailing_zeros().min(CACHE_WAY.ilog2())).max(MAX_LANES);
        let stays_cached = self.run * spacing <= SPARE_WAYS * CACHE_WAY;
        let wide = dispatch!(self.isa, V => panel_width::<V>()) == STRIP;
        !self.is_thin() && (self.right.columns <= STRIP || wide && stays_cached)
    }

    /// An odd number of cache lines, so that neighbouring rows do not compete for the same cache sets.
    fn converted_stride(&self) -> usize {
        (self.left.columns.div_ceil(MAX_LANES) | 1) * MAX_LANES
    }

    fn slab_rows(&self) -> usize {
        let fitting = if self.converts_left() { SLAB_ELEMENTS / self.converted_stride() } else { usize::MAX };
        even_piece(self.left.rows, fitting.clamp(SLAB_ROWS.start, SLAB_ROWS.end), TILE_ROWS)
    }

    fn block_columns(&self) -> usize {
        let fitting = if self.is_thin() { THIN_COLUMNS } else { BLOCK_ELEMENTS / self.run / STRIP * STRIP };
        fitting.clamp(STRIP, MAX_BLOCK_COLUMNS).min(self.right.columns.next_multiple_of(STRIP))
    }

    /// # Safety
    /// Nothing else uses this rectangle of the output during the call.
    unsafe fn rectangle(
        &self,
        left: Matrix,
        first_row: usize,
        columns: Range<usize>,
        memory: &mut [f32],
        after: Upcoming,
    ) {
        let (isa, rows, depth, stride, run) = (self.isa, left.rows, left.columns, self.right.columns, self.run);
        let [packed_len, bias_len, _] = self.worker_parts();
        let (packed, memory) = memory.split_at_mut(packed_len);
        let (bias, staged) = memory.split_at_mut(bias_len);
        let (first, in_place) = (self.out_start + first_row * stride, self.out.dtype() == DType::F32);
        assert!(first + (rows - 1) * stride + columns.end <= self.out.len());

        let width = even_piece(columns.len(), self.block_columns(), STRIP);
        let staged = staged.as_mut_ptr();
        let block_at = |column: usize, step: usize| {
            let (steps, columns) = (step..depth.min(step + run), column..columns.end.min(column + width));
            let (out, stride) = match in_place {
                true => ((self.out.address() as *mut f32).wrapping_add(first + column), stride),
                false => (staged, columns.len()),
            };
            Block { left: left.part(0..rows, steps.clone()), right: self.right.part(steps, columns), out, stride }
        };
        for column in columns.clone().step_by(width) {
            let count = width.min(columns.end - column);
            let mut base = if self.accumulate { Base::Target } else { Base::Zero };
            if let Some(tensor) = self.bias {
                copy_to_f32(isa, tensor, column, &mut bias[..count]);
                base = Base::Row(bias);
            }
            // SAFETY: the staged sums have room for a slab of a block, and no other slice of them is in use.
            let staged_rows =
                || unsafe { std::slice::from_raw_parts_mut(staged, rows * count) }.chunks_exact_mut(count);
            if self.accumulate && !in_place {
                for (row, values) in staged_rows().enumerate() {
                    copy_to_f32(isa, self.out, first + column + row * stride, values);
                }
            }
            for step in (0..depth.max(1)).step_by(run) {
                let block = block_at(column, step);
                let next = match step + run < depth {
                    true => Some(block_at(column, step + run)),
                    false => (column + width < columns.end).then(|| block_at(column + width, 0)),
                };
                // SAFETY: the rectangle was checked to be in bounds, and the caller has it to itself.
                unsafe {
                    match self.is_thin() {
                        true => multiply_thin(isa, &block.left, &block.right, block.target(0..rows, base)),
                        false => block.multiply(isa, packed, base, next.map_or(after, |next| next.upcoming())),
                    }
                }
                base = Base::Target;
            }
            if !in_place {
                for (row, values) in staged_rows().enumerate() {
                    // SAFETY: the caller has the rectangle to itself.
                    unsafe { write_f32(isa, self.out, first + column + row * stride, values) };
                }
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
