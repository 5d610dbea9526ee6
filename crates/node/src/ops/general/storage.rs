use napi::Either;
use napi_derive::napi;
use shardline_core::ops::general as ops;

use super::compute::{Constant, operand};
use crate::boundary::{DTypeName, DeviceName, Handle, Result, guard, register, sizes, tensor};
use crate::devices::device;

#[napi]
pub fn full(shape: Vec<f64>, value: f64, dtype: DTypeName, on: DeviceName) -> Result<Handle> {
    guard(|| ops::full(device(&on)?, &sizes("a dimension", &shape)?, value, dtype.parse()?).map(register))
}

#[napi]
pub fn arange(start: f64, end: f64, step: f64, dtype: DTypeName, on: DeviceName) -> Result<Handle> {
    guard(|| ops::arange(device(&on)?, start, end, step, dtype.parse()?).map(register))
}

/// Always a new buffer.
#[napi]
pub fn cast(x: Handle, dtype: DTypeName) -> Result<Handle> {
    guard(|| ops::cast(&tensor(x)?, dtype.parse()?).map(register))
}

/// Always a new buffer.
#[napi]
pub fn to_device(x: Handle, on: DeviceName) -> Result<Handle> {
    guard(|| tensor(x)?.to_device(device(&on)?).map(register))
}

/// `target += scale * x`, for any two float types.
#[napi]
pub fn add_into(target: Handle, x: Handle, scale: Either<Handle, Constant>) -> Result<()> {
    guard(|| ops::add_into(&tensor(target)?, &tensor(x)?, &operand(scale)?))
}

#[napi]
pub fn scale_into(target: Handle, scale: Either<Handle, Constant>) -> Result<()> {
    guard(|| ops::scale_into(&tensor(target)?, &operand(scale)?))
}

/// Overwrites `target` with the elements of `x`, converted to its type.
#[napi]
pub fn copy_into(target: Handle, x: Handle) -> Result<()> {
    guard(|| ops::copy_into(&tensor(target)?, &tensor(x)?))
}
