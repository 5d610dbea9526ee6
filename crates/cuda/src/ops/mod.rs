//! Each op's launches. Structs with `repr(C)` mirror those of the same names in the kernels.

mod arrange;
mod attention;
mod elementwise;
mod experts;
mod layers;
mod products;
mod reduce;
mod update;

use shardline_core::ops::{general::GeneralKernels, layers::LayerKernels};

impl GeneralKernels for crate::Cuda {}
impl LayerKernels for crate::Cuda {}
