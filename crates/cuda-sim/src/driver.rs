//! The driver's devices, memory, streams and events.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use shardline_cuda::api::driver::sys::CUresult::*;
use shardline_cuda::api::driver::*;

use crate::faults::ODD_GPU;
use crate::kernel::{cuFuncGetParamInfo, cuFuncSetAttribute, cuLaunchKernel, cuModuleGetFunction, cuModuleLoadData};
use crate::machine::{HAS_CONTEXT, Item, Machine, Position, lock_without_context, machine, wait_for};
use crate::memory::Memory;
use crate::settings::SETTINGS;
use crate::{Outcome, refuse, require};

shardline_cuda::driver_functions!(crate::export_table);

static IS_INITIALIZED: AtomicBool = AtomicBool::new(false);

fn cuInit(flags: c_uint) -> Outcome {
    require!(flags == 0, CUDA_ERROR_INVALID_VALUE, "cuInit takes no flags");
    IS_INITIALIZED.store(SETTINGS.gpus > 0, SeqCst);
    if SETTINGS.gpus > 0 { Ok(()) } else { Err(CUDA_ERROR_NO_DEVICE as u32) }
}

unsafe fn cuDriverGetVersion(version: *mut c_int) -> Outcome {
    // Kernels pass their trials in a dry run without running. Those verdicts must not count for other runs.
    *version = SETTINGS.cuda + 10 * c_int::from(SETTINGS.dry);
    Ok(())
}

unsafe fn cuGetErrorString(status: CUresult, text: *mut *const c_char) -> Outcome {
    let known: [(sys::CUresult, &CStr); 6] = [
        (CUDA_ERROR_INVALID_VALUE, c"invalid argument"),
        (CUDA_ERROR_OUT_OF_MEMORY, c"out of memory"),
        (CUDA_ERROR_ILLEGAL_ADDRESS, c"illegal address"),
        (CUDA_ERROR_MISALIGNED_ADDRESS, c"misaligned address"),
        (CUDA_ERROR_LAUNCH_FAILED, c"the launch failed"),
        (CUDA_ERROR_LAUNCH_TIMEOUT, c"deadlock"),
    ];
    *text =
        known.iter().find(|(code, _)| *code as u32 == status).map_or(c"see standard error", |found| found.1).as_ptr();
    Ok(())
}

fn check_device(device: CUdevice) -> Outcome {
    require!(IS_INITIALIZED.load(SeqCst), CUDA_ERROR_NOT_INITIALIZED, "cuInit was not called");
    require!((0..SETTINGS.gpus as i32).contains(&device), CUDA_ERROR_INVALID_DEVICE, "there is no device {device}");
    Ok(())
}

unsafe fn cuDeviceGetCount(count: *mut c_int) -> Outcome {
    check_device(0).map(|()| *count = SETTINGS.gpus as i32)
}

unsafe fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> Outcome {
    check_device(ordinal).map(|()| *device = ordinal)
}

unsafe fn cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice) -> Outcome {
    let text = if *ODD_GPU == Some(device) { c"Odd simulated GPU" } else { c"Simulated GPU" };
    check_device(device).map(|()| name.copy_from(text.as_ptr(), (text.count_bytes() + 1).min(length as usize)))
}

unsafe fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice) -> Outcome {
    use CUdevice_attribute::*;
    check_device(device)?;
    *value = match attribute {
        // So few that small inputs already give a block several tiles.
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 2,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => SETTINGS.capability / 10,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => SETTINGS.capability % 10,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => (SETTINGS.shared << 10) as i32,
        _ => return Err(refuse(CUDA_ERROR_NOT_SUPPORTED as u32, format!("{attribute:?} is not simulated"))),
    };
    Ok(())
}

unsafe fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) -> Outcome {
    check_device(device).map(|()| *bytes = Memory::capacity())
}

unsafe fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) -> Outcome {
    check_device(device)?;
    let used = *lock_without_context().ordinal.get_or_insert(device);
    require!(used == device, CUDA_ERROR_NOT_SUPPORTED, "a process has one simulated GPU");
    *context = (device as usize + 1) as _;
    Ok(())
}

fn cuCtxSetCurrent(context: CUcontext) -> Outcome {
    let is_retained = lock_without_context().ordinal == Some(context as i32 - 1);
    require!(is_retained || context.is_null(), CUDA_ERROR_INVALID_CONTEXT, "{context:?} is not a context");
    HAS_CONTEXT.set(is_retained);
    Ok(())
}

fn cuCtxSynchronize() -> Outcome {
    let ends = machine()?.all_ends()?;
    wait_for(&ends)
}

unsafe fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> Outcome {
    (*free, *total) = (Memory::capacity() - machine()?.memory.used, Memory::capacity());
    Ok(())
}

unsafe fn cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize) -> Outcome {
    machine()?.memory.allocate(bytes).map(|found| *address = found as u64)
}

/// The manual does not promise that it waits for queued work, so it does not.
fn cuMemFree_v2(address: CUdeviceptr) -> Outcome {
    machine()?.memory.free(address as usize)
}

unsafe fn cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, _flags: c_uint) -> Outcome {
    *pointer = libc::calloc(bytes, 1);
    machine()?.pinned.push(*pointer as usize..*pointer as usize + bytes);
    Ok(())
}

fn cuMemHostRegister_v2(pointer: *mut c_void, bytes: usize, _flags: c_uint) -> Outcome {
    let (new, machine) = (pointer as usize..pointer as usize + bytes, &mut *machine()?);
    require!(!new.is_empty(), CUDA_ERROR_INVALID_VALUE, "no bytes to pin");
    let is_new = machine.pinned.iter().all(|old| old.end <= new.start || new.end <= old.start);
    require!(is_new, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "a part of this range is pinned already");
    machine.pinned.push(new);
    Ok(())
}

/// Pinned memory is read or written only when the copy runs.
fn queue_copy(host: usize, device: usize, bytes: usize, stream: CUstream, is_upload: bool) -> Outcome {
    let mut machine = machine()?;
    let is_pinned = machine.pinned.iter().any(|range| range.contains(&host) && host + bytes <= range.end);
    require!(is_pinned, CUDA_ERROR_INVALID_VALUE, "an asynchronous copy with host memory that is not pinned");
    require!(machine.memory.holds(device, bytes), CUDA_ERROR_INVALID_VALUE, "a copy reaches outside every allocation");
    machine.queue(stream as usize, move |memory, _| {
        let device = memory.bytes("a copy", device, bytes)?;
        // SAFETY: the range is pinned, which is never freed, and the caller leaves it alone until the copy has run.
        let host = unsafe { std::slice::from_raw_parts_mut(host as *mut u8, bytes) };
        if is_upload {
            device.copy_from_slice(host)
        } else {
            host.copy_from_slice(device)
        };
        Ok(())
    })
}

fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream) -> Outcome {
    queue_copy(from as usize, to as usize, bytes, stream, true)
}

fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream) -> Outcome {
    queue_copy(to as usize, from as usize, bytes, stream, false)
}

unsafe fn cuStreamCreateWithPriority(stream: *mut CUstream, _flags: c_uint, _priority: c_int) -> Outcome {
    *stream = machine()?.new_stream() as _;
    Ok(())
}

fn recorded(machine: &mut Machine, event: CUevent) -> Outcome<&mut Option<Position>> {
    let found = machine.events.get_mut(&(event as usize));
    found.ok_or_else(|| refuse(CUDA_ERROR_INVALID_HANDLE as u32, format!("{event:?} is not an event")))
}

fn cuStreamWaitEvent(stream: CUstream, event: CUevent, _flags: c_uint) -> Outcome {
    let machine = &mut *machine()?;
    let position = recorded(machine, event)?.filter(|_| !SETTINGS.lost_waits);
    position.map_or(Ok(()), |position| machine.push(stream as usize, Item::Wait(position)))
}

unsafe fn cuEventCreate(event: *mut CUevent, _flags: c_uint) -> Outcome {
    let machine = &mut *machine()?;
    machine.events_made += 1;
    machine.events.insert(machine.events_made, None);
    *event = machine.events_made as _;
    Ok(())
}

fn cuEventRecord(event: CUevent, stream: CUstream) -> Outcome {
    let machine = &mut *machine()?;
    *recorded(machine, event)? = Some(machine.end_of(stream as usize)?);
    Ok(())
}

fn cuEventQuery(event: CUevent) -> Outcome {
    let machine = &mut *machine()?;
    let position = *recorded(machine, event)?;
    if machine.advance(position.as_slice())? { Ok(()) } else { Err(CUDA_ERROR_NOT_READY as u32) }
}

fn cuEventSynchronize(event: CUevent) -> Outcome {
    let position = *recorded(&mut *machine()?, event)?;
    wait_for(position.as_slice())
}

fn cuEventDestroy_v2(event: CUevent) -> Outcome {
    let machine = &mut *machine()?;
    recorded(machine, event)?;
    machine.events.remove(&(event as usize));
    Ok(())
}
