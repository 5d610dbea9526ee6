//! Bindings of [`shardline_core::ops::products`].

mod attention;
mod cross_entropy;
mod matmul;
