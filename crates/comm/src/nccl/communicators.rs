//! A rank's NCCL communicators, one for each group. No call here blocks, so a failure can always be noticed.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardline_core::{DType, Result, Tensor, error};
use shardline_cuda::api::nccl::{IN_PROGRESS, Nccl, ncclDataType_t, ncclRedOp_t, ncclUniqueId, nonblocking_config};
use shardline_cuda::{Stream, call};

use super::plan::Call;

pub type UniqueId = [u8; size_of::<ncclUniqueId>()];

pub struct Communicators {
    nccl: &'static Nccl,
    /// Sorted, so that all ranks close the ones that they share in one order.
    handles: BTreeMap<Arc<[usize]>, usize>,
}

fn number_type(tensor: &Tensor) -> ncclDataType_t {
    match tensor.dtype() {
        DType::F64 => ncclDataType_t::ncclFloat64,
        DType::I32 => ncclDataType_t::ncclInt32,
        DType::I64 => ncclDataType_t::ncclInt64,
        _ => ncclDataType_t::ncclFloat32,
    }
}

impl Communicators {
    pub fn new() -> Result<Self> {
        Ok(Self { nccl: Nccl::get()?, handles: BTreeMap::new() })
    }

    /// What the first member of a new group sends to the others.
    pub fn unique_id() -> Result<UniqueId> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: it writes one id.
        unsafe { call!(Nccl::get()?, ncclGetUniqueId(&mut id)) }?;
        Ok(bytemuck::cast(id.internal))
    }

    /// Starts to connect. The GPU's context must be current.
    pub fn connect(&mut self, members: &Arc<[usize]>, rank: usize, id: UniqueId) -> Result<()> {
        let (id, mut config) = (ncclUniqueId { internal: bytemuck::cast(id) }, nonblocking_config());
        // NCCL may write the handle from a thread of its own, so its place must outlive this call.
        let handle = Box::leak(Box::new(std::ptr::null_mut()));
        // SAFETY: the config is copied during the call, and the handle's place is never freed.
        let started = unsafe {
            call!(self.nccl, ncclCommInitRankConfig(handle, members.len() as i32, id, rank as i32, &mut config))
        };
        if !handle.is_null() {
            self.handles.insert(members.clone(), *handle as usize);
        }
        started
    }

    /// Whether no communicator is in the middle of a call. It fails if one has met an error since.
    pub fn are_ready(&self) -> Result<bool> {
        self.handles.values().try_fold(true, |ready, &handle| {
            let mut status = 0;
            // SAFETY: the communicator is alive.
            unsafe { call!(self.nccl, ncclCommGetAsyncError(handle as _, &mut status)) }?;
            self.nccl.check("NCCL", status).map(|()| ready && status != IN_PROGRESS)
        })
    }

    /// Starts to put `calls` into `stream`, as one launch. They are there once the communicators are ready again.
    pub fn enqueue(&self, members: &[usize], calls: &[Call], stream: Stream) -> Result<()> {
        let comm = *self.handles.get(members).ok_or_else(|| error!(Transport, "NCCL was shut down"))? as _;
        let (nccl, stream, byte, sum) =
            (self.nccl, stream.raw()?.cast(), ncclDataType_t::ncclUint8, ncclRedOp_t::ncclSum);
        let enqueue = |call: &Call| {
            let [source, target] = call.ends().map(|tensor| tensor.map_or(0, Tensor::address) as *mut _);
            // SAFETY: the plan has given each buffer the size that the call needs, and holds it until the work is done.
            unsafe {
                match call {
                    Call::AllGather { from, .. } => {
                        call!(nccl, ncclAllGather(source, target, from.bytes(), byte, comm, stream))
                    }
                    Call::AllReduce { to, .. } => {
                        call!(nccl, ncclAllReduce(source, target, to.len(), number_type(to), sum, comm, stream))
                    }
                    Call::ReduceScatter { to, .. } => {
                        call!(nccl, ncclReduceScatter(source, target, to.len(), number_type(to), sum, comm, stream))
                    }
                    Call::Broadcast { to, root, .. } => {
                        call!(nccl, ncclBroadcast(source, target, to.bytes(), byte, *root as i32, comm, stream))
                    }
                    Call::Send { from, peer } => {
                        call!(nccl, ncclSend(source, from.bytes(), byte, *peer as i32, comm, stream))
                    }
                    Call::Receive { to, peer } => {
                        call!(nccl, ncclRecv(target, to.bytes(), byte, *peer as i32, comm, stream))
                    }
                }
            }
        };
        // SAFETY: they take no arguments, and the group is closed whatever happens in it.
        unsafe {
            call!(nccl, ncclGroupStart())?;
            let queued = calls.iter().try_for_each(enqueue);
            queued.and(call!(nccl, ncclGroupEnd()))
        }
    }

    /// Starts to flush what this rank has sent on its communicator number `index`, and says whether there is one.
    pub fn finalize(&self, index: usize) -> Result<bool> {
        let Some(&handle) = self.handles.values().nth(index) else { return Ok(false) };
        // SAFETY: the communicator is alive.
        unsafe { call!(self.nccl, ncclCommFinalize(handle as _)) }.map(|()| true)
    }

    pub fn destroy(&mut self) {
        for (_, handle) in std::mem::take(&mut self.handles) {
            // SAFETY: the communicator is not used again.
            unsafe { (self.nccl.ncclCommDestroy)(handle as _) };
        }
    }

    /// Ends all their kernels, finished or not.
    pub fn abort(&mut self) {
        let abort = self.nccl.ncclCommAbort;
        // An abort waits for the communicator's kernels, which may be queued behind those of another.
        std::thread::scope(|scope| {
            for (_, handle) in std::mem::take(&mut self.handles) {
                // SAFETY: the communicator is not used again.
                scope.spawn(move || unsafe { abort(handle as _) });
            }
        });
    }
}
