use shardline_core::ops::layers::{CombineBackward, DispatchKernels};
use shardline_core::{Result, Tensor};

use super::tiles::{TASK, dot, rows_in, run_with_buffers};
use crate::Cpu;
use crate::buffer::{Output, read};
use crate::simd::{dispatch, produce_f32, read_f32};

impl DispatchKernels for Cpu {
    fn combine_rows(&self, rows: &Tensor, weights: Option<&Tensor>, slots: &Tensor, out: &Tensor) -> Result<()> {
        let (isa, tokens, top_k, width) = (self.isa(), slots.shape()[0], slots.shape()[1], rows.shape()[1]);
        let (weights, slots) = (weights.map(read::<f32>), read::<i32>(slots));
        run_with_buffers(self, tokens, rows_in(TASK, top_k * width), width, |tokens, [row_buffer, out_buffer]| {
            for token in tokens {
                let fill = |sums: &mut [f32]| {
                    sums.fill(0.0);
                    for choice in token * top_k..(token + 1) * top_k {
                        let (slot, weight) = (slots[choice] as usize, weights.map_or(1.0, |weights| weights[choice]));
                        let row = read_f32(isa, rows, slot * width..(slot + 1) * width, row_buffer);
                        dispatch!(isa, _V => for (sum, value) in sums.iter_mut().zip(row) {
                            *sum += weight * value;
                        });
                    }
                };
                // SAFETY: tasks have separate tokens.
                unsafe { produce_f32(isa, out, token * width..(token + 1) * width, out_buffer, fill) };
            }
        })
    }

    fn combine_rows_backward(&self, tensors: &CombineBackward, rows_out: &Tensor, weights_out: &Tensor) -> Result<()> {
        let (isa, top_k, width) = (self.isa(), tensors.weights.shape()[1], tensors.rows.shape()[1]);
        let (weights, choices) = (read::<f32>(tensors.weights), read::<i32>(tensors.choices));
        let weights_out = Output::<f32>::of(weights_out);
        run_with_buffers(self, choices.len(), rows_in(TASK, width), width, |slots, [row, dy, out_buffer]| {
            // SAFETY: tasks have separate slots.
            let dots = unsafe { weights_out.slice(slots.clone()) };
            for (slot, weight_gradient) in slots.zip(dots) {
                let (choice, range) = (choices[slot] as usize, slot * width..(slot + 1) * width);
                let (token, weight) = (choice / top_k, weights[choice]);
                let row = read_f32(isa, tensors.rows, range.clone(), row);
                let dy = read_f32(isa, tensors.gradient, token * width..(token + 1) * width, dy);
                let fill = |out: &mut [f32]| {
                    dispatch!(isa, V => {
                        for (out, dy) in out.iter_mut().zip(dy) {
                            *out = weight * dy;
                        }
                        dot::<V>(row, dy)
                    })
                };
                // SAFETY: as above.
                *weight_gradient = unsafe { produce_f32(isa, rows_out, range, out_buffer, fill) };
            }
        })
    }
}
