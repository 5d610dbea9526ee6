//! What Linux says of this process's host and launcher. Elsewhere, less is known.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use shardline_core::Result;

use crate::queue::spawn;

/// The same for two ranks only if they can share memory and a loopback interface. Containers on one machine differ.
pub fn host_identity() -> String {
    let (mut name, link) = ([0u8; 256], |path: &str| fs::read_link(path).unwrap_or_default());
    // SAFETY: it writes at most that many bytes.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!(
        "{:?}",
        (name, boot, link("/proc/self/ns/pid"), link("/proc/self/ns/net"), std::env::var_os("SHARDLINE_HOST"))
    )
}

/// A live process's parent, and its start time, which tells it from a later one with the same id.
fn status(process: u32) -> Option<(u32, u64)> {
    let text = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
    (!matches!(fields[0], "Z" | "X")).then_some((fields.get(1)?.parse().ok()?, fields.get(19)?.parse().ok()?))
}

/// The nearest ancestor that lacks this rank's `variable`. Those in between, such as npx or a shell, only pass it on.
pub fn launcher(variable: &str) -> Option<u32> {
    let setting = format!("{variable}={}", std::env::var(variable).ok()?);
    let is_wrapper = |process: u32| {
        let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry == setting.as_bytes())
    };
    let ancestors = std::iter::successors(status(std::process::id()), |&(parent, _)| status(parent));
    ancestors.map(|(parent, _)| parent).find(|&process| !is_wrapper(process)).filter(|&process| process > 1)
}

pub fn program_of(process: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{process}/exe")).ok()
}

/// Calls `action` soon after `process` has ended.
pub fn watch(process: u32, action: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = move || status(process).map(|(_, time)| time);
    let Some(time) = started() else { return Ok(()) };
    spawn("shardline-tether", move || {
        while started() == Some(time) {
            std::thread::sleep(Duration::from_millis(200));
        }
        action();
    })
}
