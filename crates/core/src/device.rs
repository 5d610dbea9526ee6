//! Devices, and the blocks of memory that they give out.
//!
//! # Note: a meta device runs everything but the arithmetic
//! Each kind of device has a meta form, which counts memory without having any. An op runs its checks and its kernel's
//! host code there as anywhere, and so allocates the same results and scratch space. Only the CPU's tasks and the GPU's
//! launches are skipped. Uploads are dropped, and every tensor reads as zeros.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use crate::{Result, Tensor};

/// Devices live as long as the process, so buffers need not keep them alive.
pub type DeviceRef = &'static dyn Device;

/// Returns the bytes of a download that was started earlier.
pub type Download = Box<dyn FnOnce() -> Result<Vec<u8>>>;

/// A device's memory. Its kernels are with their ops, in `crates/ops`.
pub trait Device: Any + Send + Sync {
    fn name(&self) -> &str;

    /// Whether the host may read and write this device's addresses.
    fn is_host(&self) -> bool;

    /// Whether it only counts. Nothing may write the memory of such a device.
    fn is_meta(&self) -> bool;

    /// Returns the address of `bytes` bytes of unspecified content, aligned to 64.
    fn allocate(&self, bytes: usize) -> Result<usize>;

    /// # Safety
    /// `address` came from `allocate(bytes)` on this device and is not used afterwards.
    unsafe fn free(&self, address: usize, bytes: usize);

    /// Copies `bytes` into `target`, which has the same size.
    fn upload(&self, bytes: &[u8], target: &Tensor) -> Result<()>;

    /// Copies `source` into `bytes`, which has the same size.
    fn download(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()>;

    /// Starts a download of a few bytes. Finishing it after a later download takes no second wait for the device.
    fn start_download(&self, source: &Tensor) -> Result<Download> {
        let bytes = source.to_bytes()?;
        Ok(Box::new(|| Ok(bytes)))
    }

    /// Fixes the moment whose values [`Self::download_snapshot`] reads.
    fn begin_snapshot(&self) -> Result<()> {
        Ok(())
    }

    /// Downloads a tensor that has not changed since the snapshot began, without waiting for later work or delaying it.
    fn download_snapshot(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()> {
        self.download(source, bytes)
    }

    fn memory_use(&self) -> MemoryUse;

    fn reset_peak_memory(&self);

    /// Makes allocations fail once they would bring the live bytes above `bytes`.
    fn set_memory_limit(&self, bytes: usize);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUse {
    /// Bytes in use now.
    pub live: usize,
    /// The most bytes in use at once since the last reset.
    pub peak: usize,
    /// Bytes taken from the system: live ones, and those cached for reuse.
    pub held: usize,
    pub limit: usize,
}

/// One allocation, returned to its device on drop, or a part of one.
pub struct Block {
    device: DeviceRef,
    address: usize,
    bytes: usize,
    /// Limits on the integers in the block, where the host knows some. They spare a wait for the device.
    bounds: Mutex<Option<(i64, i64)>>,
    /// Of a part: the allocation, which lasts until its last part goes.
    whole: Option<Arc<Block>>,
}

impl Block {
    pub fn allocate(device: DeviceRef, bytes: usize) -> Result<Self> {
        Ok(Self { device, address: device.allocate(bytes)?, bytes, bounds: Mutex::default(), whole: None })
    }

    pub(crate) fn allocation(self: &Arc<Self>) -> &Arc<Self> {
        self.whole.as_ref().unwrap_or(self)
    }

    pub(crate) fn part(self: &Arc<Self>, address: usize, bytes: usize) -> Self {
        Self { device: self.device, address, bytes, bounds: Mutex::default(), whole: Some(self.allocation().clone()) }
    }

    pub(crate) fn bounds(&self) -> Option<(i64, i64)> {
        *self.bounds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set_bounds(&self, bounds: Option<(i64, i64)>) {
        *self.bounds.lock().unwrap_or_else(PoisonError::into_inner) = bounds;
    }

    #[inline]
    pub fn device(&self) -> DeviceRef {
        self.device
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.whole.is_none() {
            // SAFETY: the block owns this allocation, and tensors and parts that point into it keep the block alive.
            unsafe { self.device.free(self.address, self.bytes) }
        }
    }
}
