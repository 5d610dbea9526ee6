impl shardline_core::ops::layers::LayerKernels for crate::Cpu {}
