//! Softmax and its relatives on rows of any length, a tile at a time. The tiles' sums are added up in f64.

use std::ops::Range;

use shardline_core::ops::general::{Fold, Softmax, SoftmaxKernels, Unary};
use shardline_core::{Result, Tensor};

use super::number::{map, map_pairs, with_float};
use super::reduce::fold_run;
use super::tiles::{GRAIN, Reader, TILE, pieces, write_tasks};
use super::unary::Functions;
use crate::simd::dispatch;
use crate::{Cpu, Isa};

/// Reads the exponentials of a tensor's rows, shifted so that they cannot overflow.
pub struct Exponentials<'a, N> {
    isa: Isa,
    x: Reader<'a, N>,
    shifted: [N; TILE],
    /// The tile that was computed last.
    last: [N; TILE],
}

impl<'a, N: Functions> Exponentials<'a, N> {
    pub fn new(isa: Isa, x: &'a Tensor) -> Self {
        Self { isa, x: Reader::new(isa, x), shifted: [N::zeroed(); TILE], last: [N::zeroed(); TILE] }
    }

    fn tile(&mut self, tile: Range<usize>, shift: N) -> &[N] {
        let (shifted, out) = (&mut self.shifted[..tile.len()], &mut self.last[..tile.len()]);
        let x = self.x.tile(tile);
        dispatch!(self.isa, _V => map(x, shifted, |x| x.minus(shift)));
        N::apply(self.isa, Unary::Exp, shifted, out);
        out
    }

    /// The row's greatest value, or zero if that is not finite, and the sum of the exponentials shifted by it.
    fn shift_and_sum(&mut self, row: Range<usize>) -> (N, f64) {
        let isa = self.isa;
        let greatest =
            pieces(row.clone(), TILE).map(|tile| fold_run(isa, Fold::Max, self.x.tile(tile))).reduce(N::greater);
        let shift = greatest.filter(|greatest| greatest.to::<f64>().is_finite()).unwrap_or(N::zeroed());
        (shift, pieces(row, TILE).map(|tile| fold_run(isa, Fold::Sum, self.tile(tile, shift)).to::<f64>()).sum())
    }

    pub fn log_sum_exp(&mut self, row: Range<usize>) -> N {
        let (shift, sum) = self.shift_and_sum(row);
        N::from_f64(shift.to::<f64>() + sum.ln())
    }
}

fn forward<N: Functions>(cpu: &Cpu, op: Softmax, x: &Tensor, width: usize, out: &Tensor) {
    let isa = cpu.isa();
    write_tasks::<N>(cpu, out, GRAIN.next_multiple_of(width), |out| {
        let mut exponentials = Exponentials::<N>::new(isa, x);
        for row in pieces(out.range.clone(), width) {
            let (shift, sum) = exponentials.shift_and_sum(row.clone());
            for tile in pieces(row, TILE) {
                out.write(tile.clone(), |y| {
                    if op == Softmax::Log {
                        let (x, log_sum) = (exponentials.x.tile(tile), N::from_f64(sum.ln()));
                        return dispatch!(isa, _V => map(x, y, |x| x.minus(shift).minus(log_sum)));
                    }
                    let terms =
                        if width <= TILE { &exponentials.last[..width] } else { exponentials.tile(tile, shift) };
                    let scale = N::from_f64(1.0 / sum);
                    dispatch!(isa, _V => map(terms, y, |term| term.times(scale)));
                });
            }
        }
    });
}

/// With p as the probabilities, this is p(grad - Σ p·grad) for softmax, and grad - p Σ grad for its logarithm.
fn backward<N: Functions>(cpu: &Cpu, op: Softmax, y: &Tensor, grad: &Tensor, width: usize, out: &Tensor) {
    let isa = cpu.isa();
    write_tasks::<N>(cpu, out, GRAIN.next_multiple_of(width), |out| {
        let (mut y, mut grad, mut buffer) =
            (Reader::<N>::new(isa, y), Reader::<N>::new(isa, grad), [N::zeroed(); TILE]);
        for row in pieces(out.range.clone(), width) {
            let mut sum = 0.0;
            for tile in pieces(row.clone(), TILE) {
                let mut terms = grad.tile(tile.clone());
                if op == Softmax::Plain {
                    let (y, products) = (y.tile(tile), &mut buffer[..terms.len()]);
                    dispatch!(isa, _V => map_pairs(y, terms, products, N::times));
                    terms = products;
                }
                sum += fold_run(isa, Fold::Sum, terms).to::<f64>();
            }
            let sum = N::from_f64(sum);
            for tile in pieces(row, TILE) {
                let (y, grad) = (y.tile(tile.clone()), grad.tile(tile.clone()));
                out.write(tile, |out| match op {
                    Softmax::Plain => dispatch!(isa, _V => map_pairs(y, grad, out, |p, grad| p.times(grad.minus(sum)))),
                    Softmax::Log => {
                        let p = &mut buffer[..y.len()];
                        N::apply(isa, Unary::Exp, y, p);
                        dispatch!(isa, _V => map_pairs(p, grad, out, |p, grad| grad.minus(p.times(sum))));
                    }
                });
            }
        }
    });
}

impl SoftmaxKernels for Cpu {
    fn softmax_rows(&self, op: Softmax, x: &Tensor, width: usize, out: &Tensor) -> Result<()> {
        with_float!(x.dtype(), N => forward::<N>(self, op, x, width, out));
        Ok(())
    }

    fn softmax_rows_backward(&self, op: Softmax, y: &Tensor, grad: &Tensor, width: usize, out: &Tensor) -> Result<()> {
        with_float!(y.dtype(), N => backward::<N>(self, op, y, grad, width, out));
        Ok(())
    }
}
