use std::cell::RefCell;
use std::sync::LazyLock;

use napi_derive::napi;
use shardline_core::{self as core, DType, DeviceRef, ensure, error};
use shardline_cpu::gemm::bf16::Kernel;
use shardline_cpu::{Cpu, Isa};
use shardline_cuda::Cuda;

use crate::boundary::{DeviceName, Result, guard, size};

static CPU: LazyLock<core::Result<&'static Cpu>> = LazyLock::new(|| {
    let isa = Isa::choose(std::env::var("SHARDLINE_SIMD").ok().as_deref())?;
    let bf16 = std::env::var("SHARDLINE_BF16").map_or(Ok(Kernel::preferred(isa)), |name| Kernel::named(&name))?;
    Cpu::start_with(isa, bf16, core_count() as usize)
});

static META_CPU: LazyLock<core::Result<&'static Cpu>> = LazyLock::new(|| CPU.clone()?.start_meta(1));

thread_local! {
    /// The names that mean a meta device for now.
    static META: RefCell<Vec<DeviceName>> = RefCell::default();
}

pub fn is_meta(name: &str) -> bool {
    META.with_borrow(|meta| meta.iter().any(|one| one == name))
}

pub fn cpu() -> core::Result<&'static Cpu> {
    if is_meta("cpu") { META_CPU.clone() } else { CPU.clone() }
}

pub fn device(name: &str) -> core::Result<DeviceRef> {
    match name {
        "cpu" => Ok(cpu()?),
        "cuda" => Ok(crate::cuda::cuda()?),
        _ => Err(error!(Device, "there is no device {name:?}; use \"cpu\" or \"cuda\"")),
    }
}

/// Makes each of `names` mean its meta device, with a fresh peak and no limit, until `leaveMeta`.
#[napi]
pub fn enter_meta(names: Vec<DeviceName>) -> Result<()> {
    guard(|| {
        ensure!(META.with_borrow(Vec::is_empty), Device, "a meta device is in use already; dispose of it first");
        for name in &names {
            match name.as_str() {
                "cpu" => META_CPU.clone()?.set_threads(cpu()?.pool().threads()),
                "cuda" => shardline_ops::declare_jobs().and_then(|()| Cuda::meta().release_unused_memory()),
                other => device(other).map(drop),
            }?;
        }
        META.set(names.clone());
        for name in &names {
            let meta = device(name)?;
            meta.set_memory_limit(usize::MAX);
            meta.reset_peak_memory();
        }
        Ok(())
    })
}

#[napi]
pub fn leave_meta() {
    META.set(Vec::new());
}

/// The cores that this process may use. Unlike Node's count, it heeds a container's quota on every version.
#[napi]
pub fn core_count() -> u32 {
    std::thread::available_parallelism().map_or(1, usize::from) as u32
}

#[napi(object)]
pub struct CpuSettings {
    pub simd: String,
    /// The kernel that bf16 matmuls will try, if any.
    pub wanted_bf16: Option<String>,
    pub threads: u32,
}

#[napi]
pub fn cpu_settings() -> Result<CpuSettings> {
    guard(|| {
        let cpu = cpu()?;
        let wanted_bf16 = cpu.bf16().wanted().map(|kernel| kernel.to_string());
        Ok(CpuSettings { simd: cpu.isa().name().into(), wanted_bf16, threads: cpu.pool().threads() as u32 })
    })
}

#[napi(object)]
pub struct Bf16Verdict {
    /// What multiplies bf16 on the CPU.
    pub kernel: String,
    /// Why that is not the wanted one.
    pub fault: Option<String>,
}

/// Tries the wanted kernel, if that is still to do.
#[napi]
pub fn cpu_bf16_verdict() -> Result<Bf16Verdict> {
    guard(|| {
        let choice = cpu()?.bf16();
        let kernel = choice.kernel().map_or(Kernel::WIDENED.into(), |kernel| kernel.to_string());
        Ok(Bf16Verdict { kernel, fault: choice.fault().map(String::from) })
    })
}

#[napi]
pub fn set_threads(threads: f64) -> Result<()> {
    guard(|| cpu()?.set_threads(size("threads", threads)?))
}

#[napi]
pub fn cpu_peak_flops(in_bf16: bool) -> Result<f64> {
    guard(|| Ok(cpu()?.peak_flops(if in_bf16 { DType::BF16 } else { DType::F32 })))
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
