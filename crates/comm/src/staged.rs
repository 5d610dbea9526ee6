//! Collectives of GPU tensors by way of the host: slow, but it serves ranks that share a GPU, which NCCL refuses.

use shardline_core::{DeviceRef, Result, Tensor};

use crate::Collective;
use crate::transport::Role;

/// Calls `run` with the collective on host copies of its tensors, and copies the results back.
pub fn run_staged(
    mut collective: Collective,
    host: DeviceRef,
    run: impl FnOnce(&Collective) -> Result<()>,
) -> Result<()> {
    let mut results = Vec::new();
    for (tensor, role) in collective.tensors_mut().into_iter().filter(|(tensor, _)| !tensor.device().is_host()) {
        let copy = match role {
            Role::Written => Tensor::empty(host, tensor.shape(), tensor.dtype())?,
            Role::Read | Role::Updated => tensor.to_device(host)?,
        };
        let original = std::mem::replace(tensor, copy.clone());
        results.extend((role != Role::Read).then_some((original, copy)));
    }
    run(&collective)?;
    results.into_iter().try_for_each(|(original, copy)| original.write_bytes(&copy.to_bytes()?))
}
