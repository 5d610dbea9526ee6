//! Times the matmuls of a training step, and the fused ops built on them.
//!
//! `cargo run --release --example matmul -- [threads] [f32|bf16] [instruction set or bf16 kernel] [parts of names, with commas]`

use std::time::{Duration, Instant};

use shardline_core::random::Stream;
use shardline_core::{DType, Result, Tensor};
use shardline_cpu::gemm::bf16::Kernel;
use shardline_cpu::{Cpu, Isa};
use shardline_ops::general::storage::cast;
use shardline_ops::layers::attention::Attention;
use shardline_ops::matmul::cross_entropy::{CrossEntropyCall, linear_cross_entropy};
use shardline_ops::matmul::dense::{linear, matmul};
use shardline_ops::matmul::gemm::MatmulOut;
use shardline_ops::matmul::grouped::{RowGroups, grouped_linear, grouped_weight_gradient};
use shardline_ops::matmul::projection::{Projection, WantedGradients};

const TIME_PER_CASE: Duration = Duration::from_millis(80);
/// A model's weights do not fit in a cache, so each call takes the next of copies that have this many elements in all.
const WEIGHT_ELEMENTS: usize = 24 << 20;

struct Bench {
    cpu: &'static Cpu,
    dtype: DType,
    filter: String,
    /// Operations a second.
    limit: f64,
}

impl Bench {
    fn random(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let (stream, count) = (Stream::new(1, 0, 0), shape.iter().product::<usize>() as u32);
        let values: Vec<_> = (0..count).map(|index| stream.uniform(index) - 0.5).collect();
        cast(&Tensor::from_slice(self.cpu, shape, &values)?, dtype)
    }

    fn copies(&self, shape: &[usize], dtype: DType) -> Result<Vec<Tensor>> {
        let first = self.random(shape, dtype)?;
        (0..WEIGHT_ELEMENTS.div_ceil(first.len())).map(|_| cast(&first, dtype)).collect()
    }

    /// Starts a line of results, unless the filter leaves it out.
    fn line(&self, name: String) -> bool {
        let wanted = self.filter.split(',').any(|part| name.contains(part));
        if wanted {
            print!("\n{name:<36}");
        }
        wanted
    }

    /// A single thread is timed by its own clock, which leaves out what other programs take of its core.
    fn seconds(&self) -> f64 {
        let clock = if self.cpu.pool().threads() == 1 { libc::CLOCK_THREAD_CPUTIME_ID } else { libc::CLOCK_MONOTONIC };
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call only writes `time`.
        unsafe { libc::clock_gettime(clock, &mut time) };
        time.tv_sec as f64 + 1e-9 * time.tv_nsec as f64
    }

    /// Prints the median call's share of the limit.
    fn time<T>(&self, name: &str, multiply_adds: usize, mut call: impl FnMut(usize) -> Result<T>) -> Result<()> {
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.len() < 3 || began.elapsed() < TIME_PER_CASE {
            let start = self.seconds();
            call(times.len())?;
            times.push(self.seconds() - start);
        }
        times.sort_by(f64::total_cmp);
        print!("{name:>10} {:5.2}", 200.0 * multiply_adds as f64 / times[times.len() / 2] / self.limit);
        Ok(())
    }

    fn linear(&self, [tokens, inputs, outputs]: [usize; 3]) -> Result<()> {
        let dtype = self.dtype;
        if !self.line(format!("linear {tokens} x {inputs} -> {outputs}")) {
            return Ok(());
        }
        let (x, dy) = (self.random(&[tokens, inputs], dtype)?, self.random(&[tokens, outputs], dtype)?);
        let (weights, sums) = (self.copies(&[outputs, inputs], dtype)?, self.copies(&[outputs, inputs], DType::F32)?);
        let (work, weight) = (tokens * inputs * outputs, |round: usize| &weights[round % weights.len()]);
        self.time("forward", work, |round| linear(&x, weight(round), true, None))?;
        self.time("dx", work, |round| matmul(&dy, false, weight(round), false, MatmulOut::new(dtype)))?;
        let sum = |round: usize| MatmulOut::add_to(&sums[round % sums.len()]);
        self.time("dW", work, |round| matmul(&dy, true, &x, false, sum(round)))
    }

    fn experts(&self, mean_rows: usize, inputs: usize, outputs: usize) -> Result<()> {
        if !self.line(format!("experts 32 x ~{mean_rows} x {inputs} -> {outputs}")) {
            return Ok(());
        }
        let counts: Vec<_> = (0..32).map(|expert| mean_rows / 2 + expert * 13 % 32 * mean_rows / 31).collect();
        let (rows, shape) = (counts.iter().sum(), [counts.len(), outputs, inputs]);
        let (x, dy) = (self.random(&[rows, inputs], self.dtype)?, self.random(&[rows, outputs], self.dtype)?);
        let (weights, sums) = (self.copies(&shape, self.dtype)?, self.copies(&shape, DType::F32)?);
        let (groups, fresh) = (RowGroups::of(&counts, false), || MatmulOut::new(self.dtype));
        let (work, weight) = (rows * inputs * outputs, |round: usize| &weights[round % weights.len()]);
        self.time("forward", work, |round| grouped_linear(&x, weight(round), true, &groups, fresh()))?;
        self.time("dx", work, |round| grouped_linear(&dy, weight(round), false, &groups, fresh()))?;
        self.time("dW", work, |round| {
            grouped_weight_gradient(&x, &dy, &groups, MatmulOut::add_to(&sums[round % sums.len()]))
        })
    }

    /// Counts only the matmuls under the causal mask: two forward, and five backward.
    fn attention(&self, documents: usize, length: usize, [heads, key_heads, size]: [usize; 3]) -> Result<()> {
        if !self.line(format!("attention {documents} x {length}, {heads}/{key_heads} x {size}")) {
            return Ok(());
        }
        let q = &self.random(&[documents * length, heads, size], self.dtype)?;
        let k = &self.random(&[documents * length, key_heads, size], self.dtype)?;
        let boundaries: &Vec<_> = &(0..=documents).map(|document| document * length).collect();
        let (key_boundaries, window) = (boundaries, usize::MAX);
        let attention = Attention {
            q,
            k,
            v: k,
            boundaries,
            key_boundaries,
            scale: 0.1,
            softcap: None,
            causal: true,
            window,
            dropout: None,
            cache_rows: None,
        };
        let ([out, log_sums], work) = (attention.forward()?, q.len() * (length + 1) / 2);
        self.time("forward", 2 * work, |_| attention.forward())?;
        self.time("backward", 5 * work, |_| attention.backward(&out, &log_sums, q, None))
    }

    fn cross_entropy(&self, [tokens, width, classes]: [usize; 3]) -> Result<()> {
        if !self.line(format!("cross-entropy {tokens} x {width} -> {classes}")) {
            return Ok(());
        }
        let (hidden, weight) =
            (&self.random(&[tokens, width], self.dtype)?, &self.random(&[classes, width], self.dtype)?);
        let call = || CrossEntropyCall {
            projection: Projection { hidden: hidden.clone(), weight: weight.clone(), softcap: None },
            labels: vec![1.0; tokens],
            ignore_index: -1.0,
            label_smoothing: 0.0,
            temperature: 1.0,
            wanted: WantedGradients { hidden: true, weight: true, add_weight_to: None },
            loss_weights: None,
        };
        self.time("all", 3 * tokens * width * classes, |_| linear_cross_entropy(call()))
    }
}

fn main() -> Result<()> {
    let argument = |index: usize| std::env::args().nth(index);
    let threads = argument(1).map_or(1, |threads| threads.parse().unwrap_or(0));
    let dtype = if argument(2).as_deref() == Some("bf16") { DType::BF16 } else { DType::F32 };
    let cpu = match (dtype, argument(3).filter(|name| !name.is_empty())) {
        (DType::BF16, Some(kernel)) => Cpu::start_with(Isa::choose(None)?, Kernel::named(&kernel)?, threads),
        (_, isa) => Cpu::start(Isa::choose(isa.as_deref())?, threads),
    }?;
    let limit = cpu.peak_flops(dtype).max(cpu.peak_flops(dtype));
    let bench = Bench { cpu, dtype, filter: argument(4).unwrap_or_default(), limit };
    let kernel = cpu.kernel_for([dtype]).map_or(cpu.isa().name().into(), |kernel| kernel.to_string());
    print!("Percent of the limit of {:.0} GFLOP/s, with {kernel} on {threads} threads", limit / 1e9);
    for tokens in [1024, 128] {
        for [inputs, outputs] in [[576, 576], [576, 192], [576, 1536], [1536, 576]] {
            bench.linear([tokens, inputs, outputs])?;
        }
    }
    for shape in [[342, 576, 49_152], [512, 512, 32_000], [2048, 2048, 8192], [1000, 576, 16], [1000, 16, 576]] {
        bench.linear(shape)?;
    }
    for tokens in [1, 4, 8, 32] {
        bench.linear([tokens, 576, 1536])?;
    }
    for [rows, inputs, outputs] in [[128, 512, 256], [128, 256, 512], [20, 512, 256]] {
        bench.experts(rows, inputs, outputs)?;
    }
    bench.attention(2, 512, [9, 3, 64])?;
    bench.attention(8, 128, [9, 3, 64])?;
    bench.attention(1, 2048, [8, 8, 128])?;
    bench.cross_entropy([1024, 576, 49_152])?;
    bench.cross_entropy([1024, 512, 32_000])?;
    println!();
    Ok(())
}
