//! Bindings of [`shardline_core::ops::general`].

pub mod arrange;
pub mod compute;
pub mod storage;
