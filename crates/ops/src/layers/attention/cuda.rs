use std::cmp::Reverse;

use shardline_core::random::Dropout;
use shardline_core::{DType, Result, Tensor, ensure};
use shardline_cuda::Cuda;
use shardline_cuda::launch::{Array, Grid, PACK, array, launch, pointer, unit_of};
use shardline_cuda::trials::Kernel;

use super::flash::{Card, Form, Layout, Pass};
use super::{AttentionGradients, AttentionKernels};
use crate::trials::attention::JOB;

/// The rows of a tile of the general kernels.
const GENERAL_ROWS: usize = 64;
/// The kernels add up to three such lengths in an i32.
const LONGEST: usize = 1 << 29;

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Tile {
    query_start: usize,
    key_start: usize,
    queries: u32,
    keys: u32,
    first: u32,
    unused: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Attention {
    inputs: [Array; 3],
    tiles: usize,
    cache_rows: usize,
    streams: usize,
    dropout: Dropout,
    heads: u32,
    key_heads: u32,
    size: u32,
    window: u32,
    scale: f32,
    value_size: u32,
    lookahead: u32,
    softcap: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Gradients {
    arrays: [Array; 5],
    log_sums: [usize; 2],
    statistics: usize,
    tokens: usize,
}

/// A pass that is ready to launch.
struct Plan {
    kernel: String,
    grid: Grid,
    attention: Attention,
    /// What `attention` points to.
    _tiles: Tensor,
}

/// What the launches of one call share.
struct Call<'a> {
    cuda: &'a Cuda,
    request: &'a super::Attention<'a>,
    /// None for the general kernels.
    flash: Option<(Form, Card)>,
    streams: Option<Tensor>,
}

impl<'a> Call<'a> {
    fn new(cuda: &'a Cuda, request: &'a super::Attention<'a>) -> Result<Self> {
        let super::Attention { q, k, v, causal, softcap, cache_rows, ref dropout, .. } = *request;
        let (rows, heads, sizes) = (q.shape()[0] * q.shape()[1], q.shape()[1], [q.shape()[2], v.shape()[2]]);
        for tensor in [q, k, v] {
            let fits = tensor.shape()[0].max(heads * tensor.shape()[2]) < LONGEST;
            ensure!(fits, Shape, "attention: {tensor:?} is too large; use a smaller microbatch");
        }
        let (dtype, caps, drops) = (q.dtype(), softcap.is_some(), dropout.is_some());
        let form = Form { dtype, causal, caps, drops, cached: cache_rows.is_some(), ..Form::plain(sizes) };
        // A stand-in for a cache would be a copy of all of it.
        let is_readable = !form.cached || (form.sizes == sizes && unit_of([k.address(), v.address()]) == 16);
        let kernel = if Form::fits(dtype, sizes) && is_readable {
            cuda.kernel_for_variant(&JOB, &form.to_string())?
        } else {
            Kernel::General
        };
        let card = Card { wgmma: kernel == Kernel::Wgmma, shared_limit: cuda.shared_limit };
        let stream_table = |dropout: &super::AttentionDropout| {
            let (streams, kernel) = (cuda.empty(&[rows], DType::I64)?, "random/head_streams");
            let (grid, row_keys) = (Grid::threads(rows), pointer(dropout.row_keys));
            launch!(cuda, kernel, grid, dropout.key, row_keys, rows, heads, pointer(&streams)).map(|()| streams)
        };
        let streams = dropout.as_ref().map(stream_table).transpose()?;
        Ok(Self { cuda, request, flash: (kernel != Kernel::General).then_some((form, card)), streams })
    }

    /// The flash kernels move 16 bytes at a time. In place of a tensor whose heads do not allow that, they get one with
    /// padded heads.
    fn stand_in(&self, tensor: &Tensor) -> Result<Tensor> {
        let shape = tensor.shape();
        if self.flash.is_none() || unit_of([tensor.address(), 2 * shape[2]]) == 16 {
            return Ok(tensor.clone());
        }
        self.cuda.empty(&[shape[0], shape[1], shape[2].next_multiple_of(PACK)], tensor.dtype())
    }

    /// Copies between a tensor and its stand-in, unless they are the same.
    fn copy(&self, source: &Tensor, target: &Tensor) -> Result<()> {
        if source.address() == target.address() {
            return Ok(());
        }
        let (rows, [from, to]) = (target.shape()[0] * target.shape()[1], [source, target].map(|one| one.shape()[2]));
        let (kernel, grid) = ("attention/attention_resize", Grid::threads(rows * to));
        launch!(self.cuda, kernel, grid, pointer(source), from, pointer(target), to, rows)
    }

    fn input(&self, tensor: &Tensor) -> Result<Tensor> {
        let stand_in = self.stand_in(tensor)?;
        self.copy(tensor, &stand_in).map(|()| stand_in)
    }

    fn inputs(&self) -> Result<[Tensor; 3]> {
        Ok([self.input(self.request.q)?, self.input(self.request.k)?, self.input(self.request.v)?])
    }

    fn tiles(&self, pass: Pass, rows: usize) -> Vec<Tile> {
        let mut tiles = Vec::new();
        for (queries, keys) in self.request.boundaries.windows(2).zip(self.request.key_boundaries.windows(2)) {
            let (query_start, key_start) = (queries[0], keys[0]);
            let (queries, keys) = ((queries[1] - query_start) as u32, (keys[1] - key_start) as u32);
            let firsts = (0..if pass == Pass::Keys { keys } else { queries }).step_by(rows);
            tiles.extend(firsts.map(|first| Tile { query_start, key_start, queries, keys, first, unused: 0 }));
        }
        // The tiles with the most work start first, so that the GPU is not left waiting for one of them.
        tiles.sort_by_key(|tile| Reverse(if pass == Pass::Keys { tile.keys - tile.first } else { tile.first }));
        tiles
    }

    fn plan(&self, pass: Pass, inputs: &[Tensor; 3]) -> Result<Plan> {
        let (request, [q, k, v]) = (self.request, inputs.each_ref().map(Tensor::shape));
        let layout = self.flash.map(|(form, card)| Layout::new(form, pass, card));
        let tiles = self.tiles(pass, layout.as_ref().map_or(GENERAL_ROWS, |layout| layout.rows));
        let (table, blocks) = (self.cuda.table(&tiles)?, tiles.len() * if pass == Pass::Keys { k[1] } else { q[1] });
        let attention = Attention {
            inputs: inputs.each_ref().map(array),
            tiles: pointer(&table),
            cache_rows: pointer(request.cache_rows),
            streams: pointer(self.streams.as_ref()),
            dropout: request.dropout.as_ref().map(|dropout| dropout.rate).unwrap_or_default(),
            heads: q[1] as u32,
            key_heads: k[1] as u32,
            size: q[2] as u32,
            window: request.window.min(LONGEST) as u32,
            scale: request.scale,
            value_size: v[2] as u32,
            lookahead: request.lookahead().min(LONGEST) as u32,
            softcap: request.softcap.unwrap_or(0.0),
        };
        let (kernel, grid) = match layout {
            Some(layout) => (layout.kernel(), layout.grid(blocks)),
            None => self.general(pass, blocks, q[2] + v[2]),
        };
        Ok(Plan { kernel, grid, attention, _tiles: table })
    }

    /// A warp for each row of each tile, with 32 weights and `columns` sums.
    fn general(&self, pass: Pass, blocks: usize, columns: usize) -> (String, Grid) {
        let kernel = match pass {
            Pass::Forward => "attention/attention_forward",
            Pass::Queries => "attention/attention_queries",
            Pass::Keys => "attention/attention_keys",
        };
        let spans = self.request.boundaries.windows(2).chain(self.request.key_boundaries.windows(2));
        let longest = spans.map(|span| span[1] - span[0]).max().unwrap_or(0);
        (kernel.into(), Grid { blocks: [blocks, GENERAL_ROWS.min(longest)], threads: 32, shared: 4 * (32 + columns) })
    }
}

impl AttentionKernels for Cuda {
    fn attention(&self, request: &super::Attention, out: &Tensor, log_sums: &Tensor) -> Result<()> {
        let call = Call::new(self, request)?;
        let (inputs, written) = (call.inputs()?, call.stand_in(out)?);
        let Plan { kernel, grid, attention, _tiles } = call.plan(Pass::Forward, &inputs)?;
        launch!(self, kernel, grid, attention, array(&written), pointer(log_sums))?;
        call.copy(&written, out)
    }

    fn attention_backward(&self, request: &super::Attention, gradients: &AttentionGradients) -> Result<()> {
        let &AttentionGradients { out, log_sums, dout, dlog_sums, dq, dk, dv } = gradients;
        let (call, [tokens, heads, _]) = (Call::new(self, request)?, request.out_shape());
        let statistics = self.empty(&[heads, tokens, 2], DType::F32)?;
        let (inputs, out, dout) = (call.inputs()?, call.input(out)?, call.input(dout)?);
        let written = [call.stand_in(dq)?, call.stand_in(dk)?, call.stand_in(dv)?];
        for pass in [Pass::Queries, Pass::Keys] {
            let Plan { kernel, grid, attention, _tiles } = call.plan(pass, &inputs)?;
            let [dq, dk, dv] = written.each_ref().map(Some);
            let (arrays, log_sums) = match pass {
                Pass::Keys => ([None, Some(&dout), None, dk, dv], [None, None]),
                _ => ([Some(&out), Some(&dout), dq, None, None], [Some(log_sums), dlog_sums]),
            };
            let (arrays, log_sums, statistics) = (arrays.map(array), log_sums.map(pointer), pointer(&statistics));
            launch!(self, kernel, grid, attention, Gradients { arrays, log_sums, statistics, tokens })?;
        }
        written.iter().zip([dq, dk, dv]).try_for_each(|(written, gradient)| call.copy(written, gradient))
    }

    fn store_in_cache(&self, cache: &Tensor, rows: &Tensor, x: &Tensor) -> Result<()> {
        let (kernel, width) = ("attention/attention_store", x.len() / rows.len());
        launch!(self, kernel, Grid::threads(x.len()), array(x), x.len(), width, pointer(rows), array(cache))
    }
}
