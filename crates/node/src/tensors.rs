//! Creating, reading, viewing and freeing tensors.

use napi::bindgen_prelude::{Float64ArraySlice, Uint8Array};
use napi_derive::napi;
use shardline_core::Tensor;

use crate::boundary::{DTypeName, DeviceName, Handle, Result};
use crate::boundary::{guard, register, size, sizes, tensor, with_handles, with_view};
use crate::devices::device;

/// Writes the storage's id, the type's number, whether it is on a GPU, the number of dimensions, and their sizes. An
/// object would cost several times as much, and every op's result is described.
#[napi]
pub fn describe(handle: Handle, mut into: Float64ArraySlice) -> Result<()> {
    guard(|| {
        with_view(handle, |view| {
            let head =
                [view.storage_id() as usize, view.dtype as usize, (!view.device().is_host()).into(), view.shape.len()];
            // SAFETY: JavaScript does not run during this call, so nothing else uses the array.
            let cells = unsafe { into.as_mut() };
            cells.iter_mut().zip(head.iter().chain(&view.shape)).for_each(|(cell, &value)| *cell = value as f64);
            Ok(())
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
