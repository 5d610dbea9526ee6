//! Node.js bindings. Every export converts its arguments, calls another crate inside [`boundary::guard`], and converts
//! the result.

pub mod boundary;
pub mod comm;
pub mod cuda;
pub mod devices;
pub mod downloads;
pub mod io;
pub mod ops;
pub mod optim;
pub mod tensors;
