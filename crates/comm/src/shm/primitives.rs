//! What shared memory is divided into. Each is valid when all zero, and none has a lock that a dead rank could hold.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

/// Wakes a rank's threads. A thread takes a ticket, looks for work, and waits with the ticket if it found none.
#[repr(C, align(64))]
pub struct Bell {
    rings: AtomicU32,
    sleepers: AtomicU32,
}

impl Bell {
    pub fn ticket(&self) -> u32 {
        self.rings.load(SeqCst)
    }

    pub fn ring(&self) {
        self.rings.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            shardline_system::wake_all(&self.rings);
        }
    }

    pub fn wait(&self, ticket: u32, spin: Duration) {
        let start = Instant::now();
        while start.elapsed() < spin {
            if self.ticket() != ticket {
                return;
            }
            std::hint::spin_loop();
        }
        self.sleepers.fetch_add(1, SeqCst);
        shardline_system::sleep_on(&self.rings, ticket);
        self.sleepers.fetch_sub(1, SeqCst);
    }
}

/// A short text that one thread writes and any may read.
#[repr(C, align(64))]
pub struct Board {
    /// Odd during a write.
    version: AtomicU32,
    length: AtomicU32,
    bytes: [AtomicU8; 8184],
}

impl Board {
    /// Cuts off what does not fit.
    pub fn write(&self, bytes: &[u8]) {
        self.version.fetch_add(1, SeqCst);
        self.bytes.iter().zip(bytes).for_each(|(cell, &byte)| cell.store(byte, SeqCst));
        self.length.store(bytes.len().min(self.bytes.len()) as u32, SeqCst);
        self.version.fetch_add(1, SeqCst);
    }

    /// `None` if a write got in the way.
    pub fn read(&self) -> Option<Vec<u8>> {
        let version = self.version.load(SeqCst);
        let bytes = self.bytes.iter().take(self.length.load(SeqCst) as usize).map(|cell| cell.load(SeqCst)).collect();
        (version.is_multiple_of(2) && self.version.load(SeqCst) == version).then_some(bytes)
    }
}

/// A count of all bytes that one side of a ring has ever passed, in a cache line of its own.
#[repr(C, align(128))]
pub struct Cursor(AtomicU64);

/// A queue of bytes from one rank to another. One thread at a time uses each end.
pub struct Ring<'a> {
    pub written: &'a Cursor,
    pub read: &'a Cursor,
    pub address: usize,
    /// A power of two.
    pub capacity: usize,
    pub writer_bell: &'a Bell,
    pub reader_bell: &'a Bell,
}

impl Ring<'_> {
    fn filled(&self) -> usize {
        (self.written.0.load(SeqCst) - self.read.0.load(SeqCst)) as usize
    }

    fn offset(&self, cursor: &Cursor) -> usize {
        cursor.0.load(SeqCst) as usize & (self.capacity - 1)
    }

    /// Writes as many of `bytes` as fit in one piece, padded to a multiple of `unit`, and returns their number.
    /// All writes to a ring use the same unit, a power of two.
    pub fn write(&self, bytes: &[u8], unit: usize) -> usize {
        let offset = self.offset(self.written);
        let count = bytes.len().min(self.capacity - self.filled().max(offset));
        if count > 0 {
            // SAFETY: the range is inside the ring, and the reader leaves it alone until the cursor moves.
            unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), (self.address + offset) as *mut u8, count) };
            self.written.0.fetch_add(count.next_multiple_of(unit) as u64, SeqCst);
            self.reader_bell.ring();
        }
        count
    }

    /// The oldest bytes, up to the end of the ring's memory. They are good until `release`.
    pub fn peek(&self) -> &[u8] {
        let offset = self.offset(self.read);
        let count = self.filled().min(self.capacity - offset);
        // SAFETY: the range is inside the ring, and the writer leaves it alone until the cursor moves.
        unsafe { std::slice::from_raw_parts((self.address + offset) as *const u8, count) }
    }

    pub fn release(&self, count: usize) {
        let before = self.read.0.fetch_add(count as u64, SeqCst);
        // The writer sleeps only on a full ring.
        if self.written.0.load(SeqCst) - before >= self.capacity as u64 {
            self.writer_bell.ring();
        }
    }
}
