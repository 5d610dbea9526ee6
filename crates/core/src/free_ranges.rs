//! What the devices' caching allocators share: best fit with merging.
//!
//! Packed microbatches differ in length, so tensor sizes rarely repeat. Size classes would cache a set of blocks for
//! each length; merging free neighbours keeps the memory held close to the peak in use.

use std::collections::{BTreeMap, BTreeSet};

/// Ranges of addresses that are free for reuse.
#[derive(Default)]
pub struct FreeRanges {
    by_address: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl FreeRanges {
    /// Takes the start of the smallest range that is large enough.
    pub fn take(&mut self, bytes: usize) -> Option<usize> {
        let &(size, address) = self.by_size.range((bytes, 0)..).next()?;
        self.remove(address, size);
        self.insert(address + bytes, size - bytes);
        Some(address)
    }

    pub fn give_back(&mut self, mut address: usize, mut bytes: usize) {
        if let Some(&after) = self.by_address.get(&(address + bytes)) {
            self.remove(address + bytes, after);
            bytes += after;
        }
        let before = self.size_ending_at(address);
        self.remove(address - before, before);
        (address, bytes) = (address - before, bytes + before);
        self.insert(address, bytes);
    }

    /// The size of the range that ends at `end`, or zero.
    pub fn size_ending_at(&self, end: usize) -> usize {
        let last = self.by_address.range(..end).next_back();
        last.filter(|&(address, size)| address + size == end).map_or(0, |(_, &size)| size)
    }

    /// Takes out exactly this range, and returns whether it was one.
    pub fn remove(&mut self, address: usize, bytes: usize) -> bool {
        self.by_size.remove(&(bytes, address)) && self.by_address.remove(&address).is_some()
    }

    fn insert(&mut self, address: usize, bytes: usize) {
        if bytes > 0 {
            self.by_address.insert(address, bytes);
            self.by_size.insert((bytes, address));
        }
    }
}

/// A size as out-of-memory errors give it.
pub fn describe_bytes(bytes: usize) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
