use shardline_core::Result;
use shardline_core::ops::layers::{Destination, Norm, NormBackward, NormForward, NormKernels};

use super::tiles::{TASK, TILE, add_to, deliver, dot, elements_of, rows_in, run_with_buffers, sum, sum_of, to_f32};
use crate::Cpu;
use crate::buffer::Output;
use crate::general::pieces;
use crate::simd::{Vector, dispatch, produce_f32, read_f32};

/// The backward pass cuts the rows into at most this many tasks, each with its own sums for the parameters.
const MAX_PARTIAL_SUMS: usize = 64;

/// What a row is shifted and then multiplied by.
#[inline(always)]
fn statistics<V: Vector>(norm: Norm, x: &[f32]) -> (f32, f32) {
    let width = x.len() as f32;
    let mean = if norm.centered { sum::<V>(x) / width } else { 0.0 };
    let squares = sum_of::<V, 1>(
        [x],
        #[inline(always)]
        |[x]| (x - V::splat(mean)) * (x - V::splat(mean)),
    );
    (mean, 1.0 / (squares / width + norm.eps).sqrt())
}

#[inline(always)]
fn normalize_rows<V: Vector>(norm: Norm, x: &[f32], weight: &[f32], bias: Option<&[f32]>, out: &mut [f32]) {
    for (x, out) in x.chunks_exact(weight.len()).zip(out.chunks_exact_mut(weight.len())) {
        let (mean, scale) = statistics::<V>(norm, x);
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            *out = (x - mean) * scale * weight;
        }
        for (out, bias) in out.iter_mut().zip(bias.unwrap_or_default()) {
            *out += bias;
        }
    }
}

/// A task's share of the parameters' gradients. A slice is empty when its gradient is not wanted.
struct ParameterSums<'a> {
    weight: &'a mut [f32],
    bias: &'a mut [f32],
}

#[inline(always)]
fn differentiate_rows<V: Vector>(
    norm: Norm,
    [x, dy, weight]: [&[f32]; 3],
    mut dx: Option<&mut [f32]>,
    sums: &mut ParameterSums,
) {
    let width = weight.len();
    for (row, (x, dy)) in x.chunks_exact(width).zip(dy.chunks_exact(width)).enumerate() {
        let (mean, scale) = statistics::<V>(norm, x);
        for ((sum, x), dy) in sums.weight.iter_mut().zip(x).zip(dy) {
            *sum += (x - mean) * scale * dy;
        }
        for (sum, dy) in sums.bias.iter_mut().zip(dy) {
            *sum += dy;
        }
        let Some(dx) = &mut dx else { continue };
        // The norm ignores a row's length and, if centered, its mean, so the gradient loses those two components.
        let along_ones = if norm.centered { dot::<V>(dy, weight) / width as f32 } else { 0.0 };
        let projection = sum_of::<V, 3>(
            [x, dy, weight],
            #[inline(always)]
            |[x, dy, weight]| (x - V::splat(mean)) * (dy * weight),
        );
        let along_row = projection * scale / width as f32 * scale;
        for (((dx, x), dy), weight) in dx[row * width..].iter_mut().zip(x).zip(dy).zip(weight) {
            *dx = (dy * weight - along_ones - (x - mean) * along_row) * scale;
        }
    }
}

/// Adds up the rows of `partials`, in order, into a gradient.
fn deliver_total(cpu: &Cpu, partials: &[f32], destination: &Destination) -> Result<()> {
    let (isa, width) = (cpu.isa(), destination.tensor.len());
    run_with_buffers(cpu, width, TILE, TILE, |columns, [total, buffer]| {
        let total = &mut total[..columns.len()];
        total.fill(0.0);
        partials.chunks_exact(width).for_each(|partial| add_to(isa, total, &partial[columns.clone()]));
        // SAFETY: tasks have separate columns.
        unsafe { deliver(isa, destination, columns.start, total, buffer) };
    })
}

impl NormKernels for Cpu {
    fn norm(&self, norm: Norm, tensors: &NormForward) -> Result<()> {
        let &NormForward { x, residual, normed, .. } = tensors;
        let (isa, weight) = (self.isa(), to_f32(self, tensors.weight)?);
        let bias = tensors.bias.map(|bias| to_f32(self, bias)).transpose()?;
        let width = weight.len();
        let tile = rows_in(TILE, width) * width;
        run_with_buffers(self, x.len() / width, rows_in(TASK, width), tile, |rows, [first, second, third]| {
            for range in pieces(elements_of(&rows, width), tile) {
                if let Some((residual, sum)) = residual {
                    let x = read_f32(isa, x, range.clone(), first);
                    let residual = read_f32(isa, residual, range.clone(), second);
                    let add = |sum: &mut [f32]| {
                        dispatch!(isa, _V => for ((sum, x), residual) in sum.iter_mut().zip(x).zip(residual) {
                            *sum = x + residual;
                        })
                    };
                    // SAFETY: tasks have separate rows.
                    unsafe { produce_f32(isa, sum, range.clone(), third, add) };
                }
                let input = read_f32(isa, residual.map_or(x, |(_, sum)| sum), range.clone(), first);
                let fill = |out: &mut [f32]| dispatch!(isa, V => normalize_rows::<V>(norm, input, &weight, bias.as_deref(), out));
                // SAFETY: as above.
                unsafe { produce_f32(isa, normed, range, second, fill) };
            }
        })
    }

    fn norm_backward(&self, norm: Norm, tensors: &NormBackward) -> Result<()> {
        let (isa, weight) = (self.isa(), to_f32(self, tensors.weight)?);
        let (width, rows) = (weight.len(), tensors.input.len() / weight.len());
        let (tile, grain) = (rows_in(TILE, width) * width, rows_in(TASK, width).max(rows.div_ceil(MAX_PARTIAL_SUMS)));
        let parameters = [tensors.weight_gradient, tensors.bias_gradient];
        let [weight_width, bias_width] = parameters.map(|wanted| wanted.map_or(0, |_| width));
        let mut weight_sums = self.scratch(rows.div_ceil(grain) * weight_width)?;
        let mut bias_sums = self.scratch(rows.div_ceil(grain) * bias_width)?;
        let outputs =
            [(Output::from_slice(&mut weight_sums), weight_width), (Output::from_slice(&mut bias_sums), bias_width)];

        run_with_buffers(self, rows, grain, tile, |rows, [first, second, dx]| {
            let task = rows.start / grain;
            let [weight_sum, bias_sum] = outputs.map(|(output, width)| {
                // SAFETY: each task has its own row of sums.
                let sums: &mut [f32] = unsafe { output.slice(task * width..(task + 1) * width) };
                sums.fill(0.0);
                sums
            });
            let mut sums = ParameterSums { weight: weight_sum, bias: bias_sum };
            for range in pieces(elements_of(&rows, width), tile) {
                let x = read_f32(isa, tensors.input, range.clone(), first);
                let dy = read_f32(isa, tensors.normed_gradient, range.clone(), second);
                let dx = &mut dx[..range.len()];
                let wanted = tensors.input_gradient.map(|_| &mut *dx);
                dispatch!(isa, V => differentiate_rows::<V>(norm, [x, dy, &weight], wanted, &mut sums));
                let Some(destination) = tensors.input_gradient else { continue };
                if let Some(gradient) = tensors.sum_gradient {
                    add_to(isa, dx, read_f32(isa, gradient, range.clone(), first));
                }
                // SAFETY: tasks have separate rows.
                unsafe { deliver(isa, destination, range.start, dx, first) };
            }
        })?;
        for (destination, partials) in parameters.into_iter().zip([weight_sums, bias_sums]) {
            destination.map(|destination| deliver_total(self, &partials, destination)).transpose()?;
        }
        Ok(())
    }
}
