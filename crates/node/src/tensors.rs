//! Creating, reading, viewing and freeing tensors.

use napi::bindgen_prelude::Uint8Array;
use napi_derive::napi;
use shardline_core::Tensor;

use crate::boundary::{DTypeName, DeviceName, Handle, Result};
use crate::boundary::{guard, register, size, sizes, tensor, with_handles, with_view};
use crate::devices::device;

#[napi(object)]
pub struct Description {
    pub shape: Vec<f64>,
    pub dtype: DTypeName,
    pub device: DeviceName,
    pub storage: f64,
}

#[napi]
pub fn describe(handle: Handle) -> Result<Description> {
    guard(|| {
        with_view(handle, |view| {
            Ok(Description {
                shape: view.shape.iter().map(|&size| size as f64).collect(),
                dtype: view.dtype.name().into(),
                device: view.device().name().into(),
                storage: view.storage_id() as f64,
            })
        })
    })
}

#[napi]
pub fn from_bytes(bytes: &[u8], shape: Vec<f64>, dtype: DTypeName, on: DeviceName) -> Result<Handle> {
    guard(|| Tensor::from_bytes(device(&on)?, &sizes("a dimension", &shape)?, dtype.parse()?, bytes).map(register))
}

#[napi]
pub fn read_bytes(handle: Handle, mut into: Uint8Array) -> Result<()> {
    // SAFETY: JavaScript does not run during this call, so nothing else uses the array.
    guard(|| tensor(handle)?.read_bytes(unsafe { into.as_mut() }))
}

/// A tensor without memory, until `refillStorage` gives it some.
#[napi]
pub fn unfilled(shape: Vec<f64>, dtype: DTypeName, on: DeviceName) -> Result<Handle> {
    guard(|| {
        let (on, shape, dtype) = (device(&on)?, sizes("a dimension", &shape)?, dtype.parse()?);
        Ok(with_handles(|table| table.insert_unfilled(on, &shape, dtype))? as Handle)
    })
}

/// A new handle to the elements from `start` on, in the same storage.
#[napi]
pub fn view(handle: Handle, start: f64, shape: Vec<f64>) -> Result<Handle> {
    guard(|| {
        let view = with_view(handle, |view| view.view(size("start", start)?, &sizes("a dimension", &shape)?))?;
        Ok(with_handles(|table| table.insert_view(view)) as Handle)
    })
}

#[napi]
pub fn free(handle: Handle) -> Result<()> {
    guard(|| {
        with_handles(|table| table.remove(handle as u64));
        Ok(())
    })
}

#[napi]
pub fn is_exclusive(handle: Handle) -> Result<bool> {
    guard(|| with_view(handle, |view| Ok(view.is_exclusive())))
}

#[napi]
pub fn empty_storage(handle: Handle) -> Result<()> {
    guard(|| {
        with_view(handle, |view| {
            view.empty_storage();
            Ok(())
        })
    })
}

#[napi]
pub fn refill_storage(handle: Handle, source: Handle) -> Result<()> {
    guard(|| with_view(handle, |view| view.refill_storage(&tensor(source)?)))
}

#[napi]
pub fn live_handles() -> Result<f64> {
    guard(|| Ok(with_handles(|table| table.live()) as f64))
}
