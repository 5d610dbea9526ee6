use std::marker::PhantomData;

use shardline_core::Tensor;

/// Some bytes of host memory that a collective reads or writes.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub address: usize,
    pub bytes: usize,
    owner: PhantomData<&'a [u8]>,
}

impl<'a> Span<'a> {
    /// Its address suits every type.
    pub const EMPTY: Self = Self { address: 8, bytes: 0, owner: PhantomData };

    pub fn of(tensor: &'a Tensor) -> Self {
        assert!(tensor.device().is_host());
        Self { address: tensor.address(), bytes: tensor.bytes(), owner: PhantomData }
    }

    pub fn over(words: &'a mut [u64]) -> Self {
        Self { address: words.as_mut_ptr() as usize, bytes: size_of_val(words), owner: PhantomData }
    }

    /// Each member's slot of a tensor. The last ones may be short or empty.
    pub fn slots(tensor: &'a Tensor, members: usize) -> Vec<Self> {
        Self::of(tensor).split(std::iter::repeat_n(tensor.len().div_ceil(members) * tensor.dtype().size(), members))
    }

    /// Splits off the first `bytes` bytes, or as many as there are.
    pub fn take(&mut self, bytes: usize) -> Self {
        let front = Self { bytes: bytes.min(self.bytes), ..*self };
        self.address += front.bytes;
        self.bytes -= front.bytes;
        front
    }

    pub fn split(mut self, sizes: impl Iterator<Item = usize>) -> Vec<Self> {
        sizes.map(|bytes| self.take(bytes)).collect()
    }

    pub fn read(self) -> &'a [u8] {
        // SAFETY: the owner keeps the range alive. A collective's caller leaves its tensors alone until the end, and a
        // transport reads what it has written itself only once that is complete.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.bytes) }
    }

    /// # Safety
    /// Nothing else uses this range while the slice is in use.
    pub unsafe fn write(self) -> &'a mut [u8] {
        // SAFETY: the owner keeps the range alive, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.bytes) }
    }
}
