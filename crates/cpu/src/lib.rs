//! The CPU device.
//!
//! # Note: results do not depend on the thread count
//! Kernels cut their work into tasks by shape alone, or else each output element is computed by one task in an order
//! that the cut does not change. Threads only decide who runs a task.

mod allocator;
mod buffer;
mod device;
mod general;
mod isa;
mod layers;
mod limit;
mod pool;
mod products;
mod random;
mod simd;
mod system;
mod update;

pub use device::Cpu;
pub use isa::Isa;
pub use pool::Pool;
