//! Optimizer steps over sharded parameters.
