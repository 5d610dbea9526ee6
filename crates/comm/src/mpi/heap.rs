//! Guards the C heap against two faults of MPI libraries, each of which crashes about one Node process in a hundred.

use std::collections::HashSet;

/// While it lives the program break cannot move, and `malloc` maps what it needs.
///
/// As UCX loads, it tests its memory hooks by moving the break up a page and down again, and does not check the first
/// move. V8 maps its code right behind the heap, so at times only the second succeeds, and frees a live page.
pub struct FrozenBreak(libc::rlimit);

impl FrozenBreak {
    pub fn new() -> Self {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: both get a valid struct. Linux applies a soft limit of exactly zero to the break alone.
        unsafe {
            libc::getrlimit(libc::RLIMIT_DATA, &mut limit);
            libc::setrlimit(libc::RLIMIT_DATA, &libc::rlimit { rlim_cur: 0, ..limit });
        }
        Self(limit)
    }
}

impl Drop for FrozenBreak {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { libc::setrlimit(libc::RLIMIT_DATA, &self.0) };
    }
}

/// While the result lives, the next megabytes that `malloc` hands out are followed by a readable page.
///
/// As it starts, MPICH 5.0 copies 4,096 bytes out of the much smaller block that holds UCX's address.
pub fn hold_heap_ends() -> impl Sized {
    const BLOCK: usize = 64;
    let mut blocks: Vec<_> = (0..(16 << 20) / BLOCK).map(|_| Box::new([0u8; BLOCK])).collect();
    let last_page = |block: &[u8; BLOCK]| block.as_ptr_range().end as usize / 4096;
    let pages: HashSet<_> = blocks.iter().map(|block| last_page(block)).collect();
    blocks.retain(|block| !pages.contains(&(last_page(block) + 1)));
    blocks
}
