impl shardline_core::ops::products::ProductKernels for crate::Cpu {}
