//! The operating system's memory calls.

/// The size of a huge page. Segments are aligned to it, so that the kernel can back all of them with huge pages.
const HUGE_PAGE: usize = 2 << 20;

/// Reserves zeroed address space for good. Pages take memory only once they are touched.
pub fn reserve(bytes: usize, huge_pages: bool) -> Option<usize> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
    let length = bytes.checked_add(HUGE_PAGE)?;
    // SAFETY: a fresh anonymous mapping touches no existing memory.
    let mapped = unsafe { libc::mmap(std::ptr::null_mut(), length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    if mapped == libc::MAP_FAILED {
        return None;
    }
    if huge_pages {
        shardline_system::prefer_huge_pages(mapped.cast(), length);
    }
    Some((mapped as usize).next_multiple_of(HUGE_PAGE))
}

/// The memory that this process could use at most: the machine's, or its container's if that is less.
pub fn usable_memory() -> usize {
    // SAFETY: sysconf only reads system settings.
    let (pages, page_size) = unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    let physical = usize::try_from(pages.saturating_mul(page_size)).unwrap_or(usize::MAX);
    shardline_system::container_memory().map_or(physical, |limit| limit.min(physical))
}
