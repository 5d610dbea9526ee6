//! How a matmul is cut into blocks that fit the caches, and those into tasks.

use std::ops::Range;

use super::{EDGE, Instruction, Kernel, Left, Right, padded};
use crate::gemm::even_piece;
use crate::tiles::pieces;

const MAX_BLOCK_COLUMNS: usize = 1024;
/// The sums that wait for the rest of their depth, their rows, and the fewest columns that a block leaves room for.
const WAITING_SUMS: usize = 128 << 10;
const WAITING_ROWS: usize = 512;
const WAITING_COLUMNS: usize = 192;
/// The rows of a task. A left side that is packed takes more, to read longer runs of it if it is transposed.
const TASK_ROWS: usize = 64;
const PACKED_TASK_ROWS: usize = 128;
/// Fewer multiply-adds than this take less time than handing them to another thread.
const MIN_THREAD_WORK: usize = 1 << 22;

/// The sizes that suit the processors of an instruction.
struct Blocking {
    /// Of a packed block, which stays in the second-level cache.
    elements: usize,
    /// A narrower block would read the left side too often, so the depth is cut instead.
    min_columns: usize,
    /// The depth of a strip of rows that all panels stream past. A short one stays in the first-level cache.
    max_run: usize,
}

impl Blocking {
    fn of(kernel: Kernel) -> Self {
        match kernel.instruction() {
            Instruction::Amx => Self { elements: 576 << 10, min_columns: 192, max_run: 640 },
            // Zen's second-level cache keeps up with the tile, so shorter runs would only move the sums more often.
            Instruction::Avx512 => Self { elements: 224 << 10, min_columns: 96, max_run: 4096 },
            // A panel is read for every few rows, so it must fit beside the strip.
            Instruction::Bfmmla => Self { elements: 160 << 10, min_columns: 192, max_run: 256 },
        }
    }
}

/// A part of the output, and of the depth.
#[derive(Clone)]
pub struct Block {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub steps: Range<usize>,
}

impl Block {
    pub fn shares_right(&self, other: &Self) -> bool {
        self.steps == other.steps && self.columns == other.columns
    }
}

/// A task is some rows of a block of columns, at all depths. Tasks go down one block before the next.
#[derive(Clone, Copy)]
pub struct Plan {
    shape: [usize; 3],
    packs_left: bool,
    /// The threads that are worth using.
    pub threads: usize,
    /// The rows, depth and columns of a block.
    block: [usize; 3],
}

impl Plan {
    /// `shape` is the rows, the depth and the columns.
    pub fn new(kernel: Kernel, shape @ [rows, depth, columns]: [usize; 3], packs_left: bool, threads: usize) -> Self {
        let work = padded(rows).saturating_mul(padded(depth)).saturating_mul(padded(columns));
        let threads = threads.min(work / MIN_THREAD_WORK).max(1);
        // In multiply-adds: reading or packing a row or a column takes as long as hundreds of its products.
        let cost = |&[height, width]: &[usize; 2]| height * (width + if packs_left { 256 } else { 128 }) + 224 * width;
        let piece = |size: usize, count: usize| padded(size.div_ceil(count).max(1));
        let grids = (1..=threads).map(|down| [piece(rows, down), piece(columns, threads / down)]);
        let [height, width] = grids.min_by_key(cost).expect("there is one thread at least");

        let (Blocking { elements, min_columns, .. }, whole_depth) = (Blocking::of(kernel), padded(depth.max(1)));
        let fitting = |elements: usize, size: usize| elements / size / EDGE * EDGE;
        let block = if rows <= EDGE {
            // One strip only streams the right side, and a weight is read fastest in long runs of its depth.
            let depth = even_piece(depth, elements / EDGE, EDGE);
            [EDGE, depth, even_piece(width, fitting(elements, depth).min(MAX_BLOCK_COLUMNS), EDGE)]
        } else if fitting(elements, whole_depth) >= min_columns {
            let columns = even_piece(width, fitting(elements, whole_depth).min(MAX_BLOCK_COLUMNS), EDGE);
            [even_piece(height, if packs_left { PACKED_TASK_ROWS } else { TASK_ROWS }, EDGE), whole_depth, columns]
        } else {
            let rows = even_piece(height, WAITING_ROWS, EDGE);
            let columns = even_piece(width, fitting(WAITING_SUMS, rows).min(MAX_BLOCK_COLUMNS), EDGE);
            // The waiting sums and the left side need room too. What spills costs less than packing more often would.
            [rows, even_piece(depth, fitting(elements / 2, columns.max(WAITING_COLUMNS)), EDGE), columns]
        };
        Self { shape, packs_left, threads, block }
    }

    pub fn tasks(&self) -> usize {
        self.shape[0].div_ceil(self.block[0]) * self.shape[2].div_ceil(self.block[2])
    }

    /// None for a task past the last. No depth at all still makes a block, whose sums are zeros.
    pub fn blocks(&self, task: usize) -> impl Iterator<Item = Block> + use<> {
        let Self { shape: [rows, depth, columns], block: [height, slice, width], .. } = *self;
        let down = rows.div_ceil(height).max(1);
        let (row, column) = (task % down * height, task / down * width);
        pieces(0..if task < self.tasks() { depth.max(1) } else { 0 }, slice).map(move |steps| Block {
            rows: row..rows.min(row + height),
            columns: column..columns.min(column + width),
            steps: steps.start..steps.end.min(depth),
        })
    }

    /// The rows that use a block's right side, and the next block that has another.
    pub fn span_of_right(&self, task: usize, block: &Block) -> (Range<usize>, Option<Block>) {
        if self.cuts_depth() {
            let mut later = self.blocks(task).filter(|later| later.steps.start > block.steps.start);
            return (block.rows.clone(), later.next().or_else(|| self.blocks(task + 1).next()));
        }
        (0..self.shape[0], self.blocks((task + 1).next_multiple_of(self.shape[0].div_ceil(self.block[0]))).next())
    }

    /// The runs of a block's depth.
    pub fn runs(kernel: Kernel, depth: usize) -> impl Iterator<Item = Range<usize>> {
        let length = even_piece(depth, Blocking::of(kernel).max_run, EDGE);
        pieces(0..depth.max(1), length).map(move |run| run.start..run.end.min(depth))
    }

    /// Whether all of a block's sums wait for a later block, rather than one strip's for its next run.
    pub fn cuts_depth(&self) -> bool {
        self.block[1] < self.shape[1]
    }

    /// A thread's memory in f32: the packed left side or only its last strip, the packed right side, and the sums.
    pub fn buffers(&self) -> [usize; 3] {
        let [rows, depth, columns] = self.block;
        let left = Left::packed_len([if self.packs_left { rows } else { EDGE }, depth]);
        [left / 2, Right::packed_len([depth, columns]) / 2, if self.cuts_depth() { rows } else { EDGE } * columns]
    }
}
