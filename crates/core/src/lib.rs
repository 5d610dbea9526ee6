//! What every device shares: data types, buffers, errors, and each op's attributes and checks.
//!
//! An op is a function in [`ops`] that checks its arguments, allocates its results and calls one kernel of a
//! [`Device`]. Kernels may therefore trust their arguments.

pub mod check;
mod device;
mod dtype;
mod error;
mod free_ranges;
mod handles;
pub mod ops;
pub mod random;
mod tensor;

use device::Block;
pub use device::{Device, DeviceRef, Download, MemoryUse};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use free_ranges::{FreeRanges, describe_bytes};
pub use handles::{HandleTable, View};
pub use tensor::{MAX_DIMS, Tensor, element_count, integer_bounds};
