//! Collectives in flight.

use std::cell::RefCell;

use napi_derive::napi;
use shardline_comm::Work;
use shardline_core::{Tensor, error};

use crate::boundary::{Handle, Result, guard, register};
use crate::numbered::Numbered;

pub type WorkHandle = f64;
/// A collective and its results.
type InFlight = (Work, Vec<Tensor>);

thread_local! {
static WORKS: RefCell<Numbered<InFlight>> = RefCell::default();
}

pub fn hold(work: InFlight) -> WorkHandle {
    WORKS.with_borrow_mut(|works| works.insert(work))
}

fn take(work: WorkHandle) -> Option<InFlight> {
    WORKS.with_borrow_mut(|works| works.remove(work))
}

#[napi]
pub fn is_work_done(work: WorkHandle) -> Result<bool> {
    guard(|| Ok(WORKS.with_borrow(|works| works.get(work).is_none_or(|(work, _)| work.is_done()))))
}

/// Waits, hands over the results and closes the work.
#[napi]
pub fn wait_for_work(work: WorkHandle) -> Result<Vec<Handle>> {
    guard(|| {
        let (work, results) = take(work).ok_or_else(|| error!(Freed, "this work was waited for or disposed"))?;
        work.wait()?;
        Ok(results.into_iter().map(register).collect())
    })
}

#[napi]
pub fn close_work(work: WorkHandle) -> Result<()> {
    guard(|| {
        take(work);
        Ok(())
    })
}
