use std::mem::take;
use std::ops::Range;

use shardline_core::{Result, Tensor};
use shardline_cpu::Cpu;
use shardline_cpu::buffer::{Output, carve};
use shardline_cpu::gemm::ahead::Ahead;
use shardline_cpu::gemm::matrix::Matrix;
use shardline_cpu::gemm::small::Multiplier;
use shardline_cpu::simd::{Math, Vector, dispatch};

use super::block::{Arithmetic, Block, KEYS, PerQuery, QUERIES, Runs, Sizes, TILE, documents};
use super::lone;
use crate::layers::attention::Attention;

fn buffers(attention: &Attention) -> [usize; 8] {
    let Sizes { key, value, .. } = Sizes::of(attention);
    let padded = key.padded.max(value.padded);
    let gathered = attention.cache_rows.map_or(0, |_| KEYS * padded);
    [QUERIES * padded, key.padded * QUERIES, value.padded * QUERIES, KEYS * padded, TILE, TILE, 2 * TILE, gathered]
}

/// One task is one block of queries.
pub fn forward(cpu: &Cpu, attention: &Attention, out: &Tensor, log_sums: &Tensor) -> Result<()> {
    let arithmetic = Arithmetic::of(cpu, attention);
    let (decoding, documents): (Vec<_>, Vec<_>) =
        documents(attention).into_iter().partition(|document| lone::suits(arithmetic, attention, document));
    lone::forward(cpu, attention, &decoding, [out, log_sums])?;
    let (pool, sizes) = (cpu.pool(), Sizes::of(attention));
    let tasks = Runs::new(documents.iter().map(|document| document.blocks * sizes.key_heads));
    let each: usize = buffers(attention).iter().sum();
    let mut memory = cpu.scratch(each * pool.threads())?;
    let memory = Output::from_slice(&mut memory);
    pool.run(tasks.total(), |task, worker| {
        let (document, task) = tasks.find(task);
        let document = &documents[document];
        let (key_head, index) = (task / document.blocks, document.blocks - 1 - task % document.blocks);
        let block = Block::new(arithmetic, attention, document, key_head, index);
        // SAFETY: each worker has its own memory, and each block its own rows.
        unsafe {
            attend(arithmetic, attention, &block, memory.slice(worker * each..(worker + 1) * each), out, log_sums)
        };
    });
    Ok(())
}

/// # Safety
/// Nothing else uses the block's rows of `out` and `log_sums` during the call.
unsafe fn attend(
    arithmetic: Arithmetic,
    attention: &Attention,
    block: &Block,
    memory: &mut [f32],
    out: &Tensor,
    log_sums: &Tensor,
) {
    let (Arithmetic { isa, kernel, query_scale, .. }, &Attention { k, v, .. }) = (arithmetic, attention);
    let [rows, queries, mixed, left, scores, weights, dropout, gathered] = carve(memory, buffers(attention));
    let mut multiplier = Multiplier::new(isa, kernel, left);
    let queries = multiplier.prepare(block.gather(attention.q, query_scale, rows).transpose(), queries);
    // A finite start keeps a query that sees no key of its first tile from subtracting infinity from infinity.
    let mut softmax = Softmax { greatest: [f32::MIN; QUERIES], sums: [0.0; QUERIES], corrections: [0.0; QUERIES] };
    let mut written = Ahead::of(block.region(out));
    for (index, keys) in block.key_tiles().enumerate() {
        let tile = block.tile((k, &keys), (v, &keys), gathered);
        multiplier.multiply(tile, queries, scores, QUERIES, false, take(&mut written));
        block.scale_and_cap(&keys, scores);
        let factors = block.keep_factors(&keys, dropout);
        dispatch!(isa, V => softmax.take::<V>(block, &keys, scores, factors));
        if index > 0 {
            block.scale_columns(mixed, &softmax.corrections);
        }
        let weights = multiplier.prepare(Matrix::of_floats(scores, [keys.len(), block.lanes], QUERIES), weights);
        let later = keys.end..block.key_count.min(keys.end + KEYS);
        let values = block.tile((v, &keys), (k, &later), gathered).transpose();
        multiplier.multiply(values, weights, mixed, QUERIES, index > 0, Ahead::default());
    }
    let mut factors = softmax.sums.map(f32::recip);
    if block.key_count == 0 {
        mixed.fill(0.0);
        factors.fill(0.0);
    }
    // SAFETY: the caller's promise.
    unsafe { block.scatter(mixed, &factors, rows, out) };
    let Softmax { greatest, mut sums, .. } = softmax;
    dispatch!(isa, V => for lane in (0..block.lanes).step_by(V::LANES) {
        (V::load(&greatest[lane..]) + V::load(&sums[lane..]).log()).store(&mut sums[lane..]);
    });
    let log_sums = Output::of(log_sums);
    for (&row, log_sum) in block.rows().iter().zip(sums) {
        // SAFETY: the caller's promise.
        unsafe { log_sums.slice(row..row + 1)[0] = log_sum };
    }
}

/// A softmax over the keys seen so far.
struct Softmax {
    greatest: PerQuery,
    /// Of exp(score - greatest).
    sums: PerQuery,
    /// What the last tile's change of `greatest` multiplies earlier terms by.
    corrections: PerQuery,
}

impl Softmax {
    /// Turns a tile of scores into the weights of its values.
    #[inline(always)]
    fn take<V: Vector>(&mut self, block: &Block, keys: &Range<usize>, scores: &mut [f32], factors: Option<&[f32]>) {
        let scores = &mut scores[..keys.len() * QUERIES];
        block.mask::<V>(keys, scores);
        for lane in (0..block.lanes).step_by(V::LANES) {
            let before = V::load(&self.greatest[lane..]);
            let mut greatest = before;
            for row in scores.chunks_exact(QUERIES) {
                greatest = V::load(&row[lane..]).max(greatest);
            }
            let mut sum = V::zero();
            for (key, row) in scores.chunks_exact_mut(QUERIES).enumerate() {
                let mut weight = (V::load(&row[lane..]) - greatest).exp();
                sum = sum + weight;
                if let Some(factors) = factors {
                    weight = weight * V::load(&factors[key * QUERIES + lane..]);
                }
                weight.store(&mut row[lane..]);
            }
            let correction = (before - greatest).exp();
            V::load(&self.sums[lane..]).mul_add(correction, sum).store(&mut self.sums[lane..]);
            greatest.store(&mut self.greatest[lane..]);
            correction.store(&mut self.corrections[lane..]);
        }
    }
}
