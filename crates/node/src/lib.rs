//! Node.js bindings. An export converts its arguments, calls another crate, and converts the result. Each one that can
//! fail does so inside [`boundary::guard`].

pub mod boundary;
pub mod comm;
pub mod cuda;
pub mod devices;
pub mod downloads;
pub mod io;
pub mod kernels;
mod numbered;
pub mod ops;
pub mod optim;
pub mod tensors;
pub mod transfers;
