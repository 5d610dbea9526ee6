//! Matmuls in f32, to which the half types are widened.

mod blocked;
mod cut;
mod macro_kernel;
pub mod pack;
mod swapped;
mod thin;
pub mod tile;

use blocked::Blocked;
use swapped::Swapped;

use super::ahead::Upcoming;
use super::matmul::{Matmul, Method};
use crate::Pool;

/// The faster of two ways that give the same bits.
pub(super) struct Fastest<'a>(pub Matmul<'a>);

impl Fastest<'_> {
    fn with<T>(&self, call: impl FnOnce(&dyn Method) -> T) -> T {
        match Swapped::of(self.0) {
            Some(swapped) => call(&swapped),
            None => call(&Blocked::new(self.0)),
        }
    }
}

impl Method for Fastest<'_> {
    fn memory(&self, threads: usize) -> usize {
        self.with(|method| method.memory(threads))
    }

    fn upcoming(&self) -> Upcoming {
        self.with(|method| method.upcoming())
    }

    unsafe fn compute(&self, pool: &Pool, memory: &mut [f32], after: Upcoming) {
        // SAFETY: the caller's promise.
        self.with(|method| unsafe { method.compute(pool, memory, after) })
    }
}
