//! Collectives in flight. They are held by number, since a loop that never yields would pile up externals.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use napi_derive::napi;
use shardline_comm::Work;
use shardline_core::{Tensor, error};

use crate::boundary::{Handle, Result, guard, register};

pub type WorkHandle = f64;
/// A collective and its results.
type InFlight = (Work, Vec<Tensor>);

thread_local! {
    static WORKS: RefCell<HashMap<u64, InFlight>> = RefCell::default();
    static ISSUED: Cell<u64> = const { Cell::new(0) };
}

pub fn hold(work: InFlight) -> WorkHandle {
    let number = ISSUED.replace(ISSUED.get() + 1);
    WORKS.with_borrow_mut(|works| works.insert(number, work));
    number as WorkHandle
}

fn take(work: WorkHandle) -> Option<InFlight> {
    WORKS.with_borrow_mut(|works| works.remove(&(work as u64)))
}

#[napi]
pub fn is_work_done(work: WorkHandle) -> Result<bool> {
    guard(|| Ok(WORKS.with_borrow(|works| works.get(&(work as u64)).is_none_or(|(work, _)| work.is_done()))))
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
