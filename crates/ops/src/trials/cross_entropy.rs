use shardline_core::{DType, Result, Tensor};
use shardline_cuda::trials::{Job, Kernel, Trial};

use crate::matmul::cross_entropy::{CrossEntropyKernels, LogitRows};

pub(crate) static JOB: Job =
    Job { name: "cross-entropy", kernels: &[Kernel::Aligned], entries: &["cross_entropy/aligned"], trial };

fn trial(trial: &Trial) -> Result<()> {
    let device = trial.device();
    // Logits beyond 88 overflow an exponential. With the most classes, threads take several turns.
    for (classes, limit, smoothing, softcap, temperature) in
        [(8, 120.0, 0.0, None, 1.0), (264, 4.0, 0.25, Some(3.0), 0.5), (8200, 16.0, 0.0, None, 1.0)]
    {
        let labels = &Tensor::from_slice(device, &[3], &[0, classes as i64 / 3, classes as i64 - 1])?;
        let weights = trial.random(&[3], DType::F32, 1.0)?;
        trial.compare(format!("{classes} classes"), || {
            let (logits, losses) =
                (trial.random(&[3, classes], DType::BF16, limit)?, Tensor::empty(device, &[3], DType::F32)?);
            let (gradient_weights, factor_type) = (Some(&weights), DType::BF16);
            let rows = LogitRows {
                logits: &logits,
                labels,
                smoothing,
                softcap,
                temperature,
                losses: &losses,
                gradient_weights,
                factor_type,
            };
            let gradient = kernel!(device, cross_entropy(&rows))?;
            Ok(vec![losses, gradient])
        })?;
    }
    Ok(())
}
