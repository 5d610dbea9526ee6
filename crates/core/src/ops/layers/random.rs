//! Dropout and random tensors, from the numbers that [`crate::random`] defines.

use super::{check_operand, empty_like, host_array};
use crate::random::{Dropout, row_key};
use crate::{DType, DeviceRef, Result, Tensor, check, ensure};

#[derive(Clone, Copy, Debug)]
pub enum Distribution {
    Normal { mean: f32, std: f32 },
    Uniform { low: f32, high: f32 },
}

pub trait RandomKernels {
    /// Row `t` of `x` takes its mask from sub-stream 0 of `row_keys[t]`.
    fn dropout(&self, dropout: Dropout, key: u64, row_keys: &Tensor, x: &Tensor, out: &Tensor) -> Result<()>;

    /// Writes the elements of `key`'s sequence from `start` on.
    fn fill_random(&self, distribution: Distribution, key: u64, start: usize, out: &Tensor) -> Result<()>;
}

/// Returns i64 `[tokens]`.
pub fn row_keys(device: DeviceRef, examples: &[usize], positions: &[usize]) -> Result<Tensor> {
    let (tokens, given) = (examples.len(), positions.len());
    ensure!(
        tokens == given,
        Shape,
        "rowKeys: there are {tokens} example ids but {given} positions; give one per token"
    );
    let mut keys = host_array::<i64>("rowKeys", tokens)?;
    for ((key, &example), &position) in keys.iter_mut().zip(examples).zip(positions) {
        *key = row_key(example as u64, position as u64) as i64;
    }
    Tensor::from_slice(device, &[tokens], &keys)
}

/// Its own backward pass too: the same arguments give the same mask.
pub fn dropout(x: &Tensor, probability: f64, key: u64, row_keys: &Tensor) -> Result<Tensor> {
    const OP: &str = "dropout";
    let dropout = Dropout::new(OP, probability)?;
    check::dtype(OP, "x", x, &DType::COMPUTE)?;
    ensure!(!x.shape().is_empty(), Shape, "{OP}: x is a scalar, but must be [tokens, ...]");
    check_operand(OP, "rowKeys", row_keys, x, &x.shape()[..1], &[DType::I64])?;
    let width: usize = x.shape()[1..].iter().product();
    ensure!(width <= u32::MAX as usize, Shape, "{OP}: {x:?} has over 2^32 elements for each token");
    let out = empty_like(x)?;
    if !out.is_empty() {
        x.device().dropout(dropout, key, row_keys, x, &out)?;
    }
    Ok(out)
}

/// Element `i` depends only on `key` and `start + i`. Values are drawn in f32 and then converted to `dtype`.
pub fn random_tensor(
    device: DeviceRef,
    shape: &[usize],
    dtype: DType,
    distribution: Distribution,
    key: u64,
    start: usize,
) -> Result<Tensor> {
    let op = match distribution {
        Distribution::Normal { mean, std } => {
            let valid = mean.is_finite() && std.is_finite() && std >= 0.0;
            ensure!(
                valid,
                Argument,
                "randomNormal: mean is {mean} and std is {std}; both must be finite, and std >= 0"
            );
            "randomNormal"
        }
        Distribution::Uniform { low, high } => {
            let valid = (high - low).is_finite() && low <= high;
            ensure!(valid, Argument, "randomUniform: low is {low} and high is {high}; give a finite, rising range");
            "randomUniform"
        }
    };
    let out = Tensor::empty(device, shape, dtype)?;
    check::dtype(op, "dtype", &out, &DType::COMPUTE)?;
    device.fill_random(distribution, key, start, &out)?;
    Ok(out)
}
