//! The general ops, from which users build layers and objectives of their own.

pub trait GeneralKernels {}
