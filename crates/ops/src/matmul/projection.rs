//! What the losses at a model's head share: they form the logits of the rows that count a chunk at a time, and turn
//! each chunk's slopes into the gradients at once.

use std::ops::Range;

use shardline_core::gemm::{Factor, Part};
use shardline_core::{DType, Result, Tensor, check, ensure};

use super::gemm::{MatmulOut, Request};
use crate::general::storage::{cast, full};
use crate::layers::embedding::EmbeddingKernels;
use crate::support::{check_operand, check_same_floats, check_softcap};

/// Fewer rows would share too little of each pass over the weight.
const LEAST_CHUNK_ROWS: usize = 256;

/// The most f32 logits, and the most rows of them, that a device forms at once.
pub(crate) struct LogitChunk {
    pub logits: usize,
    pub rows: usize,
}

pub(crate) trait ProjectionKernels {
    fn logit_chunk(&self) -> LogitChunk;

    /// Where a row kernel puts the gradient of `logits`: in their own place, or in a tensor of the type of the matrices
    /// that it will be multiplied by.
    fn place_for_slopes(&self, logits: &Tensor, factor_type: DType) -> Result<Tensor>;
}

/// Logits as the product `hidden · weightᵀ`.
pub struct Projection {
    /// `[tokens, width]`.
    pub hidden: Tensor,
    /// `[classes, width]`.
    pub weight: Tensor,
    /// Turns a logit z into `softcap · tanh(z / softcap)`.
    pub softcap: Option<f32>,
}

#[derive(Default)]
pub struct WantedGradients {
    pub hidden: bool,
    pub weight: bool,
    /// An f32 tensor to add the weight's gradient to, which is then not returned.
    pub add_weight_to: Option<Tensor>,
}

/// All in f32.
pub struct HeadLoss {
    /// `[tokens]`, with zero for those ignored.
    pub losses: Tensor,
    pub sum: Tensor,
    /// The tokens that are not ignored.
    pub count: usize,
    pub hidden_gradient: Option<Tensor>,
    pub weight_gradient: Option<Tensor>,
}

impl Projection {
    /// Returns the tokens and the classes.
    pub(super) fn check(&self, op: &str) -> Result<[usize; 2]> {
        let Self { hidden, weight, softcap } = self;
        let [tokens, width] = check::dims(op, "hidden", hidden, "[tokens, width]")?;
        let [classes, weight_width] = check::dims(op, "weight", weight, "[vocabulary, width]")?;
        ensure!(width == weight_width, Shape, "{op}: hidden {hidden:?} and weight {weight:?} must have one width");
        check::dtype(op, "hidden", hidden, &DType::COMPUTE)?;
        check_same_floats(op, ("hidden", hidden), &[("weight", weight)])?;
        check::same_device(op, hidden, [weight])?;
        check_softcap(op, *softcap)?;
        Ok([tokens, classes])
    }
}

pub(crate) fn check_temperature(op: &str, temperature: f32) -> Result<()> {
    let valid = temperature.is_normal() && temperature > 0.0;
    ensure!(valid, Argument, "{op}: temperature is {temperature}, but must be finite and above 0");
    Ok(())
}

pub(super) fn rows_of(tensor: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    let rest = &tensor.shape()[1..];
    tensor.view(rows.start * rest.iter().product::<usize>(), &[&[rows.len()], rest].concat())
}

fn take_rows(table: &Tensor, rows: &[i64]) -> Result<Tensor> {
    let device = table.device();
    let out = Tensor::empty(device, &[&[rows.len()], &table.shape()[1..]].concat(), table.dtype())?;
    kernel!(device, take_rows(table, &Tensor::from_slice(device, &[rows.len()], rows)?, &out))?;
    Ok(out)
}

/// The rows that are not ignored.
pub(super) struct Targets {
    pub tokens: usize,
    /// Each one's place among all tokens.
    pub rows: Vec<i64>,
}

impl Targets {
    pub fn select(&self, all: &Tensor) -> Result<Tensor> {
        let (first, count) = (self.rows.first().map_or(0, |&row| row as usize), self.rows.len());
        let are_neighbours = self.rows.last().is_none_or(|&last| last as usize + 1 == first + count);
        if are_neighbours { rows_of(all, &(first..first + count)) } else { take_rows(all, &self.rows) }
    }

    /// f32 zeros, with a row for each target, and one more that stands for the ignored rows.
    pub fn zeros(&self, row: &[usize], near: &Tensor) -> Result<Tensor> {
        full(&[&[self.tokens.min(self.rows.len() + 1)], row].concat(), 0.0, DType::F32, near.device())
    }

    /// The inverse of `select`, for a tensor from `zeros`.
    fn spread(&self, chosen: Tensor) -> Result<Tensor> {
        if self.rows.len() == self.tokens {
            return Ok(chosen);
        }
        let mut places = vec![self.rows.len() as i64; self.tokens];
        self.rows.iter().zip(0..).for_each(|(&row, place)| places[row as usize] = place);
        take_rows(&chosen, &places)
    }

    /// Even no targets make one chunk, whose matmuls are the zeros that are due.
    pub fn chunks(&self, near: &Tensor, bytes_per_row: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let (most, count) = (kernel!(near.device(), logit_chunk()), self.rows.len());
        let fitting = most.logits * size_of::<f32>() / bytes_per_row.max(1);
        let chunks = count.div_ceil(fitting.clamp(LEAST_CHUNK_ROWS, most.rows)).max(1);
        (0..chunks).map(move |chunk| chunk * count / chunks..(chunk + 1) * count / chunks)
    }
}

/// `[rows, depth] · [depth, columns]`, where the types may differ.
fn multiply(op: &str, factors: [Factor; 2], [rows, depth, columns]: [usize; 3], out: MatmulOut) -> Result<Tensor> {
    let part = |_| Part { rows, depth, columns, starts: [0; 3] };
    Request { op, factors, bias: None, shape: &[rows, columns], independent: false, count: 1, part: &part }.run(out)
}

/// A projection of the targets' rows onto the first `classes` rows of the weight, with its gradients so far.
pub(super) struct ChunkedProjection<'a> {
    op: &'a str,
    targets: &'a Targets,
    hidden: Tensor,
    weight: Tensor,
    wanted: WantedGradients,
    hidden_gradient: Option<Tensor>,
    weight_gradient: Option<Tensor>,
}

impl<'a> ChunkedProjection<'a> {
    pub fn new(
        op: &'a str,
        Projection { hidden, weight, .. }: &Projection,
        targets: &'a Targets,
        classes: usize,
        wanted: WantedGradients,
    ) -> Result<Self> {
        let weight_gradient = match &wanted.add_weight_to {
            Some(sum) => {
                let sum = sum.view(0, weight.shape())?;
                check_operand(op, "the weight's gradient", &sum, weight, weight.shape(), &[DType::F32])?;
                Some(sum)
            }
            // The matmuls never reach the rows that are left out.
            None if wanted.weight && classes < weight.shape()[0] => {
                Some(full(weight.shape(), 0.0, DType::F32, weight.device())?)
            }
            None => None,
        };
        let hidden_gradient = wanted.hidden.then(|| targets.zeros(&weight.shape()[1..], weight)).transpose()?;
        let (hidden, weight) = (targets.select(hidden)?, rows_of(weight, &(0..classes))?);
        Ok(Self { op, targets, hidden, weight, wanted, hidden_gradient, weight_gradient })
    }

    pub fn wants_gradient(&self) -> bool {
        self.wanted.hidden || self.wanted.weight
    }

    pub fn logits(&self, chunk: &Range<usize>, dtype: DType) -> Result<Tensor> {
        let (hidden, shape) = (rows_of(&self.hidden, chunk)?, self.weight.shape());
        let factors = [Factor::plain(&hidden), Factor::transposed(&self.weight)];
        multiply(self.op, factors, [chunk.len(), shape[1], shape[0]], MatmulOut::new(dtype))
    }

    /// `slopes` is the gradient of the chunk's logits.
    pub fn add_gradients(&mut self, chunk: &Range<usize>, slopes: &Tensor) -> Result<()> {
        let (rows, classes, width) = (chunk.len(), self.weight.shape()[0], self.weight.shape()[1]);
        if let Some(gradient) = &self.hidden_gradient {
            let factors = [Factor::plain(slopes), Factor::plain(&self.weight)];
            multiply(self.op, factors, [rows, classes, width], MatmulOut::add_to(&rows_of(gradient, chunk)?))?;
        }
        if self.wanted.weight {
            let hidden = rows_of(&self.hidden, chunk)?;
            let out = match &self.weight_gradient {
                Some(sum) => MatmulOut::add_to(&rows_of(sum, &(0..classes))?),
                None => MatmulOut::new(DType::F32),
            };
            let factors = [Factor::transposed(slopes), Factor::plain(&hidden)];
            let written = multiply(self.op, factors, [classes, rows, width], out)?;
            self.weight_gradient.get_or_insert(written);
        }
        Ok(())
    }

    /// `losses` came from [`Targets::zeros`].
    pub fn finish(self, losses: Tensor) -> Result<HeadLoss> {
        let count = self.targets.rows.len();
        Ok(HeadLoss {
            sum: sum_in_f64(self.op, &rows_of(&losses, &(0..count))?)?,
            losses: self.targets.spread(losses)?,
            count,
            hidden_gradient: self.hidden_gradient.map(|gradient| self.targets.spread(gradient)).transpose()?,
            weight_gradient: self.weight_gradient.filter(|_| self.wanted.add_weight_to.is_none()),
        })
    }
}

/// The f32 scalar nearest to the sum.
fn sum_in_f64(op: &str, values: &Tensor) -> Result<Tensor> {
    let (wide, ones) = (cast(values, DType::F64)?, full(values.shape(), 1.0, DType::F64, values.device())?);
    let sum = multiply(op, [&wide, &ones].map(Factor::plain), [1, values.len(), 1], MatmulOut::new(DType::F64))?;
    cast(&sum, DType::F32)?.view(0, &[])
}

mod cpu {
    use shardline_core::{DType, Result, Tensor};
    use shardline_cpu::Cpu;

    use super::{LogitChunk, ProjectionKernels};

    impl ProjectionKernels for Cpu {
        fn logit_chunk(&self) -> LogitChunk {
            LogitChunk { logits: 18 << 20, rows: 512 }
        }

        fn place_for_slopes(&self, logits: &Tensor, factor_type: DType) -> Result<Tensor> {
            let narrows = self.kernel_for([factor_type]).is_some();
            if narrows { Tensor::empty(logits.device(), logits.shape(), factor_type) } else { Ok(logits.clone()) }
        }
    }
}

mod cuda {
    use shardline_core::{DType, Result, Tensor};
    use shardline_cuda::Cuda;

    use super::{LogitChunk, ProjectionKernels};

    impl ProjectionKernels for Cuda {
        /// Each chunk reads and writes the weight's whole gradient, so chunks are as large as memory easily allows.
        fn logit_chunk(&self) -> LogitChunk {
            LogitChunk { logits: 256 << 20, rows: 4096 }
        }

        /// A bf16 gradient is multiplied on tensor cores. f16 has too little range for one.
        fn place_for_slopes(&self, logits: &Tensor, factor_type: DType) -> Result<Tensor> {
            let narrows = factor_type == DType::BF16 && logits.dtype() != factor_type;
            if narrows { self.empty(logits.shape(), factor_type) } else { Ok(logits.clone()) }
        }
    }
}
