use shardline_core::ops::general::{Binary, ElementwiseKernels, Strided, Unary};
use shardline_core::{Result, Tensor};

use super::number::{Number, map_pairs, with_number};
use super::strided::StridedReader;
use super::tiles::{GRAIN, Reader, write_tasks};
use super::unary::Functions;
use crate::Cpu;
use crate::simd::dispatch;

#[inline(always)]
fn combine<N: Number>(op: Binary, a: &[N], b: &[N], out: &mut [N]) {
    let (zero, one) = (N::from_i64(0), N::from_i64(1));
    let truth = |holds: bool| if holds { one } else { zero };
    let (a, b) = if matches!(op, Binary::Gt | Binary::Ge) { (b, a) } else { (a, b) };
    match op {
        Binary::Add => map_pairs(a, b, out, N::plus),
        Binary::Sub => map_pairs(a, b, out, N::minus),
        Binary::Mul => map_pairs(a, b, out, N::times),
        Binary::Div => map_pairs(a, b, out, N::over),
        Binary::Pow => map_pairs(a, b, out, N::power),
        Binary::Maximum | Binary::Or => map_pairs(a, b, out, N::greater),
        Binary::Minimum | Binary::And => map_pairs(a, b, out, N::lesser),
        Binary::Eq => map_pairs(a, b, out, |a, b| truth(a == b)),
        Binary::Ne => map_pairs(a, b, out, |a, b| truth(a != b)),
        Binary::Lt | Binary::Gt => map_pairs(a, b, out, |a, b| truth(a < b)),
        Binary::Le | Binary::Ge => map_pairs(a, b, out, |a, b| truth(a <= b)),
    }
}

fn unary<N: Functions>(cpu: &Cpu, op: Unary, x: &Tensor, out: &Tensor) {
    write_tasks::<N>(cpu, out, GRAIN, |out| {
        let mut x = Reader::new(cpu.isa(), x);
        out.write_all(|tile, values| N::apply(cpu.isa(), op, x.tile(tile), values));
    });
}

fn binary<N: Number>(cpu: &Cpu, op: Binary, a: &Strided, b: &Strided, out: &Tensor) {
    write_tasks::<N>(cpu, out, GRAIN, |out| {
        let (mut a, mut b) = (StridedReader::new(cpu.isa(), a), StridedReader::new(cpu.isa(), b));
        out.write_all(|tile, values| {
            let (a, b) = (a.tile(tile.clone()), b.tile(tile));
            dispatch!(cpu.isa(), _V => combine(op, a, b, values));
        });
    });
}

fn select<N: Number>(cpu: &Cpu, condition: &Strided, a: &Strided, b: &Strided, out: &Tensor) {
    write_tasks::<N>(cpu, out, GRAIN, |out| {
        let mut condition = StridedReader::<N>::new(cpu.isa(), condition);
        let (mut a, mut b) = (StridedReader::new(cpu.isa(), a), StridedReader::new(cpu.isa(), b));
        out.write_all(|tile, values| {
            let (condition, a, b) = (condition.tile(tile.clone()), a.tile(tile.clone()), b.tile(tile));
            dispatch!(cpu.isa(), _V => for (((value, &holds), &a), &b) in values.iter_mut().zip(condition).zip(a).zip(b) {
                *value = if holds == N::zeroed() { b } else { a };
            });
        });
    });
}

impl ElementwiseKernels for Cpu {
    fn unary(&self, op: Unary, x: &Tensor, out: &Tensor) -> Result<()> {
        with_number!(x.dtype(), N => unary::<N>(self, op, x, out));
        Ok(())
    }

    fn binary(&self, op: Binary, a: &Strided, b: &Strided, out: &Tensor) -> Result<()> {
        with_number!(a.tensor.dtype(), N => binary::<N>(self, op, a, b, out));
        Ok(())
    }

    fn select(&self, condition: &Strided, a: &Strided, b: &Strided, out: &Tensor) -> Result<()> {
        with_number!(out.dtype(), N => select::<N>(self, condition, a, b, out));
        Ok(())
    }
}
