//! Fused row-wise kernels. Each works on tiles of f32 that stay in cache. Plain loops inside `dispatch!` are left to
//! the compiler to vectorize; sums and elementary functions use vectors explicitly.

mod activation;
mod balancing;
mod dispatch;
mod embedding;
mod nf4;
mod norm;
mod random;
mod rotary;
mod routing;
mod tiles;

impl shardline_core::ops::layers::LayerKernels for crate::Cpu {}
