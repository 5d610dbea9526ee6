//! Matrix products, and the fused ops built on them.

pub trait ProductKernels {}
