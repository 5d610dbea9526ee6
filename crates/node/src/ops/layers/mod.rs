//! Bindings of [`shardline_core::ops::layers`].

pub mod experts;
pub mod nf4;
pub mod random;
pub mod rows;
