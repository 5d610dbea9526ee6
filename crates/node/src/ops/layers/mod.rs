//! Bindings of [`shardline_core::ops::layers`].
