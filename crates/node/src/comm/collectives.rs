//! Tensor collectives.

use napi::bindgen_prelude::External;
use napi_derive::napi;
use shardline_comm::{ReducePart, Work};
use shardline_core::{self as core, Tensor, error};

use super::groups::NativeGroup;
use crate::boundary::{Handle, Result, guard, optional_tensor, register, size, sizes, tensor};

#[napi]
pub fn all_reduce(group: &External<NativeGroup>, label: String, input: Handle, op: String) -> Result<Handle> {
    guard(|| group.all_reduce(&label, &tensor(input)?, op.parse()?).map(register))
}

#[napi]
pub fn all_gather(group: &External<NativeGroup>, label: String, input: Handle) -> Result<Handle> {
    guard(|| group.all_gather(&label, &tensor(input)?).map(register))
}

#[napi]
pub fn reduce_scatter(group: &External<NativeGroup>, label: String, input: Handle) -> Result<Handle> {
    guard(|| group.reduce_scatter(&label, &tensor(input)?).map(register))
}

#[napi]
pub fn broadcast_from_root(group: &External<NativeGroup>, label: String, input: Handle, root: f64) -> Result<Handle> {
    guard(|| group.broadcast(&label, &tensor(input)?, size("the root", root)?).map(register))
}

#[napi]
pub fn reduce_to_root(group: &External<NativeGroup>, label: String, input: Handle, root: f64) -> Result<Handle> {
    guard(|| group.reduce(&label, &tensor(input)?, size("the root", root)?).map(register))
}

#[napi]
pub fn all_to_all(
    group: &External<NativeGroup>,
    label: String,
    input: Handle,
    send: Vec<f64>,
    receive: Vec<f64>,
) -> Result<Handle> {
    guard(|| {
        let (send, receive) = (sizes("a send count", &send)?, sizes("a receive count", &receive)?);
        group.all_to_all(&label, &tensor(input)?, &send, &receive).map(register)
    })
}

/// A collective in flight and its results, until it is waited for or closed.
pub struct NativeWork(Option<(Work, Vec<Tensor>)>);

#[napi(object)]
pub struct GatherHandles {
    pub shard: Handle,
    pub shape: Vec<f64>,
}

#[napi]
pub fn start_gather(
    group: &External<NativeGroup>,
    label: String,
    parts: Vec<GatherHandles>,
) -> Result<External<NativeWork>> {
    guard(|| {
        let part = |part: &GatherHandles| Ok((tensor(part.shard)?, sizes("a dimension", &part.shape)?));
        let parts = parts.iter().map(part).collect::<core::Result<Vec<_>>>()?;
        Ok(External::new(NativeWork(Some(group.start_gather(&label, &parts)?))))
    })
}

#[napi(object)]
pub struct ReduceHandles {
    pub full: Option<Handle>,
    pub length: f64,
    pub shard: Handle,
    pub accumulate: bool,
}

#[napi]
pub fn start_reduce(
    group: &External<NativeGroup>,
    label: String,
    parts: Vec<ReduceHandles>,
) -> Result<External<NativeWork>> {
    guard(|| {
        let part = |ReduceHandles { full, length, shard, accumulate }| {
            let (full, length, shard) = (optional_tensor(full)?, size("a length", length)?, tensor(shard)?);
            Ok(ReducePart { full, length, shard, accumulate })
        };
        let parts = parts.into_iter().map(part).collect::<core::Result<_>>()?;
        Ok(External::new(NativeWork(Some((group.start_reduce(&label, parts)?, Vec::new())))))
    })
}

#[napi]
pub fn is_work_done(work: &External<NativeWork>) -> Result<bool> {
    guard(|| Ok(work.0.as_ref().is_none_or(|(work, _)| work.is_done())))
}

/// Waits, hands over the results and closes the work.
#[napi]
pub fn wait_for_work(work: &mut External<NativeWork>) -> Result<Vec<Handle>> {
    guard(|| {
        let (work, results) = work.0.take().ok_or_else(|| error!(Freed, "this work was waited for or disposed"))?;
        work.wait()?;
        Ok(results.into_iter().map(register).collect())
    })
}

#[napi]
pub fn close_work(work: &mut External<NativeWork>) -> Result<()> {
    guard(|| {
        work.0 = None;
        Ok(())
    })
}
