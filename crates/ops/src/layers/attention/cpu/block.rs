//! A block of queries: where its rows lie, which keys it sees, and the steps that forward and backward share.

use std::cmp::Reverse;
use std::ops::Range;

use shardline_core::random::Stream;
use shardline_core::{DType, Tensor};
use shardline_cpu::buffer::{Output, read};
use shardline_cpu::gemm::ahead::Region;
use shardline_cpu::gemm::bf16::{EDGE, Kernel, padded};
use shardline_cpu::gemm::f32::pack::{Layout, pack};
use shardline_cpu::gemm::matrix::{Matrix, Values, with_lines};
use shardline_cpu::random::keep_factors;
use shardline_cpu::simd::{MAX_LANES, Math, Vector, dispatch, write_f32};
use shardline_cpu::{Cpu, Isa};

use super::cache::Rows;
use crate::layers::attention::Attention;

pub const QUERIES: usize = 64;
pub const KEYS: usize = 96;
/// The elements of a tile of scores.
pub const TILE: usize = KEYS * QUERIES;

/// One value for each query of a block.
pub type PerQuery = [f32; QUERIES];

/// The length of a head's rows in a tensor.
#[derive(Clone, Copy)]
pub struct Width {
    pub size: usize,
    /// Rounded up to whole tiles.
    pub padded: usize,
}

impl Width {
    fn of(tensor: &Tensor) -> Self {
        let size = tensor.shape()[2];
        Self { size, padded: padded(size) }
    }
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub heads: usize,
    pub key_heads: usize,
    /// The query heads of one key-value head.
    pub group: usize,
    /// Of queries and keys.
    pub key: Width,
    /// Of values and outputs.
    pub value: Width,
}

impl Sizes {
    pub fn of(attention: &Attention) -> Self {
        let (heads, key_heads) = (attention.q.shape()[1], attention.k.shape()[1]);
        Self { heads, key_heads, group: heads / key_heads, key: Width::of(attention.k), value: Width::of(attention.v) }
    }
}

pub struct Document {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// For each key-value head.
    pub blocks: usize,
}

/// The documents that are not empty, the longest first so that the threads end together.
pub fn documents(attention: &Attention) -> Vec<Document> {
    let group = Sizes::of(attention).group;
    let spans = attention.boundaries.windows(2).zip(attention.key_boundaries.windows(2));
    let mut documents: Vec<_> = spans
        .filter(|(q, k)| q[0] < q[1] || k[0] < k[1])
        .map(|(q, k)| Document {
            queries: q[0]..q[1],
            keys: k[0]..k[1],
            blocks: ((q[1] - q[0]) * group).div_ceil(QUERIES),
        })
        .collect();
    documents.sort_by_key(|document| Reverse(document.keys.len()));
    documents
}

/// Numbers things that come in runs, such as the tasks of each document.
pub struct Runs(Vec<usize>);

impl Runs {
    pub fn new(lengths: impl Iterator<Item = usize>) -> Self {
        let mut starts = vec![0];
        lengths.for_each(|length| starts.push(starts[starts.len() - 1] + length));
        Self(starts)
    }

    pub fn start(&self, run: usize) -> usize {
        self.0[run]
    }

    pub fn total(&self) -> usize {
        self.0[self.0.len() - 1]
    }

    /// The run that holds `index`, and the place within it.
    pub fn find(&self, index: usize) -> (usize, usize) {
        let run = self.0.partition_point(|&start| start <= index) - 1;
        (run, index - self.0[run])
    }
}

/// What a call's tasks compute with.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub isa: Isa,
    pub kernel: Option<Kernel>,
    /// The scale is one of these two. It goes into the queries unless they would then be rounded again.
    pub query_scale: f32,
    pub score_scale: f32,
}

impl Arithmetic {
    pub fn of(cpu: &Cpu, attention: &Attention) -> Self {
        let kernel = cpu.kernel_for([attention.q.dtype()]);
        let [query_scale, score_scale] = if kernel.is_some() { [1.0, attention.scale] } else { [attention.scale, 1.0] };
        Self { isa: cpu.isa(), kernel, query_scale, score_scale }
    }

    /// The rows or columns that sums take up. bf16 kernels write whole tiles.
    pub fn room(self, size: usize) -> usize {
        self.kernel.map_or(size, |_| padded(size))
    }
}

/// Writes short rows, each from its own start. In f32, a call for each would take longer than the copy.
///
/// # Safety
/// Nothing else uses those elements of the tensor during the call.
pub unsafe fn write_rows<'a>(isa: Isa, tensor: &Tensor, rows: impl Iterator<Item = (usize, &'a [f32])>) {
    if tensor.dtype() != DType::F32 {
        // SAFETY: the caller's promise.
        return rows.for_each(|(start, values)| unsafe { write_f32(isa, tensor, start, values) });
    }
    let out = Output::<f32>::of(tensor);
    dispatch!(isa, V => for (start, values) in rows {
        // SAFETY: the caller's promise.
        let out = unsafe { out.slice(start..start + values.len()) };
        for (out, values) in out.chunks_mut(V::LANES).zip(values.chunks(V::LANES)) {
            V::load_partial(values, 0.0).store_partial(out);
        }
    });
}

pub struct Block<'a> {
    isa: Isa,
    score_scale: f32,
    attention: &'a Attention<'a>,
    sizes: Sizes,
    key_head: usize,
    /// The document's first key, and the number of its keys.
    first_key: usize,
    pub key_count: usize,
    /// The number of queries, and that number rounded up to whole vectors.
    pub count: usize,
    pub lanes: usize,
    /// For each query, token · heads + head.
    rows: [usize; QUERIES],
    /// The first and last query's positions in the document, and each query's distance from the first.
    first: usize,
    last: usize,
    distances: PerQuery,
}

impl<'a> Block<'a> {
    pub fn new(
        arithmetic: Arithmetic,
        attention: &'a Attention,
        document: &Document,
        key_head: usize,
        index: usize,
    ) -> Self {
        let Arithmetic { isa, kernel, score_scale, .. } = arithmetic;
        let sizes @ Sizes { heads, group, .. } = Sizes::of(attention);
        let count = QUERIES.min(document.queries.len() * group - index * QUERIES);
        let (first_token, mut head) = (index * QUERIES / group, index * QUERIES % group);
        let (mut rows, mut distances, mut distance) = ([0; QUERIES], [0.0; QUERIES], 0);
        for query in 0..count {
            rows[query] = (document.queries.start + first_token + distance) * heads + key_head * group + head;
            distances[query] = distance as f32;
            (distance, head) = if head + 1 == group { (distance + 1, 0) } else { (distance, head + 1) };
        }
        let (first_key, key_count) = (document.keys.start, document.keys.len());
        // With more queries than keys, each sees all of them, and positions decide nothing.
        let first = key_count.saturating_sub(document.queries.len()) + first_token;
        let vector = if kernel.is_some() { MAX_LANES } else { dispatch!(isa, V => V::LANES) };
        let (last, lanes) = (first + distances[count - 1] as usize, count.next_multiple_of(vector));
        Self {
            isa,
            score_scale,
            attention,
            sizes,
            key_head,
            first_key,
            key_count,
            count,
            lanes,
            rows,
            first,
            last,
            distances,
        }
    }

    pub fn rows(&self) -> &[usize] {
        &self.rows[..self.count]
    }

    /// The memory that holds the block's rows of a tensor like `q` or the output.
    pub fn region(&self, tensor: &Tensor) -> Region {
        let (Sizes { heads, group, .. }, Width { size, .. }) = (self.sizes, Width::of(tensor));
        let (start, shape) = (self.rows[0] / group * group * size, [self.last - self.first + 1, group * size]);
        // By address, since other tasks may be writing the tensor.
        let bytes = tensor.dtype().size();
        Region::new((tensor.address() + start * bytes) as *const u8, [shape[0], shape[1] * bytes], heads * size * bytes)
    }

    /// The positions of the keys that any of the queries sees, tile by tile.
    pub fn key_tiles(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        // bf16 kernels add keys in groups, which must be the same whichever block a query is in.
        let start = (self.first + 1).saturating_sub(self.attention.window) / EDGE * EDGE;
        let end = (self.last + 1).saturating_add(self.attention.lookahead()).min(self.key_count);
        (start / KEYS..end.div_ceil(KEYS)).map(move |tile| start.max(tile * KEYS)..end.min((tile + 1) * KEYS))
    }

    /// Copies the block's rows of `tensor`, times `scale`, to `rows`. It has a row for each lane, and the spare ones zeros.
    pub fn gather<'b>(&self, tensor: &Tensor, scale: f32, rows: &'b mut [f32]) -> Matrix<'b> {
        let Width { size, padded } = Width::of(tensor);
        let all = &Matrix::new(Values::of(tensor), 0, [tensor.len() / size, size], size);
        with_lines!(all, lines => dispatch!(self.isa, V => {
            for (&row, values) in self.rows().iter().zip(rows.chunks_exact_mut(padded)) {
                for (index, chunk) in values.chunks_exact_mut(V::LANES).enumerate() {
                    let offset = index * V::LANES;
                    (if offset < size { lines.vector::<V>(row, offset) * V::splat(scale) } else { V::zero() }).store(chunk);
                }
            }
        }));
        rows[self.count * padded..self.lanes * padded].fill(0.0);
        Matrix::of_floats(rows, [self.lanes, size], padded)
    }

    /// Writes `columns` [size, QUERIES], times each query's factor, to the block's rows of `tensor`, by way of `rows`.
    ///
    /// # Safety
    /// Nothing else uses those rows of the tensor during the call.
    pub unsafe fn scatter(&self, columns: &mut [f32], factors: &PerQuery, rows: &mut [f32], tensor: &Tensor) {
        let Width { size, padded } = Width::of(tensor);
        self.scale_columns(columns, factors);
        pack(
            self.isa,
            &Matrix::of_floats(columns, [size, self.count], QUERIES).transpose(),
            rows,
            Layout::Rows(padded),
        );
        let rows = self.rows().iter().zip(rows.chunks_exact(padded)).map(|(row, values)| (row * size, &values[..size]));
        // SAFETY: the caller's promise.
        unsafe { write_rows(self.isa, tensor, rows) };
    }

    pub fn scale_columns(&self, columns: &mut [f32], factors: &PerQuery) {
        dispatch!(self.isa, V => for lane in (0..self.lanes).step_by(V::LANES) {
            let factor = V::load(&factors[lane..]);
            for row in columns.chunks_exact_mut(QUERIES) {
                (V::load(&row[lane..]) * factor).store(&mut row[lane..]);
            }
        });
    }

    /// A tile of `k` or `v`, as [keys, size].
    pub fn key_rows<'b>(&self, tensor: &'b Tensor, keys: &Range<usize>) -> Matrix<'b> {
        let (size, key_heads) = (Width::of(tensor).size, self.sizes.key_heads);
        let start = ((self.first_key + keys.start) * key_heads + self.key_head) * size;
        Matrix::new(Values::of(tensor), start, [keys.len(), size], key_heads * size)
    }

    /// Like [`Self::key_rows`], but from a cache it comes by way of `buffer`. `next` is the tile that will be read next.
    pub fn tile<'b>(
        &self,
        own: (&'b Tensor, &Range<usize>),
        next: (&Tensor, &Range<usize>),
        buffer: &'b mut [f32],
    ) -> Matrix<'b> {
        let Some(all) = self.attention.cache_rows else { return self.key_rows(own.0, own.1) };
        let (head, rows) = (self.key_head, &read::<i32>(all)[self.first_key..]);
        let next = Rows { cache: next.0, head, rows: &rows[next.1.clone()] };
        Rows { cache: own.0, head, rows: &rows[own.1.clone()] }.gather(next, buffer)
    }

    /// Turns the products [keys, QUERIES] into scores.
    pub fn scale_and_cap(&self, keys: &Range<usize>, scores: &mut [f32]) {
        let (scale, cap) = (self.score_scale, self.attention.softcap);
        if scale == 1.0 && cap.is_none() {
            return;
        }
        dispatch!(self.isa, V => for row in scores.chunks_exact_mut(QUERIES).take(keys.len()) {
            for scores in row[..self.lanes].chunks_exact_mut(V::LANES) {
                match cap {
                    Some(cap) => (V::load(scores) * V::splat(scale / cap)).tanh() * V::splat(cap),
                    None => V::load(scores) * V::splat(scale),
                }
                .store(scores);
            }
        });
    }

    /// Sets the scores [keys, QUERIES] of the keys that a query does not see to minus infinity.
    #[inline(always)]
    pub fn mask<V: Vector>(&self, keys: &Range<usize>, scores: &mut [f32]) {
        let (window, lookahead) = (self.attention.window, self.attention.lookahead());
        let hidden = V::splat(f32::NEG_INFINITY);
        for (key, scores) in keys.clone().zip(scores.chunks_exact_mut(QUERIES)) {
            // The positions that see this key.
            let (start, end) = (key.saturating_sub(lookahead), key.saturating_add(window));
            if start <= self.first && self.last < end {
                continue;
            }
            let (from, to) =
                (V::splat(start.saturating_sub(self.first) as f32), V::splat(end.saturating_sub(self.first) as f32));
            for lane in (0..self.lanes).step_by(V::LANES) {
                let distance = V::load(&self.distances[lane..]);
                let in_window = V::select(distance.lt(to), V::load(&scores[lane..]), hidden);
                V::select(distance.ge(from), in_window, hidden).store(&mut scores[lane..]);
            }
        }
    }

    /// Dropout's factors as [keys, QUERIES], if there is dropout. `buffer` holds two tiles.
    pub fn keep_factors<'b>(&self, keys: &Range<usize>, buffer: &'b mut [f32]) -> Option<&'b [f32]> {
        let dropout = self.attention.dropout.as_ref()?;
        let (row_keys, heads) = (read::<u64>(dropout.row_keys), self.sizes.heads);
        let (by_query, by_key) = buffer.split_at_mut(TILE);
        for (&row, factors) in self.rows().iter().zip(by_query.chunks_exact_mut(KEYS)) {
            let stream = Stream::new(dropout.key, row_keys[row / heads], (row % heads) as u32);
            keep_factors(self.isa, dropout.rate, stream, keys.start as u32, factors);
        }
        by_query[self.count * KEYS..self.lanes * KEYS].fill(0.0);
        let factors = Matrix::of_floats(by_query, [self.lanes, keys.len()], KEYS);
        pack(self.isa, &factors.transpose(), by_key, Layout::Rows(QUERIES));
        Some(by_key)
    }
}
