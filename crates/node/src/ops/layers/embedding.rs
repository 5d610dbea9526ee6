use napi_derive::napi;
use shardline_core::ops::layers::{self, Destination};
use shardline_core::{self as core, DType};

use crate::boundary::{Handle, Result, guard, optional_tensor, register, size, sizes, tensor};

fn padding_row(padding: Option<f64>) -> core::Result<Option<usize>> {
    padding.map(|row| size("embedding: paddingIndex", row)).transpose()
}

#[napi]
pub fn embedding(weight: Handle, ids: Handle, padding: Option<f64>) -> Result<Handle> {
    guard(|| layers::embedding(&tensor(weight)?, &tensor(ids)?, padding_row(padding)?).map(register))
}

/// Adds to `existing`, or else returns a new gradient of the weight's `shape`.
#[napi]
pub fn embedding_backward(
    shape: Vec<f64>,
    ids: Handle,
    padding: Option<f64>,
    gradient: Handle,
    existing: Option<Handle>,
) -> Result<Option<Handle>> {
    guard(|| {
        let gradient = tensor(gradient)?;
        let out = Destination::new(optional_tensor(existing)?, &gradient, &sizes("a dimension", &shape)?, DType::F32)?;
        layers::embedding_backward(&tensor(ids)?, padding_row(padding)?, &gradient, &out)?;
        Ok(out.into_new().map(register))
    })
}
