use std::sync::{Arc, PoisonError, RwLock};

use bytemuck::Pod;
use shardline_core::{Device, MemoryUse, Result, Tensor};

use crate::allocator::Allocator;
use crate::buffer::{Output, Scratch, read};
use crate::{Isa, Pool};

pub struct Cpu {
    isa: Isa,
    pool: RwLock<Arc<Pool>>,
    allocator: Allocator,
}

impl Cpu {
    /// A device that lives for the rest of the process.
    pub fn start(isa: Isa, threads: usize) -> Result<&'static Self> {
        let pool = RwLock::new(Arc::new(Pool::new(threads)?));
        Ok(Box::leak(Box::new(Self { isa, pool, allocator: Allocator::new() })))
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// A kernel asks once and keeps the pool, so that its scratch space fits the number of workers.
    pub fn pool(&self) -> Arc<Pool> {
        self.pool.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_threads(&self, threads: usize) -> Result<()> {
        *self.pool.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(Pool::new(threads)?);
        Ok(())
    }

    pub fn scratch<T: Pod>(&self, len: usize) -> Result<Scratch<'_, T>> {
        Scratch::new(&self.allocator, len)
    }
}

impl Device for Cpu {
    fn name(&self) -> &str {
        "cpu"
    }

    fn is_host(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        self.allocator.allocate(bytes)
    }

    unsafe fn free(&self, address: usize, bytes: usize) {
        // SAFETY: the caller's promise is the one that the allocator asks for.
        unsafe { self.allocator.free(address, bytes) }
    }

    fn upload(&self, bytes: &[u8], target: &Tensor) -> Result<()> {
        // SAFETY: the caller is the only one that uses the target during the copy.
        unsafe { Output::of(target).slice(0..bytes.len()) }.copy_from_slice(bytes);
        Ok(())
    }

    fn download(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(read(source));
        Ok(())
    }

    fn memory_use(&self) -> MemoryUse {
        self.allocator.memory_use()
    }

    fn reset_peak_memory(&self) {
        self.allocator.reset_peak();
    }

    fn set_memory_limit(&self, bytes: usize) {
        self.allocator.set_limit(bytes);
    }
}
