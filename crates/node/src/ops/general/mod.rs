//! Bindings of [`shardline_core::ops::general`].
