//! Copies of whole tensors between the CPU and the GPU, which run beside the compute stream.
//!
//! # Note: a transfer ends on the host
//! It starts behind a fence for all compute so far, since that may still write its source or use its target's memory.
//! It holds both tensors until the host has waited for it, so neither allocator can hand their memory out, and whatever
//! is launched afterwards sees the copy. Callers start one a unit ahead, so the GPU has work while the host waits.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use shardline_core::{Result, Tensor, describe_bytes, error};

use crate::api::driver::sys;
use crate::counters::{DOWNLOADED_BYTES, UPLOADED_BYTES};
use crate::{Fence, Stream, call, lock};

pub(crate) struct Transfers {
    compute: Stream,
    /// The link carries both directions at once.
    up: Stream,
    down: Stream,
    /// The end of each pinned range, by its start. The CPU's allocator reuses its memory and never unmaps it, so pages
    /// stay pinned.
    pinned: Mutex<BTreeMap<usize, usize>>,
}

/// A copy in flight. Dropping it waits too.
pub struct Transfer {
    /// The meta device has none.
    pub(crate) ended: Option<Fence>,
    pub(crate) _held: [Tensor; 2],
}

impl Transfer {
    pub fn finish(mut self) -> Result<()> {
        self.ended.take().map_or(Ok(()), |fence| fence.wait())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // A broken device reports its error at the next call that can return one.
        let _ = self.ended.as_ref().map(Fence::wait);
    }
}

impl Transfers {
    pub fn new(compute: Stream) -> Result<Self> {
        let (up, down) = (Stream::new(compute.context, false)?, Stream::new(compute.context, false)?);
        Ok(Self { compute, up, down, pinned: Mutex::default() })
    }

    /// The tensors have equally many bytes, and just one is on the host.
    pub fn start(&self, source: &Tensor, target: &Tensor) -> Result<Transfer> {
        let is_upload = source.device().is_host();
        let (host, device, stream, counter) = if is_upload {
            (source, target, self.up, &UPLOADED_BYTES)
        } else {
            (target, source, self.down, &DOWNLOADED_BYTES)
        };
        let pieces = self.pin(host.address()..host.address() + host.bytes())?;
        let (driver, raw) = (self.compute.context.driver()?, stream.raw()?);
        stream.wait_for(&self.compute.fence()?)?;
        let queued = pieces.into_iter().try_for_each(|piece| {
            let address = (device.address() + (piece.start - host.address())) as u64;
            // SAFETY: the piece lies within both tensors, which the transfer holds until it has ended.
            unsafe {
                if is_upload {
                    call!(driver, cuMemcpyHtoDAsync_v2(address, piece.start as _, piece.len(), raw))
                } else {
                    call!(driver, cuMemcpyDtoHAsync_v2(piece.start as _, address, piece.len(), raw))
                }
            }
        });
        counter.add(host.bytes());
        let transfer = Transfer { ended: Some(stream.fence()?), _held: [source.clone(), target.clone()] };
        queued.map(|()| transfer)
    }

    /// Pins the pages that are not pinned yet, since the driver refuses ranges that overlap. Returns `bytes` in pieces
    /// that each lie in one pinned range.
    fn pin(&self, bytes: Range<usize>) -> Result<Vec<Range<usize>>> {
        // SAFETY: it takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (mut pinned, mut pieces, mut at) = (lock(&self.pinned), Vec::new(), bytes.start);
        while at < bytes.end {
            if let Some(end) = pinned.range(..=at).next_back().map(|(_, &end)| end).filter(|&end| end > at) {
                pieces.push(at..end.min(bytes.end));
                at = end;
                continue;
            }
            let next = pinned.range(at..).next().map_or(usize::MAX, |(&start, _)| start);
            let (start, end) = (at - at % page, bytes.end.next_multiple_of(page).min(next));
            let driver = self.compute.context.driver()?;
            // SAFETY: the pages are those of a tensor, and so stay mapped.
            let status = unsafe { (driver.cuMemHostRegister_v2)(start as _, end - start, 0) };
            if status != sys::CUresult::CUDA_SUCCESS as u32 {
                let [asked, held] =
                    [end - start, pinned.iter().map(|(start, end)| end - start).sum()].map(describe_bytes);
                return Err(error!(
                    Device,
                    "cuda: the system cannot pin {asked} of host memory, with {held} pinned (error {status}); free \
                     some, or offload less"
                ));
            }
            pinned.insert(start, end);
        }
        Ok(pieces)
    }
}
