//! Folds. Each pass shrinks the folded dimension by a fixed block size, so the order of a sum depends on the shape alone
//! and its rounding error grows with the logarithm of the length.

use std::ops::Range;

use shardline_core::ops::general::{Around, Fold, ReduceKernels};
use shardline_core::{Result, Tensor};

use super::number::{Number, with_float, with_number};
use super::softmax::Exponentials;
use super::tiles::{GRAIN, Reader, TILE, pieces, row_runs, write_tasks};
use crate::simd::dispatch;
use crate::{Cpu, Isa};

/// Independent partial results of a run. The same for every instruction set, and enough to hide an addition's latency.
const PARTIALS: usize = 32;
/// How many rows a pass folds into one, when the folded dimension is not the last.
const ROW_BLOCK: usize = 64;

/// Evaluates the expression with `combine` as the fold's function, compiled for the instruction set.
macro_rules! with_fold {
    ($isa:expr, $fold:expr, $combine:ident => $body:expr) => {
        dispatch!($isa, _V => match $fold {
            Fold::Sum => { let $combine = N::plus; $body }
            Fold::Max => { let $combine = N::greater; $body }
            Fold::Min => { let $combine = N::lesser; $body }
        })
    };
}

#[inline(always)]
fn accumulate<N: Number>(totals: &mut [N], values: &[N], combine: impl Fn(N, N) -> N) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = combine(*total, value);
    }
}

#[inline(always)]
fn fold_with<N: Number>(values: &[N], combine: impl Fn(N, N) -> N + Copy) -> N {
    let (groups, rest) = values.as_chunks::<PARTIALS>();
    let Some((&first, groups)) = groups.split_first() else {
        return rest[1..].iter().copied().fold(rest[0], combine);
    };
    let mut partials = first;
    for group in groups {
        accumulate(&mut partials, group, combine);
    }
    accumulate(&mut partials, rest, combine);
    for half in [16, 8, 4, 2, 1] {
        let (low, high) = partials.split_at_mut(half);
        accumulate(low, high, combine);
    }
    partials[0]
}

/// Folds a run that is not empty.
pub fn fold_run<N: Number>(isa: Isa, fold: Fold, values: &[N]) -> N {
    with_fold!(isa, fold, combine => fold_with(values, combine))
}

pub fn fold_into<N: Number>(isa: Isa, fold: Fold, totals: &mut [N], values: &[N]) {
    with_fold!(isa, fold, combine => accumulate(totals, values, combine));
}

fn fold_all<N: Number>(cpu: &Cpu, fold: Fold, x: &Tensor, around: Around, divisor: usize, out: &Tensor) -> Result<()> {
    let Around { outer, size, inner } = around;
    let (isa, block) = (cpu.isa(), if inner == 1 { TILE } else { ROW_BLOCK });
    let blocks = size.div_ceil(block);
    let partials = (blocks > 1).then(|| Tensor::empty(x.device(), &[outer, blocks, inner], N::DTYPE)).transpose()?;
    let rows_of = |number: usize| {
        let (slab, start) = (number / blocks * size, number % blocks * block);
        slab + start..slab + size.min(start + block)
    };
    let grain = (GRAIN / size.min(block)).max(inner.min(TILE));
    write_tasks::<N>(cpu, partials.as_ref().unwrap_or(out), grain, |out| {
        let mut x = Reader::<N>::new(isa, x);
        out.write_all(|tile, totals| {
            for (number, columns, places) in row_runs(tile, inner) {
                let (rows, totals) = (rows_of(number), &mut totals[places]);
                if inner == 1 {
                    totals[0] = fold_run(isa, fold, x.tile(rows));
                    continue;
                }
                let run = |row: usize| row * inner + columns.start..row * inner + columns.end;
                totals.copy_from_slice(x.tile(run(rows.start)));
                rows.skip(1).for_each(|row| fold_into(isa, fold, totals, x.tile(run(row))));
            }
            if blocks == 1 && divisor != 1 {
                totals.iter_mut().for_each(|total| *total = total.over(N::from_i64(divisor as i64)));
            }
        });
    });
    partials
        .map_or(Ok(()), |partials| fold_all::<N>(cpu, fold, &partials, Around { size: blocks, ..around }, divisor, out))
}

fn argmax<N: Number>(isa: Isa, x: &mut Reader<N>, row: Range<usize>) -> i64 {
    let (mut best, mut best_tile) = (x.tile(row.start..row.start + 1)[0], row.start..row.start + 1);
    for tile in pieces(row.clone(), TILE) {
        let greatest = fold_run(isa, Fold::Max, x.tile(tile.clone()));
        if greatest > best || (greatest.is_nan() && !best.is_nan()) {
            (best, best_tile) = (greatest, tile);
        }
    }
    let before = x.tile(best_tile.clone()).iter().take_while(|&&value| value != best && !value.is_nan()).count();
    (best_tile.start - row.start + before) as i64
}

/// Writes one value for each row. Each task makes its own function from a row's range to that value.
fn summarize_rows<N: Number, F: FnMut(Range<usize>) -> N>(
    cpu: &Cpu,
    width: usize,
    out: &Tensor,
    make: impl Fn() -> F + Sync,
) {
    write_tasks::<N>(cpu, out, GRAIN.div_ceil(width), |out| {
        let mut summarize = make();
        out.write_all(|rows, values| {
            for (value, row) in values.iter_mut().zip(rows) {
                *value = summarize(row * width..(row + 1) * width);
            }
        });
    });
}

impl ReduceKernels for Cpu {
    fn fold(&self, fold: Fold, x: &Tensor, around: Around, divisor: usize, out: &Tensor) -> Result<()> {
        with_number!(x.dtype(), N => fold_all::<N>(self, fold, x, around, divisor, out))
    }

    fn argmax_rows(&self, x: &Tensor, width: usize, out: &Tensor) -> Result<()> {
        with_number!(x.dtype(), N => summarize_rows(self, width, out, || {
            let mut x = Reader::<N>::new(self.isa(), x);
            move |row| argmax(self.isa(), &mut x, row)
        }));
        Ok(())
    }

    fn log_sum_exp_rows(&self, x: &Tensor, width: usize, out: &Tensor) -> Result<()> {
        with_float!(x.dtype(), N => summarize_rows(self, width, out, || {
            let mut exponentials = Exponentials::<N>::new(self.isa(), x);
            move |row| exponentials.log_sum_exp(row)
        }));
        Ok(())
    }
}
