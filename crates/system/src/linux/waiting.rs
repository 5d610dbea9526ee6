use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// Sleeps while `word` holds `expected`, but may return early. It returns after a quarter of a second at most, in case
/// the process that changed the word was killed before it could wake anyone.
pub fn sleep_on(word: &AtomicU32, expected: u32) {
    let limit = libc::timespec { tv_sec: 0, tv_nsec: 250_000_000 };
    // SAFETY: the kernel only reads the word and the limit.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, &raw const limit) };
}

/// Wakes those who sleep on `word`, in any process.
pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel uses the address only as a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Has the system end a connection whose data goes unacknowledged for `limit`. A process that is only busy or stopped
/// still acknowledges, so this tells a lost host from a slow rank.
pub fn limit_silence(stream: &TcpStream, limit: Duration) {
    let (socket, milliseconds) = (stream.as_raw_fd(), limit.as_millis() as libc::c_uint);
    // SAFETY: the option takes one unsigned integer.
    unsafe { libc::setsockopt(socket, libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, (&raw const milliseconds).cast(), 4) };
}
