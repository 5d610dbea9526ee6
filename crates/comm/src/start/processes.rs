//! This process's host and launcher.

use std::time::Duration;

use shardline_core::Result;
use shardline_system::{Process, container_identity};

use crate::queue::spawn;

/// The same for two ranks only if they can share memory and a loopback interface.
pub fn host_identity() -> String {
    let mut name = [0u8; 256];
    // SAFETY: it writes at most that many bytes.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    format!("{:?}", (name, container_identity(), std::env::var_os("SHARDLINE_HOST")))
}

/// Calls `action` soon after `process` has ended.
pub fn watch(process: Process, action: impl FnOnce() + Send + 'static) -> Result<()> {
    spawn("shardline-tether", move || {
        while process.is_alive() {
            std::thread::sleep(Duration::from_millis(200));
        }
        action();
    })
}
