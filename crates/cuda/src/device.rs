use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use shardline_core::{DType, Device, Download, Error, MemoryUse, Result, Tensor};

use crate::allocator::Allocator;
use crate::blas::Multiplier;
use crate::gpu::Context;
use crate::launch::{Arguments, Grid, Kernels};
use crate::staging::Staging;
use crate::{GpuInfo, Stream, lock};

static INSTANCE: OnceLock<Result<Cuda>> = OnceLock::new();

thread_local! {
    static OTHER_STREAM: Cell<Option<Stream>> = const { Cell::new(None) };
}

/// The one GPU of this process.
pub struct Cuda {
    pub name: String,
    visible_gpus: usize,
    compute: Stream,
    allocator: Mutex<Allocator>,
    staging: Staging,
    pub(crate) kernels: Mutex<Kernels>,
    /// Made at the first product, since cuBLAS is slow to start.
    pub(crate) multiplier: Mutex<Option<Multiplier>>,
    pub(crate) uses_tf32: AtomicBool,
    spoiled: OnceLock<Error>,
}

impl Cuda {
    /// Opens the GPU of the rank with this index on its host. With more ranks than GPUs, ranks share them. Later calls
    /// return the same device.
    pub fn open(local_rank: usize) -> Result<&'static Self> {
        let open = || {
            let gpus = GpuInfo::usable()?;
            let gpu = gpus[local_rank % gpus.len()].clone();
            let context = Context::open(&gpu)?;
            let compute = Stream::new(context, false)?;
            Ok(Self {
                allocator: Mutex::new(Allocator::new(context, gpu.memory)),
                staging: Staging::new(compute)?,
                kernels: Mutex::new(Kernels::new(context, gpu.clone())),
                multiplier: Mutex::new(None),
                uses_tf32: AtomicBool::new(false),
                spoiled: OnceLock::new(),
                name: gpu.name,
                visible_gpus: gpus.len(),
                compute,
            })
        };
        INSTANCE.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    /// The device, which is open if any tensor is on it.
    pub fn opened() -> Option<&'static Self> {
        INSTANCE.get()?.as_ref().ok()
    }

    pub fn visible_gpus(&self) -> usize {
        self.visible_gpus
    }

    pub fn compute_stream(&self) -> Stream {
        self.compute
    }

    /// A stream whose work goes ahead of the compute stream's.
    pub fn urgent_stream(&self) -> Result<Stream> {
        Stream::new(self.compute.context, true)
    }

    /// Has the kernels that `body` launches run in `stream`. It must not allocate, upload or multiply matrices.
    pub fn in_stream<T>(&self, stream: Stream, body: impl FnOnce() -> T) -> T {
        let before = OTHER_STREAM.replace(Some(stream));
        let result = body();
        OTHER_STREAM.set(before);
        result
    }

    /// Lets f32 matrix products round their inputs to 10 bits of mantissa, which tensor cores multiply faster.
    pub fn set_tf32(&self, allowed: bool) {
        self.uses_tf32.store(allowed, Relaxed);
    }

    pub fn synchronize(&self) -> Result<()> {
        self.staging.synchronize().and_then(|()| self.check_sound())
    }

    /// Gives cached memory back to the driver, for another library that is about to allocate.
    pub fn release_unused_memory(&self) -> Result<()> {
        lock(&self.allocator).release_unused()
    }

    /// Says that queued work was cut short, so that tensors may hold anything. Reading any now fails with `cause`.
    pub fn spoil(&self, cause: Error) {
        self.spoiled.get_or_init(|| cause);
    }

    fn check_sound(&self) -> Result<()> {
        self.spoiled.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn launch(&self, kernel: &str, grid: Grid, arguments: &mut Arguments) -> Result<()> {
        lock(&self.kernels).launch(kernel, grid, arguments, OTHER_STREAM.get().unwrap_or(self.compute))
    }

    fn shared(&self) -> &'static Self {
        Self::opened().expect("the only instance")
    }

    pub(crate) fn empty(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        Tensor::empty(self.shared(), shape, dtype)
    }

    /// Uploads a list of structs for a kernel to read.
    pub(crate) fn table<T: bytemuck::NoUninit>(&self, entries: &[T]) -> Result<Tensor> {
        Tensor::from_bytes(self.shared(), &[size_of_val(entries)], DType::Bool, bytemuck::cast_slice(entries))
    }
}

impl Device for Cuda {
    fn name(&self) -> &str {
        "cuda"
    }

    fn is_host(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        debug_assert!(OTHER_STREAM.get().is_none());
        lock(&self.allocator).allocate(bytes)
    }

    unsafe fn free(&self, address: usize, bytes: usize) {
        // SAFETY: the caller's promise, and the rule for other streams in this crate's note.
        unsafe { lock(&self.allocator).free(address, bytes) }
    }

    fn upload(&self, bytes: &[u8], target: &Tensor) -> Result<()> {
        self.staging.upload(bytes, target.address())
    }

    fn download(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()> {
        self.staging.download(source.address(), bytes).and_then(|()| self.check_sound())
    }

    fn start_download(&self, source: &Tensor) -> Result<Download> {
        let cuda = self.shared();
        if let Some(download) = cuda.staging.start_download(source.address(), source.bytes())? {
            return Ok(Box::new(|| download.finish().and_then(|bytes| cuda.check_sound().map(|()| bytes))));
        }
        let bytes = source.to_bytes()?;
        Ok(Box::new(|| Ok(bytes)))
    }

    fn begin_snapshot(&self) -> Result<()> {
        self.staging.begin_snapshot()
    }

    fn download_snapshot(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()> {
        self.staging.download_snapshot(source.address(), bytes).and_then(|()| self.check_sound())
    }

    fn memory_use(&self) -> MemoryUse {
        lock(&self.allocator).usage
    }

    fn reset_peak_memory(&self) {
        let usage = &mut lock(&self.allocator).usage;
        usage.peak = usage.live;
    }

    fn set_memory_limit(&self, bytes: usize) {
        lock(&self.allocator).usage.limit = bytes;
    }
}
