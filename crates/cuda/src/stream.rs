//! Streams, and fences between them.

use shardline_core::Result;

use crate::api::driver::{CUstream, sys};
use crate::call;
use crate::gpu::Context;

/// A queue of device work, kept for the rest of the process.
#[derive(Clone, Copy)]
pub struct Stream {
    pub(crate) context: Context,
    handle: usize,
}

/// Passed once everything that was in a stream when it was made has run.
pub struct Fence {
    context: Context,
    handle: usize,
}

impl Stream {
    /// The blocks of an urgent stream are scheduled before those of others.
    pub(crate) fn new(context: Context, is_urgent: bool) -> Result<Self> {
        let (mut handle, flags) = (std::ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one handle.
        unsafe { call!(context.driver()?, cuStreamCreateWithPriority(&mut handle, flags, -i32::from(is_urgent))) }?;
        Ok(Self { context, handle: handle as usize })
    }

    /// For NVIDIA's libraries, which also need the stream's context to be current.
    pub fn raw(self) -> Result<CUstream> {
        self.context.driver().map(|_| self.handle as CUstream)
    }

    pub fn fence(self) -> Result<Fence> {
        let (driver, mut handle) = (self.context.driver()?, std::ptr::null_mut());
        // SAFETY: the first call writes one handle, which the second uses with a stream that is never destroyed.
        unsafe {
            call!(driver, cuEventCreate(&mut handle, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let fence = Fence { context: self.context, handle: handle as usize };
            call!(driver, cuEventRecord(handle, self.raw()?)).map(|()| fence)
        }
    }

    /// Holds later work back until `fence` is passed. The host does not wait.
    pub fn wait_for(self, fence: &Fence) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(self.context.driver()?, cuStreamWaitEvent(self.raw()?, fence.handle as _, 0)) }
    }
}

impl Fence {
    pub fn is_passed(&self) -> Result<bool> {
        let driver = self.context.driver()?;
        // SAFETY: the event is alive.
        match unsafe { (driver.cuEventQuery)(self.handle as _) } {
            status if status == sys::CUresult::CUDA_ERROR_NOT_READY as u32 => Ok(false),
            status => driver.check("cuEventQuery", status).map(|()| true),
        }
    }

    /// Blocks the host.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(self.context.driver()?, cuEventSynchronize(self.handle as _)) }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if let Ok(driver) = self.context.driver() {
            // SAFETY: the handle is not used again. The driver keeps the event while streams wait for it.
            unsafe { (driver.cuEventDestroy_v2)(self.handle as _) };
        }
    }
}
