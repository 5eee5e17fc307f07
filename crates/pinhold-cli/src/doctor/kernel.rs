//! System calls that a kernel may lack, or a container refuse.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{fs, io, ptr};

use serde_json::json;

use super::finding::Finding;

pub(super) fn userfaultfd() -> Finding {
    const WITHOUT: &str =
        "the cache keeps only tracked memory, and registers the rest for each use";
    const OR_TRACK: &str = "or track memory with TrackingAllocator or the preload hooks.";
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|n| n.parse().ok()).collect();
    let (why, fix) = match can_watch() {
        _ if !version.is_empty() && version < vec![5, 15] => {
            ("its reports are not exact on this kernel".into(), "Use Linux 5.15 or later")
        }
        Ok(true) => return Finding::ok("the cache can watch any private memory"),
        Ok(false) => ("it lacks write protection or unmap events".into(), "Use a newer kernel"),
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
            (error.to_string(), "Use a kernel with CONFIG_USERFAULTFD")
        }
        Err(error) => (error.to_string(), "Allow userfaultfd in the seccomp profile"),
    };
    Finding::missing(format!("{why}; {WITHOUT}"), format!("{fix}, {OR_TRACK}"))
}

fn can_watch() -> io::Result<bool> {
    const USER_MODE_ONLY: libc::c_int = 1;
    /// Write protection, and events for `mremap`, `madvise` and `munmap`.
    const NEEDED: u64 = 1 | 1 << 2 | 1 << 3 | 1 << 6;
    // The kernel's `uffdio_api`: the version, then the features and the ioctls that it fills in.
    let mut api = [0xAA, 0, 0u64];
    // SAFETY: the descriptor is new and so ours alone, and `api` is what the ioctl takes.
    unsafe {
        let fd = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | USER_MODE_ONLY);
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        let fd = OwnedFd::from_raw_fd(fd as libc::c_int);
        if libc::ioctl(fd.as_raw_fd(), libc::_IOWR::<[u64; 3]>(0xAA, 0x3F), &mut api) != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(api[1] & NEEDED == NEEDED)
}

pub(super) fn numa() -> Finding {
    let online = fs::read_to_string("/sys/devices/system/node/online").unwrap_or("0".into());
    let online = online.trim();
    // SAFETY: the range is empty, so the call changes nothing.
    let refusal = (unsafe {
        libc::syscall(libc::SYS_mbind, 0usize, 0usize, 0, ptr::null::<u64>(), 0usize, 0)
    } != 0)
        .then(io::Error::last_os_error);
    let finding = match (&refusal, online.contains([',', '-'])) {
        (None, true) => Finding::ok(format!("nodes {online}; slabs can be bound to them")),
        (None, false) => Finding::ok("one node"),
        (Some(error), false) => Finding::ok(format!("one node, so mbind is not needed: {error}")),
        (Some(error), true) => Finding::limited(
            format!(
                "nodes {online}, but mbind fails: {error}; pages land where they are first used"
            ),
            "Allow mbind in the seccomp profile (in Docker, --cap-add SYS_NICE).",
        ),
    };
    finding.with(json!({ "nodes": nodes_in(online), "mbind": refusal.is_none() }))
}

/// The numbers in a list such as `0-2,4`.
fn nodes_in(list: &str) -> Vec<u32> {
    let run = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(run).flatten().collect()
}
