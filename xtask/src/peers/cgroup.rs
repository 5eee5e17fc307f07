//! A memory cgroup for the rows in which both sides must have the same memory, page cache included.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

/// Runs `program` in a new cgroup, whose limit it can set through the file that
/// `PEERS_MEMORY_LIMIT` names. Where no cgroup can be made, the rows that need one say so.
pub fn with_own_memory(
    program: &mut Command,
    run: impl FnOnce(&mut Command) -> Result<()>,
) -> Result<()> {
    let Some((group, limit)) = make() else { return run(program) };
    let members = File::options().write(true).open(group.join("cgroup.procs"))?;
    // SAFETY: the closure makes one system call, which a forked child may do.
    unsafe { program.pre_exec(move || (&members).write_all(b"0")) };
    let outcome = run(program.env("PEERS_MEMORY_LIMIT", limit));
    outcome.and(Ok(fs::remove_dir(group)?))
}

/// A new cgroup below this process's or, as version 2 needs, beside it; and its limit's file.
fn make() -> Option<(PathBuf, PathBuf)> {
    let own = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = |before: &str| own.lines().find_map(|line| Some(line.split_once(before)?.1));
    let (parent, limit) = match path(":memory:") {
        Some(own) => (format!("/sys/fs/cgroup/memory{own}"), "memory.limit_in_bytes"),
        None => (format!("/sys/fs/cgroup{}", path("0::")?.rsplit_once('/')?.0), "memory.max"),
    };
    let group = PathBuf::from(parent).join(format!("pinhold-peers-{}", std::process::id()));
    fs::create_dir(&group).ok()?;
    let limit = group.join(limit);
    if !limit.exists() {
        return fs::remove_dir(group).ok().and(None);
    }
    Some((group, limit))
}
