//! Refusing an arena that the machine has no memory for, where trying could get a process killed.

use std::fs;
use std::path::Path;

use crate::memory::limits;
use crate::runtime::callback::say;
use crate::sys::shm::{self, Space};
use crate::{ByteSize, Error, ErrorKind, Result};

/// The memory that must remain for the process itself, beyond the arena.
const HEADROOM: usize = 8 << 20;

pub(super) fn no_room(size: usize, why: impl std::fmt::Display) -> Error {
    let message = format!("cannot reserve {} for the arena: {why}", ByteSize(size));
    Error::new(ErrorKind::Exhausted, message)
}

/// The sum of the numbers that follow these labels, at the starts of lines.
fn sum_of(path: impl AsRef<Path>, labels: &[&str]) -> Option<usize> {
    let text = fs::read_to_string(path).ok()?;
    let number = |label: &&str| {
        text.lines().find_map(|line| {
            // A node's lines start with its own name.
            let mut words = line.split_whitespace().skip_while(|word| word != label);
            words.nth(1)?.parse::<usize>().ok()
        })
    };
    labels.iter().map(number).sum()
}

/// The memory that an arena takes, with its page tables and the kernel's index of its pages.
fn cost(size: usize) -> usize {
    size + size / 128 + HEADROOM
}

pub(super) fn check_length(size: usize) -> Result<()> {
    let most = ByteSize(shm::longest_file());
    if size <= most.0 {
        return Ok(());
    }
    let why = format_args!("this process's files may have {most}. Raise that limit (ulimit -f).");
    Err(no_room(size, why))
}

/// What to do about a folder that has too little room.
pub(super) fn more_room(folder: &Path, space: &Space) -> String {
    let here = match space.is_tmpfs {
        true if folder.starts_with("/dev/shm") => {
            "Give it more (in Docker, --shm-size; else mount -o remount,size=…)"
        }
        true => "Give it more (mount -o remount,size=…)",
        false => "Make room there",
    };
    format!("{here}, or set PINHOLD_DIR to a larger tmpfs")
}

pub(super) fn check_folder(size: usize, folder: &Path, space: &Space) -> Result<()> {
    // A tmpfs with no limit reports no blocks at all.
    if space.total == 0 {
        return Ok(());
    }
    let fix = more_room(folder, space);
    let Some(left) = space.free.checked_sub(size) else {
        let (free, total) = (ByteSize(space.free), ByteSize(space.total));
        let why = format_args!("{folder:?} has {free} free of {total}. {fix}, or ask for less.");
        return Err(no_room(size, why));
    };
    if left < (space.total / 10).min(1 << 30) {
        say!(
            Warn,
            "the arena leaves only {} of {folder:?} for others, such as the workers of a data \
             loader. {fix}.",
            ByteSize(left)
        );
    }
    Ok(())
}

/// Checks the cgroups and the machine. Cached files count as free: the kernel drops them first.
pub(super) fn check_memory(size: usize) -> Result<()> {
    for group in limits::memory_cgroups() {
        let read = |name: &str| {
            let text = fs::read_to_string(group.limit_file.with_file_name(name)).ok()?;
            text.trim().parse::<usize>().ok()
        };
        let stat = group.limit_file.with_file_name("memory.stat");
        let cached = sum_of(&stat, &["total_active_file", "total_inactive_file"])
            .or_else(|| sum_of(&stat, &["active_file", "inactive_file"]));
        let charged = read("memory.current").or_else(|| read("memory.usage_in_bytes"));
        let used = charged.unwrap_or(0).saturating_sub(cached.unwrap_or(0));
        if cost(size) > group.limit.saturating_sub(used) {
            let why = format_args!(
                "this process's cgroup may use {} and uses {}. Raise its limit (in Docker, \
                 --memory; else {:?}) or ask for less.",
                ByteSize(group.limit),
                ByteSize(used),
                group.limit_file
            );
            return Err(no_room(size, why));
        }
    }
    match sum_of("/proc/meminfo", &["MemAvailable:", "SwapFree:"]).map(|kib| kib << 10) {
        Some(free) if cost(size) > free => Err(no_room(
            size,
            format_args!("this machine has {} available. Ask for less.", ByteSize(free)),
        )),
        _ => Ok(()),
    }
}

/// Checks that `node` has room for its `share` of an arena of `size`.
pub(super) fn check_node(size: usize, node: u32, share: usize) -> Result<()> {
    let path = format!("/sys/devices/system/node/node{node}/meminfo");
    let free = sum_of(path, &["MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"]);
    match free.map(|kib| kib << 10) {
        Some(free) if cost(share) > free => Err(no_room(
            size,
            format_args!(
                "NUMA node {node} is to hold {} and has {} available. Choose other nodes, \
                 interleave, or ask for less.",
                ByteSize(share),
                ByteSize(free)
            ),
        )),
        _ => Ok(()),
    }
}
