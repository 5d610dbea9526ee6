use std::sync::LazyLock;

use napi_derive::napi;
use shardline_core::{self as core, DeviceRef, error};
use shardline_cpu::{Cpu, Isa};

use crate::boundary::{DeviceName, Result, guard, size};

static CPU: LazyLock<core::Result<&'static Cpu>> = LazyLock::new(|| {
    let isa = Isa::choose(std::env::var("SHARDLINE_SIMD").ok().as_deref())?;
    Cpu::start(isa, core_count() as usize)
});

pub fn cpu() -> core::Result<&'static Cpu> {
    CPU.clone()
}

pub fn device(name: &str) -> core::Result<DeviceRef> {
    match name {
        "cpu" => Ok(cpu()?),
        "cuda" => Ok(crate::cuda::cuda()?),
        _ => Err(error!(Device, "there is no device {name:?}; use \"cpu\" or \"cuda\"")),
    }
}

/// The cores that this process may use. Unlike Node's count, it heeds a container's quota on every version.
#[napi]
pub fn core_count() -> u32 {
    std::thread::available_parallelism().map_or(1, usize::from) as u32
}

#[napi(object)]
pub struct CpuSettings {
    pub simd: String,
    pub threads: u32,
}

#[napi]
pub fn cpu_settings() -> Result<CpuSettings> {
    guard(|| Ok(CpuSettings { simd: cpu()?.isa().name().into(), threads: cpu()?.pool().threads() as u32 }))
}

#[napi]
pub fn set_threads(threads: f64) -> Result<()> {
    guard(|| cpu()?.set_threads(size("threads", threads)?))
}

#[napi]
pub fn cpu_operation_rate() -> Result<f64> {
    guard(|| Ok(cpu()?.operation_rate()))
}

#[napi(object)]
pub struct MemoryUse {
    pub live: f64,
    pub peak: f64,
    pub held: f64,
    pub limit: f64,
}

#[napi]
pub fn memory_use(name: DeviceName) -> Result<MemoryUse> {
    guard(|| {
        let core::MemoryUse { live, peak, held, limit } = device(&name)?.memory_use();
        Ok(MemoryUse { live: live as f64, peak: peak as f64, held: held as f64, limit: limit as f64 })
    })
}

#[napi]
pub fn reset_peak_memory(name: DeviceName) -> Result<()> {
    guard(|| device(&name).map(|device| device.reset_peak_memory()))
}

#[napi]
pub fn set_memory_limit(name: DeviceName, bytes: f64) -> Result<()> {
    guard(|| {
        device(&name)?.set_memory_limit(size("the memory limit", bytes)?);
        Ok(())
    })
}
