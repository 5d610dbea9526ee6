//! Optimizer updates.

pub trait UpdateKernels {}
