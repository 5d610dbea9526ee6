use napi::bindgen_prelude::BigInt;
use napi_derive::napi;
use shardline_core::ops::layers::{self, Distribution};
use shardline_core::{self as core, ensure};

use crate::boundary::{DTypeName, DeviceName, Handle, Result, guard, register, size, sizes, tensor};
use crate::devices::device;

pub fn key_of(key: &BigInt) -> core::Result<u64> {
    let fits = !key.sign_bit && key.words.len() <= 1;
    ensure!(fits, Argument, "a random key must be from 0 to 2^64 - 1; make one with randomKey(seed, name)");
    Ok(key.words.first().copied().unwrap_or(0))
}

#[napi]
pub fn random_key(seed: f64, name: String) -> Result<BigInt> {
    guard(|| Ok(core::random::key(size("randomKey: seed", seed)? as u64, &name).into()))
}

#[napi]
pub fn row_keys(examples: &[f64], positions: &[f64], on: DeviceName) -> Result<Handle> {
    guard(|| {
        let (examples, positions) =
            (sizes("rowKeys: an example id", examples)?, sizes("rowKeys: a position", positions)?);
        layers::row_keys(device(&on)?, &examples, &positions).map(register)
    })
}

#[napi]
pub fn dropout(x: Handle, probability: f64, key: BigInt, row_keys: Handle) -> Result<Handle> {
    guard(|| layers::dropout(&tensor(x)?, probability, key_of(&key)?, &tensor(row_keys)?).map(register))
}

/// A range of a key's sequence, as a tensor.
#[napi(object)]
pub struct RandomRange {
    pub key: BigInt,
    pub start: f64,
    pub shape: Vec<f64>,
    pub dtype: DTypeName,
    pub device: DeviceName,
}

fn draw(range: RandomRange, distribution: Distribution) -> Result<Handle> {
    guard(|| {
        let (on, shape, dtype) = (device(&range.device)?, sizes("a dimension", &range.shape)?, range.dtype.parse()?);
        let (key, start) = (key_of(&range.key)?, size("start", range.start)?);
        layers::random_tensor(on, &shape, dtype, distribution, key, start).map(register)
    })
}

#[napi]
pub fn random_normal(range: RandomRange, mean: f64, std: f64) -> Result<Handle> {
    draw(range, Distribution::Normal { mean: mean as f32, std: std as f32 })
}

#[napi]
pub fn random_uniform(range: RandomRange, low: f64, high: f64) -> Result<Handle> {
    draw(range, Distribution::Uniform { low: low as f32, high: high as f32 })
}
