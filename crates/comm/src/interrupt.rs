//! Ends the process at a second SIGINT, even while its own thread is busy in a kernel.
//!
//! One request can arrive twice: from the terminal and from a parent that passes it on, such as npm or a launcher. So
//! a second signal counts only if it has an earlier one's sender, or comes a second later.

use std::ffi::c_void;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::SeqCst};

use libc::{SIGINT, c_int, siginfo_t};

const SAME_REQUEST_MILLISECONDS: i64 = 1000;
const NONE: i64 = -1;

static FIRST_TIME: AtomicI64 = AtomicI64::new(NONE);
static FIRST_SENDER: AtomicI64 = AtomicI64::new(NONE);
static LAST_SENDER: AtomicI64 = AtomicI64::new(NONE);
/// The host's own handler, which takes only the signal's number.
static HOST_HANDLER: AtomicUsize = AtomicUsize::new(0);

extern "C" fn on_interrupt(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the system passes a valid `info`, and `clock_gettime` may be called in a handler.
    let sender = i64::from(unsafe {
        libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut now);
        (*info).si_pid()
    });
    let now = now.tv_sec * 1000 + now.tv_nsec / 1_000_000;
    let is_repeated = LAST_SENDER.swap(sender, SeqCst) == sender || FIRST_SENDER.load(SeqCst) == sender;
    match FIRST_TIME.compare_exchange(NONE, now, SeqCst, SeqCst) {
        Ok(_) => FIRST_SENDER.store(sender, SeqCst),
        // SAFETY: `_exit` may be called in a handler.
        Err(first) if is_repeated || now - first >= SAME_REQUEST_MILLISECONDS => unsafe { libc::_exit(128 + SIGINT) },
        Err(_) => {}
    }
    // SAFETY: `exit_on_second_interrupt` stored a handler of this type before it installed this one.
    let host = unsafe { std::mem::transmute::<usize, extern "C" fn(c_int)>(HOST_HANDLER.load(SeqCst)) };
    host(signal);
}

/// Call this once the host handles SIGINT itself; its handler still sees the first. It lasts until the host stops
/// handling the signal, or until [`leave_interrupts_to_host`].
pub fn exit_on_second_interrupt() {
    // SAFETY: all zeros are a valid `sigaction`, and the new handler has the type that SA_SIGINFO calls for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGINT, std::ptr::null(), &raw mut action);
        if [libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction) || action.sa_flags & libc::SA_SIGINFO != 0 {
            return;
        }
        for state in [&FIRST_TIME, &FIRST_SENDER, &LAST_SENDER] {
            state.store(NONE, SeqCst);
        }
        HOST_HANDLER.store(action.sa_sigaction, SeqCst);
        action.sa_sigaction = on_interrupt as *const () as usize;
        action.sa_flags |= libc::SA_SIGINFO;
        libc::sigaction(SIGINT, &raw const action, std::ptr::null_mut());
    }
}

pub fn leave_interrupts_to_host() {
    // SAFETY: all zeros are a valid `sigaction`, and the handler is put back with the flags that it was found with.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGINT, std::ptr::null(), &raw mut action);
        if action.sa_sigaction == on_interrupt as *const () as usize {
            action.sa_sigaction = HOST_HANDLER.load(SeqCst);
            action.sa_flags &= !libc::SA_SIGINFO;
            libc::sigaction(SIGINT, &raw const action, std::ptr::null_mut());
        }
    }
}
