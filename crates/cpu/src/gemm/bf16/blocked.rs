//! One matmul, block by block.
//!
//! A thread packs a block of the right side, which stays in its core's second-level cache. The block's panels then
//! stream past each strip of `EDGE` rows. A left side that lies well is read in place.

use half::bf16;

use super::finish::finish;
use super::plan::{Block, Plan};
use super::{EDGE, Engaged, Kernel, Left, Right, padded};
use crate::Pool;
use crate::buffer::{Output, carve};
use crate::gemm::ahead::{Ahead, Region, Upcoming};
use crate::gemm::matmul::{Matmul, Method};
use crate::gemm::matrix::Matrix;
use crate::shares::Shares;

const TILE: usize = EDGE * EDGE;
/// The last strips fetch the right side's next block. Any earlier, it would only crowd the cache.
const FETCHING_STRIPS: usize = 16;

pub struct Blocked<'a> {
    pub kernel: Kernel,
    pub matmul: Matmul<'a>,
}

impl Method for Blocked<'_> {
    fn memory(&self, threads: usize) -> usize {
        let plan = self.plan(threads);
        plan.threads * plan.buffers().iter().sum::<usize>()
    }

    fn upcoming(&self) -> Upcoming {
        self.plan(1).blocks(0).next().map(|block| self.start_of(&block)).unwrap_or_default()
    }

    unsafe fn compute(&self, pool: &Pool, memory: &mut [f32], after: Upcoming) {
        let plan = self.plan(pool.threads());
        let (memory, each) = (Output::from_slice(memory), plan.buffers().iter().sum::<usize>());
        let shares = Shares::new(plan.tasks(), plan.threads);
        pool.run(plan.threads, |share, _| {
            // SAFETY: each share has its own memory.
            let [left, right, sums] = carve(unsafe { memory.slice(share * each..(share + 1) * each) }, plan.buffers());
            let [left, right] = [left, right].map(bytemuck::cast_slice_mut);
            let mut worker = Worker { engaged: self.kernel.engage(), left, right, sums, packed: None };
            while let Some(task) = shares.claim(share, |task| plan.blocks(task).all(|block| worker.holds(&block))) {
                // SAFETY: the tasks' rectangles of the output do not overlap.
                plan.blocks(task).for_each(|block| unsafe { self.block(&plan, task, block, &mut worker, after) });
            }
        });
    }
}

struct Worker<'a> {
    engaged: Engaged,
    left: &'a mut [bf16],
    right: &'a mut [bf16],
    sums: &'a mut [f32],
    /// The block whose right side is packed.
    packed: Option<Block>,
}

impl Worker<'_> {
    fn holds(&self, block: &Block) -> bool {
        self.packed.as_ref().is_some_and(|packed| packed.shares_right(block))
    }
}

impl<'a> Blocked<'a> {
    fn plan(&self, threads: usize) -> Plan {
        let Matmul { left, right, .. } = self.matmul;
        Plan::new(self.kernel, [left.rows, left.columns, right.columns], self.packs_left(), threads)
    }

    fn packs_left(&self) -> bool {
        let Matrix { columns: depth, transposed, .. } = self.matmul.left;
        transposed || depth == 0 || !depth.is_multiple_of(EDGE)
    }

    fn left(&self, block: &Block) -> Matrix<'a> {
        self.matmul.left.part(block.rows.clone(), block.steps.clone())
    }

    fn right(&self, block: &Block) -> Matrix<'a> {
        self.matmul.right.part(block.steps.clone(), block.columns.clone())
    }

    /// What a block reads and writes first.
    fn start_of(&self, block: &Block) -> Upcoming {
        Upcoming {
            right: self.right(block).region(),
            first_rows: self.regions(&strip_of(block, block.rows.start, block.rows.end)),
        }
    }

    /// What a strip reads in place, and what it writes.
    fn regions(&self, strip: &Block) -> [Region; 2] {
        let left = (!self.packs_left()).then(|| self.left(strip).region());
        let out = self.is_last(strip).then(|| self.matmul.out_region(&strip.rows, &strip.columns));
        [left, out].map(Option::unwrap_or_default)
    }

    fn is_last(&self, block: &Block) -> bool {
        block.steps.end == self.matmul.left.columns
    }

    /// While it computes a strip, it asks for the next one, and toward the end for the next block of the right side.
    ///
    /// # Safety
    /// Nothing else uses the block's rectangle of the output during the call.
    unsafe fn block(&self, plan: &Plan, task: usize, block: Block, worker: &mut Worker, after: Upcoming) {
        let (rows, depth, columns) = (block.rows.len(), block.steps.len(), block.columns.len());
        if !worker.holds(&block) {
            Right::pack(self.kernel, &self.right(&block), worker.right);
            worker.packed = Some(block.clone());
        }
        if self.packs_left() {
            Left::pack(self.kernel, &self.left(&block), worker.left);
        }
        let (right, (span, next)) = (Right::packed(worker.right, [depth, columns]), plan.span_of_right(task, &block));
        let next = next.map_or(after, |next| self.start_of(&next));
        // One strip is too short to fetch a block in. Packing fetches as it goes.
        let fetching = if span.len() > EDGE { span.len().div_ceil(EDGE).min(FETCHING_STRIPS) } else { 0 };
        for first in (0..rows).step_by(EDGE) {
            let strip = strip_of(&block, block.rows.start + first, block.rows.end);
            let left = if self.packs_left() {
                Left::packed(worker.left, [rows, depth]).part(first..rows.min(first + EDGE), 0..depth)
            } else {
                let source = self.left(&strip);
                Left::in_place(&source).unwrap_or_else(|| Left::pack(self.kernel, &source, worker.left))
            };
            let later = (span.end - strip.rows.end).div_ceil(EDGE);
            let [next_left, next_out] =
                if later > 0 { self.regions(&strip_of(&block, strip.rows.end, span.end)) } else { next.first_rows };
            let next_right = (later < fetching).then(|| next.right.share(fetching - 1 - later, fetching));
            let ahead = Ahead::new([next_left, next_out, next_right.unwrap_or_default()]);
            let sums = &mut worker.sums[if plan.cuts_depth() { first * padded(columns) } else { 0 }..];
            // SAFETY: the caller's promise.
            unsafe { self.strip(&worker.engaged, &strip, left, right, sums, ahead) };
        }
    }

    /// `sums` has a tile for each panel.
    ///
    /// # Safety
    /// Nothing else uses the strip's part of the output during the call.
    unsafe fn strip(
        &self,
        engaged: &Engaged,
        strip: &Block,
        left: Left,
        right: Right,
        sums: &mut [f32],
        mut ahead: Ahead,
    ) {
        let (rows, depth, columns) = (strip.rows.len(), strip.steps.len(), strip.columns.len());
        ahead.pace(columns.div_ceil(EDGE) * depth.div_ceil(EDGE));
        for run in Plan::runs(self.kernel, depth) {
            let (carries_on, ends) = (strip.steps.start + run.start > 0, self.is_last(strip) && run.end == depth);
            let left = left.part(0..rows, run.clone());
            for column in (0..columns).step_by(EDGE) {
                // Sums that wait for nothing all take the first tile, which stays in the cache.
                let sums = &mut sums[if ends && !carries_on { 0 } else { column * EDGE }..][..TILE];
                engaged.multiply(left, right.part(run.clone(), column), sums, EDGE, carries_on, &mut ahead);
                if ends {
                    let first = strip.columns.start + column;
                    let columns = first..strip.columns.end.min(first + EDGE);
                    // SAFETY: the caller's promise.
                    unsafe { finish(self.kernel, &self.matmul, sums, strip.rows.clone(), columns) };
                }
            }
        }
    }
}

/// The strip from row `first` on, which stops at `end`.
fn strip_of(block: &Block, first: usize, end: usize) -> Block {
    Block { rows: first..end.min(first + EDGE), ..block.clone() }
}
