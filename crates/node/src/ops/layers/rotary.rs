use napi_derive::napi;
use shardline_core::ops::layers;

use crate::boundary::{Handle, Result, guard, register, tensor};

#[napi]
pub fn rotary_angles(positions: Handle, inverse_frequencies: Handle, scale: f64) -> Result<Handle> {
    guard(|| layers::rotary_angles(&tensor(positions)?, &tensor(inverse_frequencies)?, scale as f32).map(register))
}

#[napi]
pub fn rotary(x: Handle, angles: Handle, backward: bool) -> Result<Handle> {
    guard(|| layers::rotary(&tensor(x)?, &tensor(angles)?, backward).map(register))
}
