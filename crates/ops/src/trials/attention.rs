use shardline_core::random::Dropout;
use shardline_core::{DType, Result, Tensor, error};
use shardline_cuda::trials::{Job, Kernel, Trial};

use crate::layers::attention::flash::Form;
use crate::layers::attention::{Attention, AttentionDropout};

pub(crate) static JOB: Job =
    Job { name: "attention", kernels: &[Kernel::Wgmma, Kernel::MmaSync], entries: &["flash_"], trial };

/// A variant is the text of a [`Form`].
fn trial(trial: &Trial) -> Result<()> {
    match trial.variant() {
        "" => Form::usual().into_iter().try_for_each(|form| compare(trial, form)),
        text => compare(trial, Form::parse(text).ok_or_else(|| error!(Argument, "attention has no form {text:?}"))?),
    }
}

fn compare(trial: &Trial, form: Form) -> Result<()> {
    let (Form { dtype, sizes: [size, value_size], causal, .. }, rate) = (form, Dropout::new("a trial", 0.3)?);
    let cases = [
        // Documents around the edges of tiles.
        ([0, 1, 1, 131], [0, 1, 1, 131], 1, usize::MAX),
        // Grouped heads, and keys that come before the queries, some beyond the window.
        ([0, 3, 3, 12], [0, 5, 10, 110], 2, 60),
    ];
    for (boundaries, key_boundaries, heads, window) in cases {
        let (tokens, keys) = (boundaries[3], key_boundaries[3]);
        let random = |shape: [usize; 3]| trial.random(&shape, dtype, 1.5);
        let (q, k, v) = (&random([tokens, heads, size])?, &random([keys, 1, size])?, &random([keys, 1, value_size])?);
        let (dout, dlog_sums) =
            (random([tokens, heads, value_size])?, trial.random(&[tokens, heads], DType::F32, 1.0)?);
        let row_keys = &Tensor::from_slice(trial.device(), &[tokens], &(0..tokens as i64).collect::<Vec<_>>())?;
        // 7 shares no factor with either number of keys, so each row comes once.
        let scattered: Vec<_> = (0..keys as i32).map(|key| 7 * key % keys as i32).collect();
        let cache_rows = form.cached.then(|| Tensor::from_slice(trial.device(), &[keys], &scattered)).transpose()?;
        let attention = Attention {
            q,
            k,
            v,
            boundaries: &boundaries,
            key_boundaries: &key_boundaries,
            cache_rows: cache_rows.as_ref(),
            scale: (size as f32).powf(-0.5),
            softcap: form.caps.then_some(1.5),
            causal,
            window,
            dropout: form.drops.then_some(AttentionDropout { rate, key: 5, row_keys }),
        };
        trial.compare(format!("{form} and the boundaries {boundaries:?}"), || {
            let [out, log_sums] = attention.forward()?;
            if form.cached {
                return Ok(vec![out, log_sums]);
            }
            let [dq, dk, dv] = attention.backward(&out, &log_sums, &dout, Some(&dlog_sums))?;
            Ok(vec![out, log_sums, dq, dk, dv])
        })?;
    }
    Ok(())
}
