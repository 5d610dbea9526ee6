//! The output projection and its cross-entropy, a chunk of rows at a time. It is composed of matmuls and one
//! kernel for rows of logits.

use shardline_core::{DType, Result, Tensor, check, ensure};

use super::projection::{
    ChunkedProjection, HeadLoss, Projection, Targets, WantedGradients, check_temperature, rows_of,
};
use crate::general::indexing::check_indices;
use crate::general::storage::{cast, full};
use crate::support::check_operand;

const OP: &str = "linearCrossEntropy";

/// What the row kernel is given.
pub struct LogitRows<'a> {
    /// `[rows, classes]`, in f32, or on a GPU also in bf16. With a cap or a gradient, the kernel overwrites it.
    pub logits: &'a Tensor,
    /// i64 `[rows]`, all of them classes.
    pub labels: &'a Tensor,
    pub smoothing: f64,
    pub softcap: Option<f32>,
    pub temperature: f32,
    /// f32 `[rows]`, written.
    pub losses: &'a Tensor,
    /// f32 `[rows]`. With these, the kernel forms the gradient of the weighted sum of the losses.
    pub gradient_weights: Option<&'a Tensor>,
    /// The type of the matrices that the gradient will be multiplied by.
    pub factor_type: DType,
}

pub(crate) trait CrossEntropyKernels {
    /// Returns the logits' gradient, if one was asked for: in their own place, or rounded to the factors' type.
    fn cross_entropy(&self, rows: &LogitRows) -> Result<Tensor>;
}

pub struct CrossEntropyCall {
    pub projection: Projection,
    /// One for each token.
    pub labels: Vec<f64>,
    pub ignore_index: f64,
    pub label_smoothing: f64,
    /// Divides the logits, after any cap.
    pub temperature: f32,
    pub wanted: WantedGradients,
    /// f32 `[tokens]`; by default ones. The gradients are those of the sum of the losses times these.
    pub loss_weights: Option<Tensor>,
}

impl CrossEntropyCall {
    /// Returns the targets with their labels.
    fn check(&self) -> Result<(Targets, Vec<i64>)> {
        let [tokens, classes] = self.projection.check(OP)?;
        let (hidden, given, smoothing) = (&self.projection.hidden, self.labels.len(), self.label_smoothing);
        ensure!(given == tokens, Shape, "{OP}: there are {given} labels for {hidden:?}; give one for each row");
        let valid = (0.0..=1.0).contains(&smoothing);
        ensure!(valid, Argument, "{OP}: labelSmoothing is {smoothing}, but must be from 0 to 1");
        check_temperature(OP, self.temperature)?;
        if let Some(weights) = &self.loss_weights {
            check_operand(OP, "the losses' gradient", weights, hidden, &[tokens], &[DType::F32])?;
        }

        let (mut labels, mut rows) = (Vec::new(), Vec::new());
        for (row, &label) in self.labels.iter().enumerate().filter(|&(_, &label)| label != self.ignore_index) {
            ensure!(
                (0.0..classes as f64).contains(&label) && label.fract() == 0.0,
                Index,
                "{OP}: label {label} of row {row} is neither a token id below {classes} nor the ignore index {}",
                self.ignore_index
            );
            rows.push(row as i64);
            labels.push(label as i64);
        }
        Ok((Targets { tokens, rows }, labels))
    }
}

pub fn linear_cross_entropy(call: CrossEntropyCall) -> Result<HeadLoss> {
    let (targets, labels) = call.check()?;
    let (weight, count) = (&call.projection.weight, labels.len());
    let (device, classes) = (weight.device(), weight.shape()[0]);
    let mut projection = ChunkedProjection::new(OP, &call.projection, &targets, classes, call.wanted)?;
    let (labels, losses) = (Tensor::from_slice(device, &[count], &labels)?, targets.zeros(&[], weight)?);
    let loss_weights = match &call.loss_weights {
        Some(weights) => targets.select(weights)?,
        None => full(&[count], 1.0, DType::F32, device)?,
    };
    // On a GPU, memory bounds the passes over the logits. So those of a summed training loss are in bf16, as they are
    // in PyTorch. Evaluation and each row's own loss keep f32.
    let wants_gradient = projection.wants_gradient();
    let rounds = !device.is_host() && weight.dtype() == DType::BF16 && wants_gradient && call.loss_weights.is_none();
    let logit_type = if rounds { DType::BF16 } else { DType::F32 };

    for chunk in targets.chunks(weight, classes * logit_type.size()) {
        let (logits, weights) = (projection.logits(&chunk, logit_type)?, rows_of(&loss_weights, &chunk)?);
        let rows = LogitRows {
            logits: &logits,
            labels: &rows_of(&labels, &chunk)?,
            smoothing: call.label_smoothing,
            softcap: call.projection.softcap,
            temperature: call.temperature,
            losses: &rows_of(&losses, &chunk)?,
            gradient_weights: wants_gradient.then_some(&weights),
            factor_type: weight.dtype(),
        };
        projection.add_gradients(&chunk, &kernel!(device, cross_entropy(&rows))?)?;
    }
    projection.finish(losses)
}

/// Each row's loss, from f32 `logits [rows, classes]`. With `loss_weights` it gives the gradient of their weighted sum
/// instead.
pub fn cross_entropy_of_logits(
    logits: &Tensor,
    tokens: &Tensor,
    temperature: f32,
    loss_weights: Option<&Tensor>,
) -> Result<Tensor> {
    const OP: &str = "tokenLogProbabilities";
    let [count, classes] = check::dims(OP, "logits", logits, "[rows, vocabulary]")?;
    check::dtype(OP, "logits", logits, &[DType::F32])?;
    check_operand(OP, "tokens", tokens, logits, &[count], &[DType::I32, DType::I64])?;
    check_indices(OP, "token id", tokens, classes)?;
    check_temperature(OP, temperature)?;
    if let Some(weights) = loss_weights {
        check_operand(OP, "the gradient", weights, logits, &[count], &[DType::F32])?;
    }
    let losses = Tensor::empty(logits.device(), &[count], DType::F32)?;
    let rows = LogitRows {
        logits: &if loss_weights.is_some() { cast(logits, DType::F32)? } else { logits.clone() },
        labels: &cast(tokens, DType::I64)?,
        smoothing: 0.0,
        softcap: None,
        temperature,
        losses: &losses,
        gradient_weights: loss_weights,
        factor_type: DType::F32,
    };
    let slopes = kernel!(logits.device(), cross_entropy(&rows))?;
    Ok(if loss_weights.is_some() { slopes } else { losses })
}

/// Cross-entropy of rows of logits, which can be replaced by their gradient while they are in cache.
mod cpu {
    use shardline_core::{DType, Result, Tensor};
    use shardline_cpu::Cpu;
    use shardline_cpu::buffer::{Output, read};
    use shardline_cpu::simd::{Vector, dispatch, write_f32};

    use super::{CrossEntropyKernels, LogitRows};
    use crate::matmul::logit_row::{Softmax, apply_cap, sum_over, through_cap, unless_negligible};
    use crate::matmul::projection::ProjectionKernels;

    #[inline(always)]
    fn row_loss<V: Vector>(logits: &mut [f32], label: usize, rows: &LogitRows, weight: Option<f32>) -> f32 {
        let &LogitRows { smoothing, softcap, temperature, .. } = rows;
        apply_cap::<V>(logits, softcap);
        let (chosen, share) = (logits[label], smoothing / logits.len() as f64);
        // Without smoothing, a logit of minus infinity elsewhere must not turn the loss into NaN.
        let mut expected = f64::from(chosen);
        if smoothing > 0.0 {
            let logit_sum = sum_over(
                logits.len(),
                #[inline(always)]
                |at| V::load_partial(&logits[at], 0.0),
            );
            expected = (1.0 - smoothing) * expected + share * logit_sum;
        }

        // The powers take the logits' place, unless the cap's slope still needs those.
        let has_powers = weight.is_some() && softcap.is_none();
        let softmax = if has_powers {
            Softmax::in_place::<V>(logits, temperature)
        } else {
            Softmax::of::<V>(logits, temperature)
        };
        if let Some(weight) = weight {
            let weight = f64::from(weight) * f64::from(softmax.sharpness);
            let (scale, shift) = (V::splat((weight / softmax.total) as f32), V::splat((-weight * share) as f32));
            for chunk in logits.chunks_mut(V::LANES) {
                let stored = V::load_partial(chunk, 0.0);
                let power = if has_powers { stored } else { softmax.power(stored) };
                through_cap(unless_negligible(power, power).mul_add(scale, shift), stored, softcap)
                    .store_partial(chunk);
            }
            let mut label_power = [0.0];
            softmax.power(V::splat(chosen)).store_partial(&mut label_power);
            let at_label = weight * (f64::from(label_power[0]) / softmax.total - share - (1.0 - smoothing));
            let cap_slope = softcap.map_or(1.0, |cap| 1.0 - (f64::from(chosen) / f64::from(cap)).powi(2));
            logits[label] = (at_label * cap_slope) as f32;
        }
        softmax.loss(expected)
    }

    impl CrossEntropyKernels for Cpu {
        fn cross_entropy(&self, rows: &LogitRows) -> Result<Tensor> {
            let (isa, classes, labels) = (self.isa(), rows.logits.shape()[1], read::<i64>(rows.labels));
            let (logits, losses) = (Output::<f32>::of(rows.logits), Output::<f32>::of(rows.losses));
            let weights = rows.gradient_weights.map(read::<f32>);
            let slopes = self.place_for_slopes(rows.logits, weights.map_or(DType::F32, |_| rows.factor_type))?;
            self.pool().run_ranges(labels.len(), (1 << 15) / classes.max(1), |range, _| {
                for row in range {
                    // SAFETY: each task has its own rows.
                    let (logits, loss) =
                        unsafe { (logits.slice(row * classes..(row + 1) * classes), losses.slice(row..row + 1)) };
                    let (label, weight) = (labels[row] as usize, weights.map(|weights| weights[row]));
                    loss[0] = dispatch!(isa, V => row_loss::<V>(logits, label, rows, weight));
                    if slopes.dtype() != DType::F32 {
                        // SAFETY: as above.
                        unsafe { write_f32(isa, &slopes, row * classes, logits) };
                    }
                }
            });
            Ok(slopes)
        }
    }
}

mod cuda {
    use shardline_core::{Result, Tensor};
    use shardline_cuda::Cuda;
    use shardline_cuda::launch::{Grid, are_aligned_bf16, array, launch, pointer};
    use shardline_cuda::trials::Kernel;

    use super::{CrossEntropyKernels, LogitRows};
    use crate::matmul::projection::ProjectionKernels;
    use crate::trials::cross_entropy::JOB;

    impl CrossEntropyKernels for Cuda {
        fn cross_entropy(&self, rows: &LogitRows) -> Result<Tensor> {
            let &LogitRows { logits, labels, smoothing, losses, gradient_weights, .. } = rows;
            let slopes =
                self.place_for_slopes(logits, gradient_weights.map_or(logits.dtype(), |_| rows.factor_type))?;
            let (classes, [labels, weights]) = (logits.shape()[1], [Some(labels), gradient_weights].map(pointer));
            let grid = if classes > 4096 { Grid::blocks(losses.len(), 512) } else { Grid::rows(losses.len(), classes) };
            let (source, target, losses) = (array(logits), array(&slopes), pointer(losses));
            let is_fast = are_aligned_bf16(classes, &[source, target]) && self.kernel_for(&JOB)? == Kernel::Aligned;
            let kernel = if is_fast { "cross_entropy/aligned_cross_entropy" } else { "cross_entropy/cross_entropy" };
            let (cap, sharpness) = (rows.softcap.unwrap_or(0.0), rows.temperature.recip());
            launch!(self, kernel, grid, source, classes, labels, smoothing, cap, sharpness, weights, losses, target)?;
            Ok(slopes)
        }
    }
}
