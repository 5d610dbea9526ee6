//! The operating system's part: nameless files, mappings, futexes and signs of life. All that is not portable is here.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

/// A file that has no name, and so is gone with its last descriptor.
pub fn nameless_file() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"shardline".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor >= 0 {
            // SAFETY: the descriptor is new, so nothing else owns it.
            return Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(descriptor) });
        }
    }
    unlinked_file()
}

fn unlinked_file() -> io::Result<File> {
    static CREATED: AtomicU32 = AtomicU32::new(0);
    loop {
        let name = format!("shardline-{}-{}", std::process::id(), CREATED.fetch_add(1, Ordering::Relaxed));
        let path = std::env::temp_dir().join(name);
        match OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
            opened => return opened.and_then(|file| std::fs::remove_file(&path).map(|()| file)),
        }
    }
}

/// A new descriptor of the file that `descriptor` stands for, which child processes do not inherit.
pub fn duplicate(descriptor: i32) -> io::Result<File> {
    // SAFETY: any number may be passed; one that is not open is an error.
    match unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        copy => Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(copy) }),
    }
}

pub fn open_descriptor_of(process: u32, descriptor: u32) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"))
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
    lock_request(file, libc::F_GETLK, byte).is_ok_and(|lock| i32::from(lock.l_type) == i32::from(libc::F_UNLCK as i16))
}

/// Kills this process soon after `parent` stops being its parent, whatever its other threads are doing.
pub fn die_with_parent(parent: u32) -> shardline_core::Result<()> {
    crate::queue::spawn("shardline-tether", move || {
        while std::os::unix::process::parent_id() == parent {
            std::thread::sleep(Duration::from_millis(200));
        }
        // SAFETY: the call has no memory effects.
        unsafe { libc::kill(libc::getpid(), libc::SIGKILL) };
    })
}

/// Sleeps while `word` holds `expected`. It returns after a quarter of a second at most, in case the process that
/// changed the word was killed before it could wake anyone.
#[cfg(target_os = "linux")]
pub fn sleep_on(word: &AtomicU32, expected: u32) {
    let limit = libc::timespec { tv_sec: 0, tv_nsec: 250_000_000 };
    // SAFETY: the kernel only reads the word and the limit.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, &raw const limit) };
}

#[cfg(target_os = "linux")]
pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel uses the address only as a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Without futexes, sleepers poll.
#[cfg(not(target_os = "linux"))]
pub fn sleep_on(word: &AtomicU32, expected: u32) {
    if word.load(Ordering::SeqCst) == expected {
        std::thread::sleep(Duration::from_micros(100));
    }
}

#[cfg(not(target_os = "linux"))]
pub fn wake_all(_: &AtomicU32) {}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn the_fallback_file_has_no_name_and_can_be_shared() {
        let file = unlinked_file().unwrap();
        assert_eq!(file.metadata().unwrap().nlink(), 0);
        file.write_all_at(&[7; 64], 0).unwrap();
        let mapping = Mapping::new(&duplicate(file.as_raw_fd()).unwrap(), 64).unwrap();
        // SAFETY: the mapping has 64 bytes.
        assert_eq!(unsafe { *(mapping.address as *const u8) }, 7);
    }
}
