//! Bindings of [`shardline_core::ops::products`].

pub mod attention;
pub mod cross_entropy;
pub mod matmul;
