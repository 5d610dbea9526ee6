//! Checks that many ops share. Each names the op and the argument.

use crate::{DType, DeviceRef, Result, Tensor, ensure};

/// The device of `first`, which all `others` must be on too.
pub fn same_device<'a>(op: &str, first: &Tensor, others: impl IntoIterator<Item = &'a Tensor>) -> Result<DeviceRef> {
    let device = first.device();
    for other in others {
        let (here, there) = (device.name(), other.device().name());
        let same = std::ptr::addr_eq(device, other.device());
        ensure!(same, Device, "{op}: {first:?} is on {here} but {other:?} is on {there}; move them to one device");
    }
    Ok(device)
}

pub fn dtype(op: &str, name: &str, tensor: &Tensor, allowed: &[DType]) -> Result<()> {
    let (found, choice) = (tensor.dtype(), if allowed.len() > 1 { "one of " } else { "" });
    ensure!(allowed.contains(&found), DType, "{op}: {name} is {found}, but must be {choice}{}", DType::list(allowed));
    Ok(())
}

pub fn shape(op: &str, name: &str, tensor: &Tensor, expected: &[usize]) -> Result<()> {
    let found = tensor.shape();
    ensure!(found == expected, Shape, "{op}: {name} has shape {found:?}, but must have shape {expected:?}");
    Ok(())
}

/// The sizes of a tensor that must have `N` dimensions, described by `meaning`, such as `"[tokens, heads, size]"`.
pub fn dims<const N: usize>(op: &str, name: &str, tensor: &Tensor, meaning: &str) -> Result<[usize; N]> {
    let found = tensor.shape();
    found.try_into().map_err(|_| crate::error!(Shape, "{op}: {name} has shape {found:?}, but must be {meaning}"))
}

/// Kernels assume that what they write is not also read through another argument.
pub fn disjoint<'a>(op: &str, written: &Tensor, read: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    for other in read {
        ensure!(!written.overlaps(other), Argument, "{op}: {written:?} is written, but shares memory with {other:?}");
    }
    Ok(())
}
