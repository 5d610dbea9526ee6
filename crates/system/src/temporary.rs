//! Files in the temporary folder that only this user can open.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

pub fn path_of(process: u32, number: u32) -> PathBuf {
    std::env::temp_dir().join(format!("shardline-{process}-{number}"))
}

/// A new file, and the number in its name.
pub fn create() -> io::Result<(File, u32)> {
    static CREATED: AtomicU32 = AtomicU32::new(0);
    loop {
        let number = CREATED.fetch_add(1, Ordering::Relaxed);
        let path = path_of(std::process::id(), number);
        match OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
            opened => return opened.map(|file| (file, number)),
        }
    }
}

pub fn remove(number: u32) -> io::Result<()> {
    std::fs::remove_file(path_of(std::process::id(), number))
}
