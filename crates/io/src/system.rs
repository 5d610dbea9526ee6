//! File and memory calls that differ between systems.

use std::fs::{File, OpenOptions, TryLockError};
use std::path::Path;

use memmap2::MmapMut;
use shardline_core::{Result, error};

/// Has the disk start on what is written so far, so that the final sync has little left to wait for.
pub fn start_flushing(file: &File) {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes no memory, and the descriptor is open. The final sync reports any failure.
    unsafe {
        libc::sync_file_range(std::os::fd::AsRawFd::as_raw_fd(file), 0, 0, libc::SYNC_FILE_RANGE_WRITE);
    }
    #[cfg(not(target_os = "linux"))]
    let _ = file;
}

/// Memory that goes back to the system when it is dropped. Huge pages spare most of the faults of its first use.
pub fn fresh_memory(bytes: usize) -> Result<MmapMut> {
    let memory = MmapMut::map_anon(bytes).map_err(|cause| error!(OutOfMemory, "no memory for a snapshot: {cause}"))?;
    #[cfg(target_os = "linux")]
    let _ = [memmap2::Advice::HugePage, memmap2::Advice::PopulateWrite].map(|advice| memory.advise(advice));
    Ok(memory)
}

pub enum Lock {
    /// The system lets go when the file is dropped or the process ends, however it ends.
    Held(File),
    HeldElsewhere,
    /// The file system has no locks.
    Unavailable,
}

pub fn try_lock(path: &Path) -> Result<Lock> {
    let file = OpenOptions::new().write(true).create(true).truncate(false).open(path);
    let file = file.map_err(|cause| error!(Io, "cannot write {}: {cause}", path.display()))?;
    Ok(match file.try_lock() {
        Ok(()) => Lock::Held(file),
        Err(TryLockError::WouldBlock) => Lock::HeldElsewhere,
        Err(TryLockError::Error(_)) => Lock::Unavailable,
    })
}
