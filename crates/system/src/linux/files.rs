use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use crate::temporary;

/// While it and its file live, this user's other processes can open the file with [`open_offered`].
pub struct Offer {
    pub number: u32,
}

/// An empty file for shared memory. Once the offer is dropped it has no name, and so is gone with its last descriptor.
pub fn shared_file() -> io::Result<(File, Offer)> {
    // SAFETY: the name is a C string. This is a bare system call because older C libraries lack the function.
    let file = match unsafe { libc::syscall(libc::SYS_memfd_create, c"shardline".as_ptr(), libc::MFD_CLOEXEC) } {
        // Some sandboxes forbid the call.
        ..0 => temporary::create().and_then(|(file, number)| temporary::remove(number).map(|()| file))?,
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor => unsafe { File::from_raw_fd(descriptor as i32) },
    };
    let number = file.as_raw_fd() as u32;
    Ok((file, Offer { number }))
}

pub fn open_offered(process: u32, number: u32) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(format!("/proc/{process}/fd/{number}"))
}

/// Has the disk start on what is written so far, so that the final sync has little left to wait for.
pub fn start_flushing(file: &File) {
    // SAFETY: the call takes no memory, and the descriptor is open. The final sync reports any failure.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
