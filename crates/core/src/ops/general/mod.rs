//! The general ops, from which users build layers and objectives of their own.

mod indexing;
mod storage;

pub use indexing::*;
pub use storage::*;

pub trait GeneralKernels: IndexKernels + StorageKernels {}
