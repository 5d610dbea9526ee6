//! Device memory: one range of addresses that faults whenever no device work is running.

use std::collections::BTreeMap;

use shardline_cuda::api::driver::sys::CUresult::*;

use crate::settings::SETTINGS;
use crate::{Outcome, require};

const GRANULE: usize = 256;
/// What is left unallocated after each allocation.
const MARGIN: usize = 4 * GRANULE;
/// With huge pages, opening and closing the memory costs little.
const PAGE: usize = 2 << 20;
/// NaN in every float type, and -1 as an index.
const POISON: u8 = 0xff;

pub struct Memory {
    pub start: usize,
    /// How far allocations have ever reached.
    pub extent: usize,
    /// For each granule, how many of its bytes are allocated. Kernels check their accesses against it.
    pub allocated: Vec<u16>,
    pub used: usize,
    sizes: BTreeMap<usize, usize>,
    /// Allocations that are poisoned when the memory is next opened.
    fresh: Vec<(usize, usize)>,
    is_open: bool,
}

impl Memory {
    pub fn new() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a fresh mapping touches no existing memory.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), Self::reach() + PAGE, libc::PROT_NONE, flags, -1, 0) };
        assert!(start != libc::MAP_FAILED, "no address space for the simulated GPU");
        // SAFETY: the advice changes no content.
        unsafe { libc::madvise(start, Self::reach() + PAGE, libc::MADV_HUGEPAGE) };
        let (start, (allocated, sizes, fresh)) = ((start as usize).next_multiple_of(PAGE), Default::default());
        Self { start, extent: 0, allocated, used: 0, sizes, fresh, is_open: false }
    }

    pub fn capacity() -> usize {
        SETTINGS.memory << 20
    }

    fn reach() -> usize {
        2 * Self::capacity() + (1 << 30)
    }

    pub fn set_open(&mut self, is_open: bool) {
        if std::mem::replace(&mut self.is_open, is_open) != is_open && !SETTINGS.dry {
            let access = if is_open { libc::PROT_READ | libc::PROT_WRITE } else { libc::PROT_NONE };
            // SAFETY: the range is inside the mapping, and no slice of it outlives the work that it was made for.
            assert_eq!(unsafe { libc::mprotect(self.start as _, self.extent, access) }, 0);
            for (address, bytes) in self.fresh.drain(..) {
                // SAFETY: memory is allocated only while it is closed, so it has just been opened.
                unsafe { (address as *mut u8).write_bytes(POISON, bytes) };
            }
        }
    }

    pub fn allocate(&mut self, bytes: usize) -> Outcome<usize> {
        require!(bytes > 0, CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
        let footprint = |bytes: usize| bytes.next_multiple_of(GRANULE) + MARGIN;
        if bytes > Self::capacity() - self.used {
            return Err(CUDA_ERROR_OUT_OF_MEMORY as u32);
        }
        let mut address = self.start + MARGIN;
        for (&next, &size) in &self.sizes {
            if address + footprint(bytes) <= next {
                break;
            }
            address = next + footprint(size);
        }
        let end = address + footprint(bytes) - self.start;
        require!(end <= Self::reach(), CUDA_ERROR_OUT_OF_MEMORY, "the simulated address space is used up");
        self.extent = self.extent.max(end.next_multiple_of(PAGE));
        self.sizes.insert(address, bytes);
        self.used += bytes;
        if !SETTINGS.dry {
            self.allocated.resize(self.extent / GRANULE, 0);
            self.mark(address, bytes, |done| (bytes - done).min(GRANULE));
            self.fresh.push((address, bytes));
        }
        Ok(address)
    }

    pub fn free(&mut self, address: usize) -> Outcome {
        require!(self.sizes.contains_key(&address), CUDA_ERROR_INVALID_VALUE, "{address:#x} is not an allocation");
        let bytes = self.sizes.remove(&address).unwrap_or(0);
        self.used -= bytes;
        self.mark(address, bytes, |_| 0);
        Ok(())
    }

    fn mark(&mut self, address: usize, bytes: usize, valid: impl Fn(usize) -> usize) {
        let granules = self.allocated.iter_mut().skip((address - self.start) / GRANULE);
        granules.zip((0..bytes).step_by(GRANULE)).for_each(|(granule, done)| *granule = valid(done) as u16);
    }

    /// Whether the range lies within one allocation.
    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        bytes == 0
            || self.sizes.range(..=address).next_back().is_some_and(|(start, size)| address + bytes <= start + size)
    }

    /// For work that is running.
    pub fn bytes<'a>(&self, what: &str, address: usize, bytes: usize) -> Outcome<&'a mut [u8]> {
        require!(self.holds(address, bytes), CUDA_ERROR_ILLEGAL_ADDRESS, "{what} reaches outside every allocation");
        // SAFETY: the range is allocated, and open while work runs. One item runs at a time, and uses one such slice
        // at a time.
        Ok(if bytes == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes) } })
    }
}
