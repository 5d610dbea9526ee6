use shardline_core::ops::general::{Operand, StorageKernels};
use shardline_core::{DType, Result, Tensor};

use super::number::{Number, decode, encode, with_float, with_number};
use super::tiles::{GRAIN, Reader, TILE, pieces, split_output, write_tasks};
use crate::Cpu;
use crate::buffer::read;
use crate::simd::dispatch;

fn fill_constant(cpu: &Cpu, target: &Tensor, value: f64) {
    let (size, mut words) = (target.dtype().size(), [0u64; 64]);
    let pattern: &mut [u8; 512] = bytemuck::cast_mut(&mut words);
    encode(cpu.isa(), &[value; 512][..512 / size], target.dtype(), pattern);
    split_output::<u8>(cpu, target, 4 * GRAIN, &|_, stored| {
        let (whole, rest) = stored.as_chunks_mut();
        whole.fill(*pattern);
        rest.copy_from_slice(&pattern[..rest.len()]);
    });
}

fn fill_steps<N: Number>(cpu: &Cpu, target: &Tensor, start: f64, step: f64) {
    let (start, step) = (N::from_f64(start), N::from_f64(step));
    write_tasks::<N>(cpu, target, GRAIN, |out| {
        out.write_all(|tile, values| {
            for (value, index) in values.iter_mut().zip(tile) {
                *value = start.plus(N::from_i64(index as i64).times(step));
            }
        });
    });
}

fn convert<N: Number>(cpu: &Cpu, target: &Tensor, x: &Tensor) {
    let (isa, from, to) = (cpu.isa(), x.dtype(), target.dtype());
    split_output::<u8>(cpu, target, GRAIN, &|range, stored| {
        let source = &read::<u8>(x)[range.start * from.size()..range.end * from.size()];
        if from == to {
            return stored.copy_from_slice(source);
        }
        let mut reader = Reader::<N>::new(isa, x);
        for (tile, stored) in pieces(range.clone(), TILE).zip(stored.chunks_mut(TILE * to.size())) {
            if to == N::DTYPE {
                let source = &source[(tile.start - range.start) * from.size()..][..tile.len() * from.size()];
                decode::<N>(isa, from, source, bytemuck::cast_slice_mut(stored));
            } else {
                encode(isa, reader.tile(tile), to, stored);
            }
        }
    });
}

fn add_scaled<N: Number>(cpu: &Cpu, target: &Tensor, x: &Tensor, scale: N) {
    write_tasks::<N>(cpu, target, GRAIN, |out| {
        let mut x = Reader::<N>::new(cpu.isa(), x);
        out.update_all(|tile, sums| {
            let terms = x.tile(tile);
            dispatch!(cpu.isa(), _V => for (sum, term) in sums.iter_mut().zip(terms) {
                *sum = sum.plus(term.times(scale));
            });
        });
    });
}

fn multiply<N: Number>(cpu: &Cpu, target: &Tensor, scale: N) {
    write_tasks::<N>(cpu, target, GRAIN, |out| {
        out.update_all(|_, values| {
            dispatch!(cpu.isa(), _V => for value in values {
                *value = value.times(scale);
            });
        });
    });
}

fn value_of(cpu: &Cpu, scale: &Operand) -> f64 {
    match scale {
        Operand::Number(value) => *value,
        Operand::Tensor(tensor) => Reader::<f64>::new(cpu.isa(), tensor).tile(0..1)[0],
    }
}

impl StorageKernels for Cpu {
    fn fill(&self, target: &Tensor, start: f64, step: f64) -> Result<()> {
        if step == 0.0 {
            fill_constant(self, target, start);
        } else if target.dtype().is_float() {
            fill_steps::<f64>(self, target, start, step);
        } else {
            fill_steps::<i64>(self, target, start, step);
        }
        Ok(())
    }

    fn convert(&self, target: &Tensor, x: &Tensor) -> Result<()> {
        with_number!(x.dtype(), N => convert::<N>(self, target, x));
        Ok(())
    }

    fn add_scaled(&self, target: &Tensor, x: &Tensor, scale: &Operand) -> Result<()> {
        let scale = value_of(self, scale);
        let widest = if x.dtype() == DType::F64 { DType::F64 } else { target.dtype() };
        with_float!(widest, N => add_scaled(self, target, x, N::from_f64(scale)));
        Ok(())
    }

    fn scale(&self, target: &Tensor, scale: &Operand) -> Result<()> {
        let scale = value_of(self, scale);
        if scale != 1.0 {
            with_float!(target.dtype(), N => multiply(self, target, N::from_f64(scale)));
        }
        Ok(())
    }
}
