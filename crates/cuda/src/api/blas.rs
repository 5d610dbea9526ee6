pub use std::ffi::{c_char, c_int, c_longlong, c_void};

pub use cudarc::cublas::sys;
use shardline_core::{Result, ensure};
pub use sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t};
pub use sys::{cudaDataType, cudaStream_t, libraryPropertyType};

pub type cublasStatus_t = u32;

#[macro_export]
macro_rules! blas_functions {
    ($then:path) => {
        $then! {
            Blas;
            fn cublasGetProperty(property: libraryPropertyType, value: *mut c_int) -> cublasStatus_t;
            fn cublasGetStatusString(status: cublasStatus_t) -> *const c_char;
            fn cublasCreate_v2(handle: *mut cublasHandle_t) -> cublasStatus_t;
            fn cublasSetStream_v2(handle: cublasHandle_t, stream: cudaStream_t) -> cublasStatus_t;
            fn cublasSetWorkspace_v2(handle: cublasHandle_t, workspace: *mut c_void, bytes: usize) -> cublasStatus_t;
            fn cublasSetMathMode(handle: cublasHandle_t, mode: cublasMath_t) -> cublasStatus_t;
            fn cublasGemmEx(
                handle: cublasHandle_t, op_a: cublasOperation_t, op_b: cublasOperation_t, m: c_int, n: c_int, k: c_int,
                alpha: *const c_void, a: *const c_void, a_type: cudaDataType, lda: c_int,
                b: *const c_void, b_type: cudaDataType, ldb: c_int,
                beta: *const c_void, c: *mut c_void, c_type: cudaDataType, ldc: c_int,
                compute: cublasComputeType_t, algorithm: cublasGemmAlgo_t
            ) -> cublasStatus_t;
            fn cublasGemmStridedBatchedEx(
                handle: cublasHandle_t, op_a: cublasOperation_t, op_b: cublasOperation_t, m: c_int, n: c_int, k: c_int,
                alpha: *const c_void, a: *const c_void, a_type: cudaDataType, lda: c_int, a_stride: c_longlong,
                b: *const c_void, b_type: cudaDataType, ldb: c_int, b_stride: c_longlong,
                beta: *const c_void, c: *mut c_void, c_type: cudaDataType, ldc: c_int, c_stride: c_longlong,
                count: c_int, compute: cublasComputeType_t, algorithm: cublasGemmAlgo_t
            ) -> cublasStatus_t;
        }
    };
}
blas_functions!(super::define_table);

impl Blas {
    pub fn check(&self, function: &str, status: cublasStatus_t) -> Result<()> {
        // SAFETY: the library returns a static string.
        let text = || unsafe { super::text((self.cublasGetStatusString)(status)) };
        let succeeded = status == sys::cublasStatus_t::CUBLAS_STATUS_SUCCESS as u32;
        ensure!(succeeded, Device, "cuda: {function} failed: {}", text());
        Ok(())
    }

    pub fn version(&self) -> Result<[i32; 2]> {
        let mut version = [0; 2];
        let properties = [libraryPropertyType::MAJOR_VERSION, libraryPropertyType::MINOR_VERSION];
        for (property, value) in properties.into_iter().zip(&mut version) {
            // SAFETY: it writes one integer.
            unsafe { crate::call!(self, cublasGetProperty(property, value)) }?;
        }
        Ok(version)
    }
}
