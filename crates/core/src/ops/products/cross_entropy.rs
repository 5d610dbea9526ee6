//! The output projection and its cross-entropy, a chunk of rows at a time. It is composed of matrix products and one
//! kernel for rows of logits.

use std::ops::Range;

use super::batch::{Destination, Factor, Part, Request, check_same_floats};
use crate::ops::general::{cast, copy_into, full};
use crate::{DType, Result, Tensor, check, ensure};

const OP: &str = "linearCrossEntropy";

/// Fewer rows would share too little of each pass over the weight.
const LEAST_CHUNK_ROWS: usize = 128;

/// The most logits, and the most rows of them, that a device forms at once.
pub struct LogitChunk {
    pub logits: usize,
    pub rows: usize,
}

/// What the row kernel is given.
pub struct LogitRows<'a> {
    /// f32 `[rows, classes]`. The kernel overwrites it.
    pub logits: &'a Tensor,
    /// i64 `[rows]`, all of them classes.
    pub labels: &'a Tensor,
    pub smoothing: f64,
    /// f32 `[rows]`, written.
    pub losses: &'a Tensor,
    /// f32 `[rows]`. With these, the kernel forms the gradient of the weighted sum of the losses.
    pub gradient_weights: Option<&'a Tensor>,
    /// The type of the matrices that the gradient will be multiplied by.
    pub factor_type: DType,
}

pub struct LinearCrossEntropy<'a> {
    /// `[tokens, width]`.
    pub hidden: &'a Tensor,
    /// `[classes, width]`.
    pub weight: &'a Tensor,
    /// One for each token.
    pub labels: &'a [f64],
    pub ignore_index: f64,
    pub smoothing: f64,
}

/// Which gradients of the weighted sum of the losses to compute.
#[derive(Default)]
pub struct WantedGradients<'a> {
    /// f32 `[tokens]`; by default ones.
    pub loss_weights: Option<&'a Tensor>,
    pub hidden: bool,
    pub weight: bool,
    /// An f32 tensor to add the weight's gradient to, in place of making one.
    pub add_weight_to: Option<&'a Tensor>,
}

/// All in f32.
pub struct CrossEntropy {
    /// `[tokens]`, with zero for those ignored.
    pub losses: Tensor,
    pub sum: Tensor,
    /// The tokens that are not ignored.
    pub count: usize,
    pub hidden_gradient: Option<Tensor>,
    pub weight_gradient: Option<Tensor>,
}

fn rows_of(tensor: &Tensor, rows: Range<usize>) -> Result<Tensor> {
    let rest = &tensor.shape()[1..];
    tensor.view(rows.start * rest.iter().product::<usize>(), &[&[rows.len()], rest].concat())
}

/// The rows that are not ignored.
struct Targets {
    tokens: usize,
    labels: Vec<i64>,
    /// Each run of neighbouring targets: its rows among all tokens, and among the targets.
    runs: Vec<[Range<usize>; 2]>,
}

impl Targets {
    fn select(&self, all: &Tensor) -> Result<Tensor> {
        if let [[among_all, _]] = &self.runs[..] {
            return rows_of(all, among_all.clone());
        }
        let chosen = Tensor::empty(all.device(), &[&[self.labels.len()], &all.shape()[1..]].concat(), all.dtype())?;
        for [among_all, among_chosen] in self.runs.iter().cloned() {
            copy_into(&rows_of(&chosen, among_chosen)?, &rows_of(all, among_all)?)?;
        }
        Ok(chosen)
    }

    /// The inverse of `select`, with zeros for the ignored rows.
    fn spread(&self, chosen: Tensor) -> Result<Tensor> {
        if self.labels.len() == self.tokens {
            return Ok(chosen);
        }
        let all = full(chosen.device(), &[&[self.tokens], &chosen.shape()[1..]].concat(), 0.0, chosen.dtype())?;
        for [among_all, among_chosen] in self.runs.iter().cloned() {
            copy_into(&rows_of(&all, among_all)?, &rows_of(&chosen, among_chosen)?)?;
        }
        Ok(all)
    }
}

/// `[rows, depth] · [depth, columns]`, where the types may differ.
fn product(factors: [Factor; 2], [rows, depth, columns]: [usize; 3], destination: Destination) -> Result<Tensor> {
    let part = |_| Part { rows, depth, columns, starts: [0; 3] };
    Request { op: OP, factors, bias: None, shape: &[rows, columns], independent: false, count: 1, part: &part }
        .run(destination)
}

impl LinearCrossEntropy<'_> {
    fn check(&self, wanted: &WantedGradients) -> Result<Targets> {
        let Self { hidden, weight, smoothing, .. } = *self;
        let [tokens, width] = check::dims(OP, "hidden", hidden, "[tokens, width]")?;
        let [classes, weight_width] = check::dims(OP, "weight", weight, "[vocabulary, width]")?;
        ensure!(width == weight_width, Shape, "{OP}: hidden {hidden:?} and weight {weight:?} must have one width");
        check::dtype(OP, "hidden", hidden, &DType::COMPUTE)?;
        check_same_floats(OP, ("hidden", hidden), &[("weight", weight)])?;
        let given = self.labels.len();
        ensure!(given == tokens, Shape, "{OP}: there are {given} labels for {hidden:?}; give one for each row");
        let valid = (0.0..=1.0).contains(&smoothing);
        ensure!(valid, Argument, "{OP}: labelSmoothing is {smoothing}, but must be from 0 to 1");
        if let Some(weights) = wanted.loss_weights {
            check::shape(OP, "the losses' gradient", weights, &[tokens])?;
            check::dtype(OP, "the losses' gradient", weights, &[DType::F32])?;
        }
        check::same_device(OP, hidden, [weight].into_iter().chain(wanted.loss_weights))?;

        let (mut labels, mut runs) = (Vec::new(), Vec::<[Range<usize>; 2]>::new());
        for (row, &label) in self.labels.iter().enumerate().filter(|&(_, &label)| label != self.ignore_index) {
            ensure!(
                (0.0..classes as f64).contains(&label) && label.fract() == 0.0,
                Index,
                "{OP}: label {label} of row {row} is neither a token id below {classes} nor the ignore index {}",
                self.ignore_index
            );
            match runs.last_mut() {
                Some(run) if run[0].end == row => run.iter_mut().for_each(|rows| rows.end += 1),
                _ => runs.push([row..row + 1, labels.len()..labels.len() + 1]),
            }
            labels.push(label as i64);
        }
        Ok(Targets { tokens, labels, runs })
    }

    pub fn compute(&self, wanted: &WantedGradients) -> Result<CrossEntropy> {
        const FRESH: Destination = Destination::New(DType::F32);
        let targets = self.check(wanted)?;
        let (device, count, weight) = (self.hidden.device(), targets.labels.len(), self.weight);
        let (classes, width) = (weight.shape()[0], weight.shape()[1]);
        let (hidden, labels) = (targets.select(self.hidden)?, Tensor::from_slice(device, &[count], &targets.labels)?);
        let losses = Tensor::empty(device, &[count], DType::F32)?;
        let loss_weights = match wanted.loss_weights {
            Some(weights) => targets.select(weights)?,
            None => full(device, &[count], 1.0, DType::F32)?,
        };
        let hidden_gradient = wanted.hidden.then(|| Tensor::empty(device, &[count, width], DType::F32)).transpose()?;
        let mut weight_gradient = wanted.add_weight_to.filter(|_| wanted.weight).cloned();

        // Even no targets make one chunk, whose products are the zeros that are due.
        let most = device.logit_chunk();
        let chunks = count.div_ceil((most.logits / classes.max(1)).clamp(LEAST_CHUNK_ROWS, most.rows)).max(1);
        for chunk in 0..chunks {
            let part = |tensor| rows_of(tensor, chunk * count / chunks..(chunk + 1) * count / chunks);
            let (hidden, weights) = (part(&hidden)?, part(&loss_weights)?);
            let rows = hidden.shape()[0];
            let logits = product([Factor::plain(&hidden), Factor::transposed(weight)], [rows, width, classes], FRESH)?;
            let slopes = device.cross_entropy(&LogitRows {
                logits: &logits,
                labels: &part(&labels)?,
                smoothing: self.smoothing,
                losses: &part(&losses)?,
                gradient_weights: (wanted.hidden || wanted.weight).then_some(&weights),
                factor_type: weight.dtype(),
            })?;
            if let Some(gradient) = &hidden_gradient {
                let factors = [Factor::plain(&slopes), Factor::plain(weight)];
                copy_into(&part(gradient)?, &product(factors, [rows, classes, width], FRESH)?)?;
            }
            if wanted.weight {
                let factors = [Factor::transposed(&slopes), Factor::plain(&hidden)];
                let destination = weight_gradient.as_ref().map_or(FRESH, Destination::AddTo);
                weight_gradient = Some(product(factors, [classes, rows, width], destination)?);
            }
        }
        Ok(CrossEntropy {
            sum: sum_in_f64(&losses)?,
            losses: targets.spread(losses)?,
            count,
            hidden_gradient: hidden_gradient.map(|gradient| targets.spread(gradient)).transpose()?,
            weight_gradient,
        })
    }
}

/// The f32 scalar nearest to the sum.
fn sum_in_f64(values: &Tensor) -> Result<Tensor> {
    let (wide, ones) = (cast(values, DType::F64)?, full(values.device(), values.shape(), 1.0, DType::F64)?);
    let sum = product([&wide, &ones].map(Factor::plain), [1, values.len(), 1], Destination::New(DType::F64))?;
    cast(&sum, DType::F32)?.view(0, &[])
}
