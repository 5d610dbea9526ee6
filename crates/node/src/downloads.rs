//! Downloads that are started now and read later. They are held by number, like collectives in flight.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use napi::bindgen_prelude::Uint8Array;
use napi_derive::napi;
use shardline_core::{Download, ensure, error};

use crate::boundary::{Handle, Result, guard, tensor};

pub type DownloadHandle = f64;

thread_local! {
    static DOWNLOADS: RefCell<HashMap<u64, Download>> = RefCell::default();
    static ISSUED: Cell<u64> = const { Cell::new(0) };
}

fn take(download: DownloadHandle) -> Option<Download> {
    DOWNLOADS.with_borrow_mut(|downloads| downloads.remove(&(download as u64)))
}

#[napi]
pub fn start_download(source: Handle) -> Result<DownloadHandle> {
    guard(|| {
        let (source, number) = (tensor(source)?, ISSUED.replace(ISSUED.get() + 1));
        let download = source.device().start_download(&source)?;
        DOWNLOADS.with_borrow_mut(|downloads| downloads.insert(number, download));
        Ok(number as DownloadHandle)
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
