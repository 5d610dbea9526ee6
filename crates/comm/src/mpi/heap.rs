//! Keeps UCX, which most builds of MPI load, from freeing a live page of the C heap.
//!
//! As it loads, UCX tests its memory hooks by moving the program break up a page and down again, and it does not check
//! the first move. V8 maps its code right behind the heap, so in a few processes of a hundred only the second succeeds.

/// While it lives the break cannot move, and `malloc` maps what it needs.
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
