impl shardline_core::ops::general::GeneralKernels for crate::Cpu {}
