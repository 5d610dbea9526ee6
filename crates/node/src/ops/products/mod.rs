//! Bindings of [`shardline_core::ops::products`].
