//! Attention over packed documents of any lengths.

mod cpu;
mod cuda;
pub mod flash;

use shardline_core::random::Dropout;
use shardline_core::{DType, DeviceRef, Result, Tensor, check, ensure};

use crate::general::indexing::check_indices;
use crate::support::{check_boundaries, check_operand, check_same_floats, check_softcap, input_dims};

const OP: &str = "attention";

pub struct Attention<'a> {
    /// `[tokens, heads, size]`.
    pub q: &'a Tensor,
    /// `[keys, key-value heads, size]`.
    pub k: &'a Tensor,
    /// `[keys, key-value heads, value size]`.
    pub v: &'a Tensor,
    /// Where each document's queries start, and then their number.
    pub boundaries: &'a [usize],
    /// The same for the keys. A document's queries are its last positions.
    pub key_boundaries: &'a [usize],
    /// i32 `[keys]`: each key's row in `k` and `v`, if those are a cache. Only the forward pass takes it.
    pub cache_rows: Option<&'a Tensor>,
    pub scale: f32,
    /// Turns a scaled score s into `softcap · tanh(s / softcap)`.
    pub softcap: Option<f32>,
    pub causal: bool,
    /// A query sees the positions that are less than this far from its own. `usize::MAX` is no limit.
    pub window: usize,
    pub dropout: Option<AttentionDropout<'a>>,
}

/// A probability's mask comes from its query's row key, with the head as sub-stream and the key's position as column.
pub struct AttentionDropout<'a> {
    pub rate: Dropout,
    pub key: u64,
    /// i64 `[tokens]`.
    pub row_keys: &'a Tensor,
}

/// What the backward kernel reads besides the [`Attention`], and the three gradients that it writes.
pub struct AttentionGradients<'a> {
    pub out: &'a Tensor,
    pub log_sums: &'a Tensor,
    pub dout: &'a Tensor,
    pub dlog_sums: Option<&'a Tensor>,
    pub dq: &'a Tensor,
    pub dk: &'a Tensor,
    pub dv: &'a Tensor,
}

pub(crate) trait AttentionKernels {
    /// `log_sums` is f32 `[tokens, heads]`: the logarithm of each softmax's denominator.
    fn attention(&self, attention: &Attention, out: &Tensor, log_sums: &Tensor) -> Result<()>;

    /// Writes every element of the three gradients.
    fn attention_backward(&self, attention: &Attention, gradients: &AttentionGradients) -> Result<()>;

    fn store_in_cache(&self, cache: &Tensor, rows: &Tensor, x: &Tensor) -> Result<()>;
}

impl Attention<'_> {
    /// How many positions after its own a query sees.
    pub fn lookahead(&self) -> usize {
        if self.causal { 0 } else { self.window - 1 }
    }

    fn out_shape(&self) -> [usize; 3] {
        [self.q.shape()[0], self.q.shape()[1], self.v.shape()[2]]
    }

    fn check(&self) -> Result<DeviceRef> {
        let Self { q, k, v, scale, .. } = *self;
        let [tokens, heads, size] = check::dims(OP, "q", q, "[tokens, heads, size]")?;
        let [keys, key_heads, key_size] = check::dims(OP, "k", k, "[keys, key-value heads, size]")?;
        let [_, _, value_size] = check::dims(OP, "v", v, "[keys, key-value heads, value size]")?;
        check::shape(OP, "v", v, &[keys, key_heads, value_size])?;
        check::dtype(OP, "q", q, &DType::COMPUTE)?;
        check_same_floats(OP, ("q", q), &[("k", k), ("v", v)])?;
        ensure!(size == key_size && size > 0, Shape, "{OP}: q {q:?} and k {k:?} must have one head size, above 0");
        ensure!(value_size > 0, Shape, "{OP}: v {v:?} must have a head size above 0");
        let grouped = heads > 0 && heads.is_multiple_of(key_heads);
        ensure!(grouped, Shape, "{OP}: the heads of q {q:?} must be a positive multiple of those of k {k:?}");
        ensure!(scale.is_finite(), Argument, "{OP}: scale is {scale}, but must be finite");
        check_softcap(OP, self.softcap)?;
        ensure!(self.window > 0, Argument, "{OP}: window is 0, but must be at least 1, as a query sees itself");
        if let Some(rows) = self.cache_rows {
            check_operand(OP, "cacheRows", rows, q, &[rows.len()], &[DType::I32])?;
            check_indices(OP, "the cache's row", rows, keys)?;
        }
        self.check_documents()?;
        let row_keys = self.dropout.as_ref().map(|dropout| dropout.row_keys);
        if let Some(row_keys) = row_keys {
            check::dtype(OP, "rowKeys", row_keys, &[DType::I64])?;
            check::shape(OP, "rowKeys", row_keys, &[tokens])?;
        }
        check::same_device(OP, q, [k, v].into_iter().chain(row_keys))
    }

    fn check_documents(&self) -> Result<()> {
        check_boundaries(OP, "boundaries", self.boundaries, self.q)?;
        check_boundaries(
            OP,
            "keyBoundaries (by default, boundaries)",
            self.key_boundaries,
            self.cache_rows.unwrap_or(self.k),
        )?;
        let (given, expected) = (self.key_boundaries.len(), self.boundaries.len());
        ensure!(given == expected, Argument, "{OP}: keyBoundaries has {given} entries, but boundaries has {expected}");
        if !self.causal && self.window == usize::MAX {
            return Ok(());
        }
        for (document, (queries, keys)) in self.boundaries.windows(2).zip(self.key_boundaries.windows(2)).enumerate() {
            let (queries, keys) = (queries[1] - queries[0], keys[1] - keys[0]);
            ensure!(
                queries <= keys,
                Argument,
                "{OP}: document {document} has {queries} queries but only {keys} keys; \
                 that needs `causal: false` and no window, as queries are otherwise the last of the keys' positions"
            );
        }
        Ok(())
    }

    /// Returns the output, and the logarithm of each softmax's denominator. A query without keys gets 0 and -∞.
    pub fn forward(&self) -> Result<[Tensor; 2]> {
        let device = self.check()?;
        let out = Tensor::empty(device, &self.out_shape(), self.q.dtype())?;
        let log_sums = Tensor::empty(device, &self.q.shape()[..2], DType::F32)?;
        if !out.is_empty() {
            kernel!(device, attention(self, &out, &log_sums))?;
        }
        Ok([out, log_sums])
    }

    /// Returns the gradients of `q`, `k` and `v`.
    pub fn backward(
        &self,
        out: &Tensor,
        log_sums: &Tensor,
        dout: &Tensor,
        dlog_sums: Option<&Tensor>,
    ) -> Result<[Tensor; 3]> {
        ensure!(self.cache_rows.is_none(), Argument, "{OP}: keys in a cache have no gradient");
        let device = self.check()?;
        check::same_device(OP, self.q, [out, log_sums, dout].into_iter().chain(dlog_sums))?;
        for (name, tensor) in [("the output", out), ("the output's gradient", dout)] {
            check::shape(OP, name, tensor, &self.out_shape())?;
            check::dtype(OP, name, tensor, &[self.q.dtype()])?;
        }
        for (name, tensor) in [("logSums", log_sums)].into_iter().chain(dlog_sums.map(|d| ("logSums' gradient", d))) {
            check::shape(OP, name, tensor, &self.q.shape()[..2])?;
            check::dtype(OP, name, tensor, &[DType::F32])?;
        }
        let like = |tensor: &Tensor| Tensor::empty(device, tensor.shape(), tensor.dtype());
        let [dq, dk, dv] = [like(self.q)?, like(self.k)?, like(self.v)?];
        if !dq.is_empty() || !dk.is_empty() {
            let gradients = AttentionGradients { out, log_sums, dout, dlog_sums, dq: &dq, dk: &dk, dv: &dv };
            kernel!(device, attention_backward(self, &gradients))?;
        }
        Ok([dq, dk, dv])
    }
}

/// An [`Attention`] that owns its tensors, as JavaScript gives it.
pub struct AttentionCall {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub boundaries: Vec<usize>,
    pub key_boundaries: Vec<usize>,
    pub cache_rows: Option<Tensor>,
    pub scale: f32,
    pub softcap: Option<f32>,
    pub causal: bool,
    pub window: Option<usize>,
    pub dropout: Option<AttentionDropoutCall>,
}

pub struct AttentionDropoutCall {
    pub probability: f64,
    pub key: u64,
    pub row_keys: Tensor,
}

impl AttentionCall {
    fn borrowed(&self) -> Result<Attention<'_>> {
        let &Self { ref q, ref k, ref v, ref boundaries, ref key_boundaries, scale, softcap, causal, .. } = self;
        let dropout = self.dropout.as_ref().map(|&AttentionDropoutCall { probability, key, ref row_keys }| {
            Dropout::new(OP, probability).map(|rate| AttentionDropout { rate, key, row_keys })
        });
        let (window, dropout) = (self.window.unwrap_or(usize::MAX), dropout.transpose()?);
        let cache_rows = self.cache_rows.as_ref();
        Ok(Attention { q, k, v, boundaries, key_boundaries, cache_rows, scale, softcap, causal, window, dropout })
    }
}

pub struct Attended {
    pub out: Tensor,
    pub log_sums: Tensor,
}

pub fn attention(call: AttentionCall) -> Result<Attended> {
    call.borrowed()?.forward().map(|[out, log_sums]| Attended { out, log_sums })
}

/// Returns the gradients of `q`, `k` and `v`.
pub fn attention_backward(
    call: AttentionCall,
    out: &Tensor,
    log_sums: &Tensor,
    dout: &Tensor,
    dlog_sums: Option<&Tensor>,
) -> Result<Vec<Tensor>> {
    call.borrowed()?.backward(out, log_sums, dout, dlog_sums).map(Vec::from)
}

/// Overwrites these different `rows` of `cache [rows, heads, size]` with those of `x`.
pub fn store_in_cache(cache: &Tensor, rows: &Tensor, x: &Tensor) -> Result<()> {
    const OP: &str = "storeInCache";
    let [room, heads, size] = input_dims(OP, "the cache", cache, "[rows, heads, size]")?;
    check_operand(OP, "rows", rows, cache, &[rows.len()], &[DType::I32])?;
    check_operand(OP, "x", x, cache, &[rows.len(), heads, size], &[cache.dtype()])?;
    check_indices(OP, "row", rows, room)?;
    check::disjoint(OP, cache, [x])?;
    if !x.is_empty() {
        kernel!(cache.device(), store_in_cache(cache, rows, x))?;
    }
    Ok(())
}
