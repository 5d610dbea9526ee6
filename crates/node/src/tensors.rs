//! Creating, reading, viewing and freeing tensors.

use std::collections::HashSet;

use napi::bindgen_prelude::{Float64ArraySlice, Uint8Array};
use napi_derive::napi;
use shardline_core::{Tensor, View};
use shardline_ops::general::shape::concat;

use crate::boundary::{DTypeName, DeviceName, Handle, Result};
use crate::boundary::{guard, register, size, sizes, tensor, tensors, with_handles, with_view};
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

/// A tensor of unspecified content.
#[napi]
pub fn allocate(shape: Vec<f64>, dtype: DTypeName, on: DeviceName) -> Result<Handle> {
    guard(|| Tensor::empty(device(&on)?, &sizes("a dimension", &shape)?, dtype.parse()?).map(register))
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

/// Moves the storages of some tensors side by side, so that a product can read them as one. Their views follow. It does
/// nothing if they lie so already, if one cannot move, or if one would no longer be aligned.
#[napi]
pub fn adjoin(handles: Vec<Handle>) -> Result<()> {
    guard(|| {
        let views = handles.iter().map(|&handle| with_view(handle, |view| Ok(view.clone())));
        let views = views.collect::<shardline_core::Result<Vec<_>>>()?;
        let storages: HashSet<_> = views.iter().map(View::storage_id).collect();
        if storages.len() < views.len() || !views.iter().all(View::is_movable) {
            return Ok(());
        }
        let flat = tensors(&handles)?.into_iter().map(|part| part.view(0, &[part.len()]));
        let flat = flat.collect::<shardline_core::Result<Vec<_>>>()?;
        let suits = |part: &Tensor| part.dtype() == flat[0].dtype() && part.bytes().is_multiple_of(16);
        if Tensor::adjoining(&flat).is_some() || !flat.iter().all(suits) {
            return Ok(());
        }
        let moved = concat(&flat, 0)?.into_parts(flat.iter().map(Tensor::shape))?;
        views.iter().zip(&moved).try_for_each(|(view, part)| view.refill_storage(part))
    })
}

#[napi]
pub fn live_handles() -> Result<f64> {
    guard(|| Ok(with_handles(|table| table.live()) as f64))
}
