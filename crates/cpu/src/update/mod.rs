impl shardline_core::ops::update::UpdateKernels for crate::Cpu {}
