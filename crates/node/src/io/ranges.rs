use std::{fs::File, mem::ManuallyDrop, os::fd::FromRawFd};

use napi_derive::napi;
use shardline_core::{self as core, error};
use shardline_io::FileRange;

use crate::boundary::{DTypeName, Handle, Result, guard, size, tensor};

/// Node opens and closes the files, so that the header and the tensors come from one descriptor.
pub fn borrow_file(fd: f64) -> core::Result<ManuallyDrop<File>> {
    let fd = size("fd", fd)?.try_into().map_err(|_| error!(Argument, "{fd} is not a file descriptor"))?;
    // SAFETY: the file is never dropped, so the descriptor stays its owner's. On one that is closed, calls fail.
    Ok(ManuallyDrop::new(unsafe { File::from_raw_fd(fd) }))
}

fn with_range(
    fd: f64,
    label: &str,
    position: f64,
    dtype: &str,
    body: impl FnOnce(FileRange) -> core::Result<()>,
) -> Result<()> {
    guard(|| {
        let file = borrow_file(fd)?;
        body(FileRange { file: &file, label, position: size("position", position)? as u64, dtype: dtype.parse()? })
    })
}

/// Fills `target` from elements of type `dtype` that start `position` bytes into a file.
#[napi]
pub fn read_range(fd: f64, label: String, position: f64, dtype: DTypeName, target: Handle) -> Result<()> {
    with_range(fd, &label, position, &dtype, |range| range.read_into(&tensor(target)?))
}

#[napi]
pub fn write_range(fd: f64, label: String, position: f64, dtype: DTypeName, source: Handle) -> Result<()> {
    with_range(fd, &label, position, &dtype, |range| range.write(&tensor(source)?))
}
