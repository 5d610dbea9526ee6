use shardline_core::Result;
use shardline_core::ops::layers::{Balance, BalancingKernels, RoutedLayer};

use super::tiles::elements_of;
use crate::Cpu;
use crate::buffer::{Output, read};
use crate::simd::dispatch;

impl BalancingKernels for Cpu {
    fn balancing_loss(
        &self,
        layers: &[RoutedLayer],
        boundaries: &[usize],
        factors: &[f64],
        out: &Balance,
    ) -> Result<()> {
        let (pool, expert_count) = (self.pool(), out.slopes.shape()[1]);
        // Sums are in f64, because a long document has too many rows to count in f32.
        let (mut sums, mut losses) = (self.scratch(2 * expert_count * pool.threads())?, self.scratch(factors.len())?);
        let (all_sums, all_losses) = (Output::<f64>::from_slice(&mut sums), Output::<f64>::from_slice(&mut losses));
        let all_slopes = Output::<f32>::of(&out.slopes);
        pool.run(factors.len(), |document, worker| {
            // SAFETY: a worker has its own sums, and a task has its own document.
            let (sums, slopes, loss) = unsafe {
                (
                    all_sums.slice(elements_of(&(worker..worker + 1), 2 * expert_count)),
                    all_slopes.slice(elements_of(&(document..document + 1), expert_count)),
                    &mut all_losses.slice(document..document + 1)[0],
                )
            };
            sums.fill(0.0);
            let (counts, masses) = sums.split_at_mut(expert_count);
            let tokens = boundaries[document]..boundaries[document + 1];
            for RoutedLayer { experts, probabilities } in layers {
                for &expert in &read::<i32>(experts)[elements_of(&tokens, experts.shape()[1])] {
                    counts[expert as usize] += 1.0;
                }
                let rows = read::<f32>(probabilities)[elements_of(&tokens, expert_count)].chunks_exact(expert_count);
                dispatch!(self.isa(), _V => for row in rows {
                    for (mass, &probability) in masses.iter_mut().zip(row) {
                        *mass += f64::from(probability);
                    }
                });
            }
            *loss = 0.0;
            for ((slope, count), mass) in slopes.iter_mut().zip(counts).zip(masses) {
                *slope = (factors[document] * *count) as f32;
                *loss += factors[document] * *count * *mass;
            }
        });
        let total = losses.iter().fold(0.0, |total, loss| total + loss) as f32;
        out.loss.device().upload(bytemuck::bytes_of(&total), &out.loss)
    }
}
