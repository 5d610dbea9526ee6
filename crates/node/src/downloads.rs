//! Downloads that are started now and read later.

use std::cell::RefCell;

use napi::bindgen_prelude::Uint8Array;
use napi_derive::napi;
use shardline_core::{Download, ensure, error};

use crate::boundary::{Handle, Result, guard, tensor};
use crate::numbered::Numbered;

pub type DownloadHandle = f64;

thread_local! {
static DOWNLOADS: RefCell<Numbered<Download>> = RefCell::default();
}

fn take(download: DownloadHandle) -> Option<Download> {
    DOWNLOADS.with_borrow_mut(|downloads| downloads.remove(download))
}

#[napi]
pub fn start_download(source: Handle) -> Result<DownloadHandle> {
    guard(|| {
        let source = tensor(source)?;
        let download = source.device().start_download(&source)?;
        Ok(DOWNLOADS.with_borrow_mut(|downloads| downloads.insert(download)))
    })
}

#[napi]
pub fn finish_download(download: DownloadHandle, mut into: Uint8Array) -> Result<()> {
    guard(|| {
        let bytes = take(download).ok_or_else(|| error!(Freed, "this download was read or disposed"))?()?;
        ensure!(bytes.len() == into.len(), Shape, "the download has {} bytes, not {}", bytes.len(), into.len());
        // SAFETY: JavaScript does not run during this call, so nothing else uses the array.
        unsafe { into.as_mut() }.copy_from_slice(&bytes);
        Ok(())
    })
}

#[napi]
pub fn close_download(download: DownloadHandle) -> Result<()> {
    guard(|| {
        take(download);
        Ok(())
    })
}
