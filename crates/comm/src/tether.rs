//! Keeps a rank from outliving its launcher.

use std::time::Duration;

use shardline_core::Result;

use crate::queue::spawn;

/// Kills this process soon after `parent` stops being its parent, whatever its other threads are doing.
pub fn die_with_parent(parent: u32) -> Result<()> {
    spawn("shardline-tether", move || {
        while std::os::unix::process::parent_id() == parent {
            std::thread::sleep(Duration::from_millis(200));
        }
        // SAFETY: the call has no memory effects.
        unsafe { libc::kill(libc::getpid(), libc::SIGKILL) };
    })
}
