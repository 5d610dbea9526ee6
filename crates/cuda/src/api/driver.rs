pub use std::ffi::{c_char, c_int, c_uint, c_void};

pub use cudarc::driver::sys;
use shardline_core::{Result, error};
pub use sys::{CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUfunction_attribute};
pub use sys::{CUmodule, CUstream};

pub type CUresult = u32;

#[macro_export]
macro_rules! driver_functions {
    ($then:path) => {
        $then! {
            Driver;
            fn cuInit(flags: c_uint) -> CUresult;
            fn cuDriverGetVersion(version: *mut c_int) -> CUresult;
            fn cuGetErrorString(status: CUresult, text: *mut *const c_char) -> CUresult;
            fn cuDeviceGetCount(count: *mut c_int) -> CUresult;
            fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> CUresult;
            fn cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice) -> CUresult;
            fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice) -> CUresult;
            fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) -> CUresult;
            fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) -> CUresult;
            fn cuCtxSetCurrent(context: CUcontext) -> CUresult;
            fn cuCtxSynchronize() -> CUresult;
            fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> CUresult;
            fn cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize) -> CUresult;
            fn cuMemFree_v2(address: CUdeviceptr) -> CUresult;
            fn cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: c_uint) -> CUresult;
            fn cuMemHostRegister_v2(pointer: *mut c_void, bytes: usize, flags: c_uint) -> CUresult;
            fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream) -> CUresult;
            fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream) -> CUresult;
            fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int) -> CUresult;
            fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> CUresult;
            fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> CUresult;
            fn cuEventRecord(event: CUevent, stream: CUstream) -> CUresult;
            fn cuEventQuery(event: CUevent) -> CUresult;
            fn cuEventSynchronize(event: CUevent) -> CUresult;
            fn cuEventDestroy_v2(event: CUevent) -> CUresult;
            fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) -> CUresult;
            fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) -> CUresult;
            fn cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int) -> CUresult;
            fn cuFuncGetParamInfo(function: CUfunction, index: usize, offset: *mut usize, size: *mut usize) -> CUresult;
            fn cuLaunchKernel(
                function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
                block_z: c_uint, shared: c_uint, stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
            ) -> CUresult;
        }
    };
}
driver_functions!(super::define_table);

impl Driver {
    pub fn check(&self, function: &str, status: CUresult) -> Result<()> {
        if status == sys::CUresult::CUDA_SUCCESS as u32 {
            return Ok(());
        }
        if status == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32 {
            let fix = "see with nvidia-smi what else uses it, or lower --micro-batch-tokens";
            return Err(error!(OutOfMemory, "cuda: the GPU has no memory left for {function}; {fix}"));
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves the pointer null, or points it at a static string.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            super::text(text)
        };
        Err(error!(Device, "cuda: {function} failed: {text} (error {status})"))
    }

    /// The newest CUDA that the driver supports, as major and minor version.
    pub fn version(&self) -> Result<[i32; 2]> {
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { crate::call!(self, cuDriverGetVersion(&mut version)) }?;
        Ok([version / 1000, version % 1000 / 10])
    }
}
