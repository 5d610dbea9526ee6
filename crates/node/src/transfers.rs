//! Copies between the CPU and the GPU that are started now and awaited later.

use std::cell::RefCell;

use napi_derive::napi;
use shardline_cuda::Transfer;

use crate::boundary::{Handle, Result, guard, tensor};
use crate::cuda::cuda;
use crate::numbered::Numbered;

pub type TransferHandle = f64;

thread_local! {
    static TRANSFERS: RefCell<Numbered<Transfer>> = RefCell::default();
}

/// Nothing may write the source or use the target until `finishTransfer`.
#[napi]
pub fn start_transfer(source: Handle, target: Handle) -> Result<TransferHandle> {
    guard(|| {
        let transfer = cuda()?.start_transfer(&tensor(source)?, &tensor(target)?)?;
        Ok(TRANSFERS.with_borrow_mut(|transfers| transfers.insert(transfer)))
    })
}

/// Doing so again has no effect.
#[napi]
pub fn finish_transfer(transfer: TransferHandle) -> Result<()> {
    guard(|| TRANSFERS.with_borrow_mut(|transfers| transfers.remove(transfer)).map_or(Ok(()), Transfer::finish))
}
