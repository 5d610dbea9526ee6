//! Guards the C heap against two faults of MPI libraries, each of which crashes about one Node process in a hundred.

use std::collections::HashSet;

use shardline_system::FrozenBreak;

/// As UCX loads, it tests its memory hooks by moving the program break up a page and down again, and does not check the
/// first move. V8 maps its code right behind the heap, so at times only the second succeeds, and frees a live page.
pub fn freeze_break() -> impl Sized {
    FrozenBreak::begin()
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
