//! Bindings of [`shardline_core::ops::general`].

pub mod storage;
