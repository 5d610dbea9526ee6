//! Kernels of the general ops.

mod indexing;
mod number;
mod storage;
mod tiles;

impl shardline_core::ops::general::GeneralKernels for crate::Cpu {}
