//! The POSIX calls behind a segment: descriptors, mappings and signs of life.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// A new descriptor of the file that `descriptor` stands for, which child processes do not inherit.
pub fn duplicate(descriptor: i32) -> io::Result<File> {
    // SAFETY: any number may be passed; one that is not open is an error.
    match unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        copy => Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(copy) }),
    }
}

/// The first bytes of a file, shared with all others who map it.
pub struct Mapping {
    pub address: usize,
    bytes: usize,
}

impl Mapping {
    pub fn new(file: &File, bytes: usize) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a fresh mapping touches no existing memory.
        match unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { address: start as usize, bytes }),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range mapped in `new`, and references into it borrow from its owner.
        unsafe { libc::munmap(self.address as *mut _, self.bytes) };
    }
}

fn lock_request(file: &File, command: i32, byte: usize) -> io::Result<libc::flock> {
    // SAFETY: the structure is plain numbers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_whence, lock.l_start, lock.l_len) = (libc::F_WRLCK as _, libc::SEEK_SET as _, byte as _, 1);
    // SAFETY: both lock commands take a pointer to this structure.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

/// Locks a byte until this process ends, however it ends. Unlike a process id, a lock is not kept by a zombie.
pub fn hold_lock(file: &File, byte: usize) -> io::Result<()> {
    lock_request(file, libc::F_SETLK, byte).map(drop)
}

/// Whether no other process holds the lock on a byte.
pub fn is_unlocked(file: &File, byte: usize) -> bool {
    lock_request(file, libc::F_GETLK, byte).is_ok_and(|lock| lock.l_type == libc::F_UNLCK as libc::c_short)
}
