//! Bindings of [`shardline_core::ops::layers`].

pub mod activation;
pub mod embedding;
pub mod experts;
pub mod nf4;
pub mod norm;
pub mod random;
pub mod rotary;
