//! How much memory this process may use and lock.

use std::fs;
use std::path::{Path, PathBuf};

/// The bytes that this process may lock, or `None` if no limit applies to it.
pub(crate) fn memlock() -> Option<usize> {
    crate::sys::soft_limit(libc::RLIMIT_MEMLOCK as _).filter(|_| !may_ignore_memlock())
}

/// `CAP_IPC_LOCK` lifts the limit, but only in the first user namespace: the root of a rootless
/// container has the capability and the limit both.
fn may_ignore_memlock() -> bool {
    const CAP_IPC_LOCK: u32 = 14;
    const FIRST_USER_NAMESPACE: &str = "user:[4026531837]";
    let capabilities = crate::sys::status_field("CapEff:");
    let capabilities = capabilities.and_then(|set| u64::from_str_radix(&set, 16).ok());
    // A kernel without user namespaces has no such link.
    let in_first = fs::read_link("/proc/self/ns/user")
        .map_or(true, |link| link == Path::new(FIRST_USER_NAMESPACE));
    in_first && capabilities.is_some_and(|set| set >> CAP_IPC_LOCK & 1 == 1)
}

/// The memory of this machine, or the tightest cgroup limit on this process if that is less.
pub(crate) fn memory() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    let machine = (pages as usize).saturating_mul(crate::sys::page_size());
    memory_cgroups().iter().map(|group| group.limit).fold(machine, usize::min)
}

/// A cgroup that limits this process's memory.
pub(crate) struct MemoryCgroup {
    /// Its `memory.max`, the `memory.high` above which it is throttled or, in cgroup v1, its
    /// `memory.limit_in_bytes`.
    pub(crate) limit_file: PathBuf,
    pub(crate) limit: usize,
}

/// This process's cgroup and those of its ancestors that are visible and set a limit.
pub(crate) fn memory_cgroups() -> Vec<MemoryCgroup> {
    let mut groups = Vec::new();
    for line in fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let mut fields = line.splitn(3, ':').skip(1);
        let (Some(controllers), Some(path)) = (fields.next(), fields.next()) else { continue };
        let (root, files): (_, &[_]) = match controllers {
            "" => ("/sys/fs/cgroup", &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"])
            }
            _ => continue,
        };
        for folder in Path::new(path.trim_start_matches('/')).ancestors() {
            for limit_file in files.iter().map(|file| Path::new(root).join(folder).join(file)) {
                let text = fs::read_to_string(&limit_file).unwrap_or_default();
                groups.extend(text.trim().parse().map(|limit| MemoryCgroup { limit_file, limit }));
            }
        }
    }
    groups
}
