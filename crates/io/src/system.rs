//! Memory and locks from the operating system.

use std::fs::{File, OpenOptions, TryLockError};
use std::path::Path;

use memmap2::MmapMut;
use shardline_core::{Result, error};

/// Memory that goes back to the system when it is dropped. Huge pages spare most of the faults of its first use.
pub fn fresh_memory(bytes: usize) -> Result<MmapMut> {
    let mut memory =
        MmapMut::map_anon(bytes).map_err(|cause| error!(OutOfMemory, "no memory for a snapshot: {cause}"))?;
    shardline_system::prefer_huge_pages(memory.as_mut_ptr(), bytes);
    shardline_system::populate(memory.as_mut_ptr(), bytes);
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
