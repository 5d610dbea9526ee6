//! Shares a batch of matmuls among the threads.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering};

use shardline_core::gemm::{Batch, Part};
use shardline_core::{DType, Result};

use super::ahead::Upcoming;
use super::matmul::{Matmul, Method};
use crate::buffer::{Output, read};
use crate::{Cpu, Pool};

pub fn multiply(cpu: &Cpu, batch: &Batch) -> Result<()> {
    if batch.out.dtype() == DType::F64 {
        (0..batch.count).for_each(|index| multiply_f64(&cpu.pool(), batch, (batch.part)(index)));
        return Ok(());
    }
    match cpu.kernel_for([batch.left.tensor.dtype(), batch.right.tensor.dtype()]) {
        Some(kernel) => share(cpu, batch, |matmul| super::bf16::Blocked { kernel, matmul }),
        None => share(cpu, batch, super::f32::Fastest),
    }
}

/// Matmuls that are a large share of the batch run one after another on all threads. The others get one thread each.
fn share<'a, M: Method>(cpu: &Cpu, batch: &Batch<'a>, method: impl Fn(Matmul<'a>) -> M + Sync) -> Result<()> {
    let (isa, pool) = (cpu.isa(), cpu.pool());
    let matmul = |index: usize| method(Matmul::of(isa, batch, index));
    let mut order = cpu.scratch::<[usize; 2]>(batch.count)?;
    let mut total = 0usize;
    for (index, entry) in order.iter_mut().enumerate() {
        *entry = [Matmul::of(isa, batch, index).work(), index];
        total = total.saturating_add(entry[0]);
    }
    order.sort_unstable_by_key(|&[work, index]| (Reverse(work), index));
    let (large, small) = order.split_at(order.partition_point(|&[work, _]| work > total / (2 * pool.threads())));

    for &[_, index] in large {
        let matmul = matmul(index);
        // SAFETY: the op's checks leave the output to this kernel.
        unsafe { matmul.compute(&pool, &mut cpu.scratch(matmul.memory(pool.threads()))?, Upcoming::default()) };
    }
    let Some(each) = small.iter().map(|&[_, index]| matmul(index).memory(1)).max() else { return Ok(()) };
    let (mut memory, alone) = (cpu.scratch(each * pool.threads())?, Pool::new(1)?);
    let memory = Output::from_slice(&mut memory);
    let claimed = AtomicUsize::new(0);
    let claim = || small.get(claimed.fetch_add(1, Ordering::Relaxed)).map(|&[_, index]| matmul(index));
    pool.run(pool.threads().min(small.len()), |_, worker| {
        let mut next = claim();
        while let Some(matmul) = next {
            // A thread claims its next matmul early, to fetch it. It leaves the last ones, so that all end together.
            let plenty = claimed.load(Ordering::Relaxed) + 2 * pool.threads() <= small.len();
            next = if plenty { claim() } else { None };
            let after = next.as_ref().map(M::upcoming).unwrap_or_default();
            // SAFETY: each worker has its own memory, and the parts of a batch do not overlap in the output.
            unsafe { matmul.compute(&alone, memory.slice(worker * each..(worker + 1) * each), after) };
            next = next.or_else(claim);
        }
    });
    Ok(())
}

/// Double precision serves checks and small objectives, so it is neither packed nor blocked.
fn multiply_f64(pool: &Pool, batch: &Batch, Part { rows, depth, columns, starts }: Part) {
    const WIDTH: usize = 32;
    let (left, right) = (&read::<f64>(batch.left.tensor)[starts[0]..], &read::<f64>(batch.right.tensor)[starts[1]..]);
    let (bias, out) = (batch.bias.map(read::<f64>), Output::<f64>::of(batch.out));
    let [down, along] = if batch.left.transposed { [1, rows] } else { [depth, 1] };
    pool.run_ranges(rows, (1 << 16) / (depth * columns).max(1), |range, _| {
        for (row, first) in range.flat_map(|row| (0..columns).step_by(WIDTH).map(move |first| (row, first))) {
            let sums = &mut [0.0; WIDTH][..WIDTH.min(columns - first)];
            for step in 0..depth {
                let value = left[row * down + step * along];
                let add = |(sum, factor): (&mut f64, &f64)| *sum += value * factor;
                if batch.right.transposed {
                    sums.iter_mut().zip(right[first * depth + step..].iter().step_by(depth)).for_each(add);
                } else {
                    sums.iter_mut().zip(&right[step * columns + first..]).for_each(add);
                }
            }
            let start = starts[2] + row * columns + first;
            // SAFETY: each task has its own rows.
            let out = unsafe { out.slice(start..start + sums.len()) };
            for (column, (out, sum)) in out.iter_mut().zip(sums).enumerate() {
                *out = *sum + if batch.accumulate { *out } else { bias.map_or(0.0, |bias| bias[first + column]) };
            }
        }
    });
}
