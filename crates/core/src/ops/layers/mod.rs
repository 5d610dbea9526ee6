//! Fused ops that make one pass over their rows.

pub trait LayerKernels {}
