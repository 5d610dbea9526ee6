//! Documents with one query over a cache, as in decoding.
//!
//! # Note: keys lie along the lanes
//! The few queries of one token would leave most lanes of a block empty. So here a vector holds the scores of several
//! keys, or several columns of a result. Each sum takes its terms in the order of `forward.rs`, and so has its bits.

use std::array::from_fn;

use shardline_core::{Result, Tensor};
use shardline_cpu::Cpu;
use shardline_cpu::buffer::{Output, read};
use shardline_cpu::gemm::matrix::{Stored, Values};
use shardline_cpu::gemm::transpose::Transpose;
use shardline_cpu::rows::run_with_buffers;
use shardline_cpu::simd::{MAX_LANES, Math, Vector, copy_to_f32, dispatch, prefetch, write_f32};

use super::block::{Arithmetic, Document, KEYS, Sizes};
use super::cache::CACHE_LINE;
use crate::layers::attention::Attention;

/// The most query heads that go through the keys together.
const TOGETHER: usize = 4;

pub fn suits(arithmetic: Arithmetic, attention: &Attention, document: &Document) -> bool {
    let (Sizes { key, value, .. }, lanes) = (Sizes::of(attention), dispatch!(arithmetic.isa, V => V::LANES));
    let is_plain = arithmetic.kernel.is_none() && attention.dropout.is_none() && attention.cache_rows.is_some();
    let fills_vectors = key.size.is_multiple_of(lanes) && value.size.is_multiple_of(2 * lanes);
    is_plain && fills_vectors && document.queries.len() == 1 && !document.keys.is_empty()
}

/// One head of some rows of a cache.
#[derive(Clone, Copy)]
struct Tile<'a, T> {
    /// From that head of the cache's first row on.
    values: &'a [T],
    stride: usize,
    rows: &'a [i32],
}

impl<'a, T> Tile<'a, T> {
    /// Past the end it is the last row, so that a tile fills whole vectors.
    #[inline(always)]
    fn row(&self, index: usize) -> &'a [T] {
        &self.values[self.rows[index.min(self.rows.len() - 1)] as usize * self.stride..]
    }
}

/// Asks for the cache line of a row that starts at this column, if one does.
#[inline(always)]
fn ask_for<T>(row: &[T], column: usize) {
    if (column * size_of::<T>()).is_multiple_of(CACHE_LINE) {
        prefetch(row.as_ptr().wrapping_add(column));
    }
}

/// Each query's product with each key. Meanwhile it asks for the `next` rows, as no hardware foresees them.
#[inline(always)]
fn score<V: Transpose, T: Stored, const N: usize>(
    queries: &[f32],
    keys: Tile<T>,
    next: Tile<T>,
    scores: &mut [[f32; KEYS]],
) {
    let size = queries.len() / N;
    for first in (0..keys.rows.len()).step_by(V::LANES) {
        let (mut own, mut later) = ([&keys.values[..size]; MAX_LANES], [next.values; MAX_LANES]);
        for lane in 0..V::LANES {
            (own[lane], later[lane]) = (&keys.row(first + lane)[..size], next.row(first + lane));
        }
        let mut sums = [V::zero(); N];
        for column in (0..size).step_by(V::LANES) {
            let mut square = [V::zero(); MAX_LANES];
            for lane in 0..V::LANES {
                // SAFETY: each row has `size` elements, which are whole vectors.
                square[lane] = T::load(unsafe { own[lane].get_unchecked(column..column + V::LANES) });
            }
            later[..V::LANES].iter().for_each(|row| ask_for(row, column));
            let square = V::transpose(square);
            for (query, sum) in sums.iter_mut().enumerate() {
                for (&factor, &keys) in queries[query * size + column..][..V::LANES].iter().zip(&square) {
                    *sum = keys.mul_add(V::splat(factor), *sum);
                }
            }
        }
        for (sum, scores) in sums.into_iter().zip(&mut *scores) {
            sum.store(&mut scores[first..]);
        }
    }
}

/// Multiplies each query's row of `mixed` by its correction, and adds its weighted values.
#[inline(always)]
fn mix<V: Vector, T: Stored, const N: usize>(
    (weights, corrections): (&[[f32; KEYS]; N], [V; N]),
    [values, next]: [Tile<T>; 2],
    mixed: &mut [f32],
) {
    let (size, count) = (mixed.len() / N, values.rows.len().min(KEYS));
    let mut rows = [(&values.values[..size], next.values); KEYS];
    for (key, rows) in rows[..count].iter_mut().enumerate() {
        *rows = (&values.row(key)[..size], next.row(key));
    }
    for column in (0..size).step_by(2 * V::LANES) {
        let mut sums = [[V::zero(); 2]; N];
        for (key, &(own, later)) in rows[..count].iter().enumerate() {
            // SAFETY: each row has `size` elements, which are whole pairs of vectors.
            let own = unsafe { own.get_unchecked(column..column + 2 * V::LANES) };
            let halves: [V; 2] = [T::load(own), T::load(&own[V::LANES..])];
            ask_for(later, column);
            if V::LANES * size_of::<T>() >= CACHE_LINE {
                ask_for(later, column + V::LANES);
            }
            for (sums, weights) in sums.iter_mut().zip(weights) {
                let weight = V::splat(weights[key]);
                *sums = [halves[0].mul_add(weight, sums[0]), halves[1].mul_add(weight, sums[1])];
            }
        }
        for (query, sums) in sums.into_iter().enumerate() {
            for (half, sum) in sums.into_iter().enumerate() {
                let target = &mut mixed[query * size + column + half * V::LANES..];
                (sum + V::load(target) * corrections[query]).store(target);
            }
        }
    }
}

/// One query's softmax over the keys so far. All lanes of `sum` are the same.
#[derive(Clone, Copy)]
struct Softmax<V> {
    greatest: f32,
    sum: V,
}

impl<V: Vector> Softmax<V> {
    /// Turns the products with `count` keys into their values' weights, and returns the earlier terms' correction.
    #[inline(always)]
    fn take(&mut self, scores: &mut [f32; KEYS], count: usize, softcap: Option<f32>) -> V {
        let (before, padded) = (self.greatest, count.next_multiple_of(V::LANES));
        let mut greatest = V::splat(before);
        for scores in scores[..padded].chunks_exact_mut(V::LANES) {
            if let Some(cap) = softcap {
                ((V::load(scores) * V::splat(1.0 / cap)).tanh() * V::splat(cap)).store(scores);
            }
            greatest = V::load(scores).max(greatest);
        }
        self.greatest = greatest.reduce_max();
        for scores in scores[..padded].chunks_exact_mut(V::LANES) {
            (V::load(scores) - V::splat(self.greatest)).exp().store(scores);
        }
        let correction = V::splat(before - self.greatest).exp();
        self.sum = self.sum.mul_add(correction, V::splat(scores[..count].iter().sum()));
        correction
    }
}

/// The keys and values that one key-value head of one document sees.
struct Seen<'a, T> {
    keys: Tile<'a, T>,
    values: Tile<'a, T>,
    /// The position of the first.
    start: usize,
}

/// Writes the results of `N` queries to `mixed` and `log_sums`. `after` is what the thread reads next.
#[inline(always)]
fn attend<V: Transpose, T: Stored, const N: usize>(
    (seen, after): (&Seen<T>, Tile<T>),
    softcap: Option<f32>,
    queries: &[f32],
    mixed: &mut [f32],
    log_sums: &mut [f32],
) {
    let (mut softmaxes, mut scores) = ([Softmax { greatest: f32::MIN, sum: V::zero() }; N], [[0.0; KEYS]; N]);
    let (mut rest, mut room) = (seen.keys.rows, KEYS - seen.start % KEYS);
    mixed.fill(0.0);
    while !rest.is_empty() {
        let (rows, later) = rest.split_at(room.min(rest.len()));
        let (keys, values) = (Tile { rows, ..seen.keys }, Tile { rows, ..seen.values });
        score::<V, T, N>(queries, keys, values, &mut scores);
        let mut corrections = [V::zero(); N];
        for query in 0..N {
            corrections[query] = softmaxes[query].take(&mut scores[query], rows.len(), softcap);
        }
        let next = if later.is_empty() { after } else { Tile { rows: later, ..seen.keys } };
        mix::<V, T, N>((&scores, corrections), [values, next], mixed);
        (rest, room) = (later, KEYS);
    }
    let size = mixed.len() / N;
    for ((softmax, mixed), log_sum) in softmaxes.into_iter().zip(mixed.chunks_exact_mut(size)).zip(log_sums) {
        let factor = V::splat(1.0) / softmax.sum;
        for values in mixed.chunks_exact_mut(V::LANES) {
            (V::load(values) * factor).store(values);
        }
        *log_sum = (V::splat(softmax.greatest) + softmax.sum.log()).reduce_max();
    }
}

/// One task is one key-value head of one document.
fn run<T: Stored + Sync>(
    cpu: &Cpu,
    attention: &Attention,
    documents: &[Document],
    (caches, cache_rows): ([&[T]; 2], &Tensor),
    [out, log_sums]: [&Tensor; 2],
) -> Result<()> {
    let (isa, Sizes { heads, key_heads, group, key, value }) = (cpu.isa(), Sizes::of(attention));
    let (tasks, sizes, softcap) = (documents.len() * key_heads, [key.size, value.size], attention.softcap);
    let seen_by = |task: usize| {
        let (keys, head) = (&documents[task / key_heads].keys, task % key_heads);
        let start = keys.len().saturating_sub(attention.window);
        let rows = &read::<i32>(cache_rows)[keys.start + start..keys.end];
        let [keys, values] =
            from_fn(|i| Tile { values: &caches[i][head * sizes[i]..], stride: key_heads * sizes[i], rows });
        Seen { keys, values, start }
    };
    run_with_buffers(cpu, tasks, 1, TOGETHER * key.size.max(value.size), |range, [queries, mixed]| {
        for task in range {
            let (seen, after) = (seen_by(task), seen_by((task + 1) % tasks).keys);
            let first = documents[task / key_heads].queries.start * heads + task % key_heads * group;
            for row in (first..first + group).step_by(TOGETHER) {
                let count = TOGETHER.min(first + group - row);
                let (queries, mixed) = (&mut queries[..count * key.size], &mut mixed[..count * value.size]);
                copy_to_f32(isa, attention.q, row * key.size, queries);
                queries.iter_mut().for_each(|query| *query *= attention.scale);
                // SAFETY: tasks have separate rows of both results.
                let log_sums = unsafe { Output::of(log_sums).slice(row..row + count) };
                let tiles = (&seen, after);
                dispatch!(isa, V => match count {
                    1 => attend::<V, T, 1>(tiles, softcap, queries, mixed, log_sums),
                    2 => attend::<V, T, 2>(tiles, softcap, queries, mixed, log_sums),
                    3 => attend::<V, T, 3>(tiles, softcap, queries, mixed, log_sums),
                    _ => attend::<V, T, TOGETHER>(tiles, softcap, queries, mixed, log_sums),
                });
                // SAFETY: as above.
                unsafe { write_f32(isa, out, row * value.size, mixed) };
            }
        }
    })
}

/// Writes the rows of `out` and `log_sums` of the documents, each of which it [`suits`].
pub fn forward(cpu: &Cpu, attention: &Attention, documents: &[Document], results: [&Tensor; 2]) -> Result<()> {
    let Some(rows) = attention.cache_rows.filter(|_| !documents.is_empty()) else { return Ok(()) };
    match (Values::of(attention.k), Values::of(attention.v)) {
        (Values::F32(k), Values::F32(v)) => run(cpu, attention, documents, ([k, v], rows), results),
        (Values::BF16(k), Values::BF16(v)) => run(cpu, attention, documents, ([k, v], rows), results),
        (Values::F16(k), Values::F16(v)) => run(cpu, attention, documents, ([k, v], rows), results),
        _ => unreachable!("keys and values were checked to have one type"),
    }
}
