//! Each test plants one bug that hardware would punish, and shows that the same program passes without it.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
// Every unsafe block calls the simulator as the manual asks, or else is the planted bug, in a process of its own.
#![allow(clippy::undocumented_unsafe_blocks)]

mod harness;
mod kernels;
mod libraries;
mod streams;
