//! Bindings of [`shardline_core::ops::layers`].

pub mod experts;
pub mod random;
pub mod rows;
