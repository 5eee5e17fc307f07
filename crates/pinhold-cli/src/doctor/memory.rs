//! How much memory can be pinned and shared, and in what pages.

use std::ffi::CString;
use std::fs;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use pinhold::{Budget, ByteSize};
use serde_json::json;

use super::finding::Finding;
use crate::limits::memlock_limit;

/// Below this, a memlock limit or a folder for arenas is likely to be a default that nobody chose.
const ROOMY: usize = 256 << 20;

pub(super) fn memlock() -> Finding {
    const FIX: &str = "Raise it: ulimit -l unlimited; memlock in /etc/security/limits.conf; \
                       LimitMEMLOCK=infinity in systemd; --ulimit memlock=-1 in Docker.";
    let limit = memlock_limit();
    let budget = Budget::default().limit();
    let default = format!("the default budget is {}", ByteSize::new(budget));
    let finding = match limit.map(ByteSize::new) {
        None => Finding::ok(format!("no limit; {default}")),
        Some(limit) if budget > limit.bytes() => {
            Finding::ok(format!("CAP_IPC_LOCK lifts the limit of {limit}; {default}"))
        }
        Some(limit) if limit.bytes() == 0 => Finding::missing("this process may lock nothing", FIX),
        Some(limit) if limit.bytes() < ROOMY => {
            Finding::limited(format!("this process may lock {limit}; {default}"), FIX)
        }
        Some(limit) => Finding::ok(format!("this process may lock {limit}; {default}")),
    };
    finding.with(json!({ "limit_bytes": limit, "budget_bytes": budget }))
}

pub(super) fn huge_pages() -> Finding {
    let setting =
        fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    let transparent = setting.split(['[', ']']).nth(1).unwrap_or("never");
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let number = |name: &str| {
        let line = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse::<usize>().ok()
    };
    let free = number("HugePages_Free:").unwrap_or(0);
    let size = number("Hugepagesize:").map(|kibibytes| kibibytes << 10);
    let detail = format!("transparent: {transparent}; set aside and free: {free}")
        + &size.map(|size| format!(" of {}", ByteSize::new(size))).unwrap_or_default();
    let finding = match (transparent, free) {
        ("never", 0) => Finding::missing(
            detail,
            "Write madvise to /sys/kernel/mm/transparent_hugepage/enabled, or set vm.nr_hugepages.",
        ),
        _ => Finding::ok(detail),
    };
    finding.with(json!({ "transparent": transparent, "free_pages": free, "page_bytes": size }))
}

pub(super) fn shared_folder() -> Finding {
    let folder = env::var_os("PINHOLD_DIR").filter(|folder| !folder.is_empty());
    let folder = folder.map_or("/dev/shm".into(), PathBuf::from);
    let how = match folder.starts_with("/dev/shm") {
        true => "in Docker, --shm-size=8g",
        false => "mount -o remount,size=8g",
    };
    let more_room = format!("Give it more room ({how}), or set PINHOLD_DIR to a larger tmpfs.");
    let path = folder.to_string_lossy();
    let name = path.escape_debug();
    let (finding, space) = match space(&folder) {
        Err(error) => {
            let fix = "Mount a tmpfs there that this user may write, or set PINHOLD_DIR to one.";
            (Finding::missing(format!("{name} cannot hold arenas: {error}"), fix), None)
        }
        Ok(space @ Space { free, total, in_memory }) => {
            let detail =
                format!("{name} has {} free of {}", ByteSize::new(free), ByteSize::new(total));
            let finding = if !in_memory {
                let detail = detail + ", but is no tmpfs, so devices may refuse its pages";
                Finding::limited(detail, "Set PINHOLD_DIR to a folder on a tmpfs.")
            } else if free < ROOMY && total > 0 {
                Finding::limited(detail, more_room)
            } else {
                Finding::ok(detail)
            };
            (finding, Some(space))
        }
    };
    let (free, total) = space.map(|space| (space.free, space.total)).unzip();
    finding.with(json!({ "path": path, "free_bytes": free, "total_bytes": total }))
}

#[derive(Clone, Copy)]
struct Space {
    free: usize,
    /// The size, or 0 for a tmpfs that has no limit.
    total: usize,
    in_memory: bool,
}

/// The room in `folder`, if this user may make files there.
fn space(folder: &Path) -> io::Result<Space> {
    // The trailing dot makes the kernel insist on a folder.
    let path = CString::new(folder.join(".").as_os_str().as_bytes())?;
    let mut facts = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: `path` is a C string, and `statfs` fills `facts` when it succeeds.
    let facts = unsafe {
        if libc::access(path.as_ptr(), libc::W_OK) != 0
            || libc::statfs(path.as_ptr(), facts.as_mut_ptr()) != 0
        {
            return Err(io::Error::last_os_error());
        }
        facts.assume_init()
    };
    let bytes = |blocks: u64| (blocks as usize).saturating_mul(facts.f_bsize as usize);
    let in_memory = matches!(facts.f_type, libc::TMPFS_MAGIC | libc::HUGETLBFS_MAGIC);
    Ok(Space { free: bytes(facts.f_bavail), total: bytes(facts.f_blocks), in_memory })
}
