use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use shardline_core::gemm::Batch;
use shardline_core::{DType, Device, Download, Error, MemoryUse, Result, Tensor, ensure};

use crate::allocator::Allocator;
use crate::blas::Cublas;
use crate::gpu::Context;
use crate::launch::{Arguments, Grid, Kernels};
use crate::staging::Staging;
use crate::transfers::{Transfer, Transfers};
use crate::trials::{self, Choices, Job, Kernel};
use crate::{GpuInfo, Stream, compiler, lock};

static INSTANCE: OnceLock<Result<Cuda>> = OnceLock::new();

thread_local! {
    static OTHER_STREAM: Cell<Option<Stream>> = const { Cell::new(None) };
}

/// The one GPU of this process, or the meta device that stands in for one.
pub struct Cuda {
    pub name: String,
    pub choices: Choices,
    /// As in [`GpuInfo`].
    pub shared_limit: usize,
    capability: i32,
    allocator: Mutex<Allocator>,
    /// The meta device has none.
    gpu: Option<Gpu>,
    uses_tf32: AtomicBool,
    spoiled: OnceLock<Error>,
}

struct Gpu {
    visible: usize,
    multiprocessors: usize,
    compute: Stream,
    staging: Staging,
    /// Made at the first transfer, which most runs never have.
    transfers: OnceLock<Result<Transfers>>,
    /// Without `wgmma`, and with it.
    kernels: [Mutex<Kernels>; 2],
    /// Made at the first matmul, since cuBLAS is slow to start.
    cublas: Mutex<Option<Cublas>>,
}

impl Cuda {
    fn new(name: &str, capability: i32, memory: usize, card: Option<&GpuInfo>, gpu: Option<Gpu>) -> Self {
        let allocator = Mutex::new(Allocator::new(gpu.as_ref().map(|gpu| gpu.compute.context), memory));
        Self {
            name: name.into(),
            choices: Choices::new(card),
            shared_limit: card.map_or(compiler::HOPPER_SHARED_LIMIT, |card| card.shared_limit),
            capability,
            allocator,
            gpu,
            uses_tf32: false.into(),
            spoiled: OnceLock::new(),
        }
    }

    /// It needs none of NVIDIA's libraries. It chooses the kernels that the first GPU would, or else a Hopper's.
    pub fn meta() -> &'static Self {
        static META: OnceLock<Cuda> = OnceLock::new();
        let first = || GpuInfo::usable().unwrap_or_default().into_iter().next();
        META.get_or_init(|| Self::new("meta", compiler::HOPPER, usize::MAX, first().as_ref(), None))
    }

    /// Opens the GPU of the rank with this index on its host. With more ranks than GPUs, ranks share them. Later calls
    /// return the same device.
    pub fn open(local_rank: usize) -> Result<&'static Self> {
        let open = || {
            let gpus = GpuInfo::usable()?;
            let info = &gpus[local_rank % gpus.len()];
            let context = Context::open(info)?;
            let compute = Stream::new(context, false)?;
            let staging = Staging::new(compute)?;
            let kernels = [false, true].map(|wgmma| Mutex::new(Kernels::new(context, info.clone(), wgmma)));
            let (visible, multiprocessors) = (gpus.len(), info.multiprocessors);
            let (transfers, cublas) = Default::default();
            let gpu = Gpu { visible, multiprocessors, compute, staging, transfers, kernels, cublas };
            Ok(Self::new(&info.name, info.capability, info.memory, Some(info), Some(gpu)))
        };
        INSTANCE.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    /// The device, which is open if any tensor is on it.
    pub fn opened() -> Option<&'static Self> {
        INSTANCE.get()?.as_ref().ok()
    }

    fn gpu(&self) -> &Gpu {
        self.gpu.as_ref().expect("a meta device has no streams")
    }

    /// As in `sm_90`.
    pub fn capability(&self) -> i32 {
        self.capability
    }

    pub fn visible_gpus(&self) -> usize {
        self.gpu().visible
    }

    pub fn multiprocessors(&self) -> usize {
        self.gpu.as_ref().map_or(1, |gpu| gpu.multiprocessors)
    }

    pub fn compute_stream(&self) -> Stream {
        self.gpu().compute
    }

    /// A stream whose work goes ahead of the compute stream's.
    pub fn urgent_stream(&self) -> Result<Stream> {
        Stream::new(self.gpu().compute.context, true)
    }

    /// Has the kernels that `body` launches run in `stream`. It must not allocate, upload or multiply matrices.
    pub fn in_stream<T>(&self, stream: Stream, body: impl FnOnce() -> T) -> T {
        let before = OTHER_STREAM.replace(Some(stream));
        let result = body();
        OTHER_STREAM.set(before);
        result
    }

    /// Lets f32 matmuls round their inputs to 10 bits of mantissa, which tensor cores multiply faster.
    pub fn set_tf32(&self, allowed: bool) {
        self.uses_tf32.store(allowed, Relaxed);
    }

    pub fn synchronize(&self) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.staging.synchronize()).and_then(|()| self.check_sound())
    }

    /// Starts a copy from a CPU tensor to one of this device, or the other way.
    pub fn start_transfer(&self, source: &Tensor, target: &Tensor) -> Result<Transfer> {
        let (from, to) = (source.device(), target.device());
        let crosses = from.is_host() != to.is_host() && [from, to].iter().all(|one| one.is_meta() == self.is_meta());
        ensure!(crosses, Device, "a transfer is between the CPU and a GPU, not {} and {}", from.name(), to.name());
        let is_alike = source.dtype() == target.dtype() && source.len() == target.len();
        ensure!(is_alike, Shape, "{source:?} cannot be transferred to {target:?}");
        self.check_sound()?;
        target.set_bounds(None);
        let Some(gpu) = &self.gpu else { return Ok(Transfer { ended: None, _held: [source.clone(), target.clone()] }) };
        gpu.transfers.get_or_init(|| Transfers::new(gpu.compute)).as_ref().map_err(Clone::clone)?.start(source, target)
    }

    /// The bytes that further tensors could take now.
    pub fn free_memory(&self) -> Result<usize> {
        lock(&self.allocator).room()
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

    /// The fastest of a job's kernels that has passed its trial, which is held now if need be. Ask only about tensors
    /// that suit the fast kernels.
    pub fn kernel_for(&self, job: &'static Job) -> Result<Kernel> {
        self.kernel_for_variant(job, "")
    }

    /// For a job with too many forms to try them all. Each variant has its own trial.
    pub fn kernel_for_variant(&self, job: &'static Job, variant: &str) -> Result<Kernel> {
        if self.is_meta() {
            Ok(self.choices.rehearse(job, variant))
        } else {
            self.choices.choose(self.shared(), job, variant)
        }
    }

    pub fn launch(&self, kernel: &str, grid: Grid, arguments: &mut Arguments) -> Result<()> {
        let module = || kernel.split('/').next().unwrap_or(kernel);
        let Some(gpu) = &self.gpu else {
            self.choices.note_rehearsal();
            return self.load(module());
        };
        let stream = OTHER_STREAM.get().unwrap_or(gpu.compute);
        let kernels = &gpu.kernels[usize::from(self.choices.kernel_of(kernel)? == Kernel::Wgmma)];
        let mut launch = || lock(kernels).launch(kernel, grid, arguments, stream);
        if !trials::is_running() {
            return launch();
        }
        lock(kernels).module(module())?;
        trials::launch_watched(kernel, stream, launch)
    }

    /// Has a file of kernels ready to launch. The meta device only checks that there is one.
    pub fn load(&self, module: &str) -> Result<()> {
        let Some(gpu) = &self.gpu else { return compiler::source_of(module).map(drop) };
        lock(&gpu.kernels[0]).module(module).map(drop)
    }

    /// Multiplies parts that are all alike, each `strides` after the one before. The factors have one type, and the
    /// output has that or f32. No size is zero or beyond `i32`.
    pub fn cublas_gemm(&self, batch: &Batch, strides: [usize; 3]) -> Result<()> {
        let Some(gpu) = &self.gpu else { return Ok(()) };
        let mut held = lock(&gpu.cublas);
        let cublas = match &mut *held {
            Some(cublas) => cublas,
            none => none.insert(Cublas::new(gpu.compute)?),
        };
        cublas.multiply(batch, (batch.part)(0), strides, self.uses_tf32.load(Relaxed))
    }

    fn shared(&self) -> &'static Self {
        if self.is_meta() { Self::meta() } else { Self::opened().expect("the only instance") }
    }

    pub fn empty(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        Tensor::empty(self.shared(), shape, dtype)
    }

    /// Uploads a list of structs for a kernel to read.
    pub fn table<T: bytemuck::NoUninit>(&self, entries: &[T]) -> Result<Tensor> {
        Tensor::from_bytes(self.shared(), &[size_of_val(entries)], DType::Bool, bytemuck::cast_slice(entries))
    }
}

impl Device for Cuda {
    fn name(&self) -> &str {
        if self.is_meta() { "meta cuda" } else { "cuda" }
    }

    fn is_host(&self) -> bool {
        false
    }

    fn is_meta(&self) -> bool {
        self.gpu.is_none()
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        debug_assert!(OTHER_STREAM.get().is_none());
        let Some(address) = trials::with_scratch(|scratch| scratch.allocate(bytes)).transpose()? else {
            return lock(&self.allocator).allocate(bytes);
        };
        // NaN, so that what a kernel fails to write cannot be the right result of an earlier run.
        self.gpu().staging.upload(&vec![0xff; bytes], address).map(|()| address)
    }

    unsafe fn free(&self, address: usize, bytes: usize) {
        // SAFETY: the caller's promise, and the rule for other streams in this crate's note. A trial frees all of its
        // tensors, and no others.
        let free = |allocator: &mut Allocator| unsafe { allocator.free(address, bytes) };
        trials::with_scratch(free).unwrap_or_else(|| free(&mut lock(&self.allocator)));
    }

    fn upload(&self, bytes: &[u8], target: &Tensor) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.staging.upload(bytes, target.address()))
    }

    fn download(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()> {
        let Some(gpu) = &self.gpu else {
            bytes.fill(0);
            return Ok(());
        };
        gpu.staging.download(source.address(), bytes).and_then(|()| self.check_sound())
    }

    fn start_download(&self, source: &Tensor) -> Result<Download> {
        let cuda = self.shared();
        if let Some(gpu) = &cuda.gpu
            && let Some(download) = gpu.staging.start_download(source.address(), source.bytes())?
        {
            return Ok(Box::new(|| download.finish().and_then(|bytes| cuda.check_sound().map(|()| bytes))));
        }
        let bytes = source.to_bytes()?;
        Ok(Box::new(|| Ok(bytes)))
    }

    fn begin_snapshot(&self) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.staging.begin_snapshot())
    }

    fn download_snapshot(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()> {
        let Some(gpu) = &self.gpu else { return self.download(source, bytes) };
        gpu.staging.download_snapshot(source.address(), bytes).and_then(|()| self.check_sound())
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
