//! The CUDA device. NVIDIA's libraries are loaded at run time, and kernels are compiled for the GPU that is found.
//!
//! # Note: one stream orders all memory
//! Every op runs on the compute stream, and memory is reused in that stream's order, so freeing never waits. Whoever
//! uses another stream takes a [`Fence`] after allocating, has that stream wait for it, and keeps the tensors until the
//! compute stream or the host has waited for the work.

mod allocator;
pub mod api;
mod blas;
pub mod compiler;
pub mod counters;
mod device;
pub mod discovery;
mod gpu;
pub mod launch;
mod staging;
mod stream;
mod suitability;
mod transfers;
pub mod trials;

pub use counters::Counters;
pub use device::Cuda;
pub use gpu::GpuInfo;
pub use stream::{Fence, Stream};
pub use transfers::Transfer;

/// State behind these locks is whole between statements, so a panic elsewhere leaves it usable.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
