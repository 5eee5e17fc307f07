//! Ending the process when the program's last thread has ended.
//!
//! After `main` calls `pthread_exit`, the C library exits once no thread is left, and it counts
//! ours. Nothing reports another thread's end, so one of ours looks from time to time.

use std::ffi::CStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, mem, ptr};

use super::background::{NAMES, set_name};
use crate::sys::sanitizer;

/// How often to look.
pub(crate) const PERIOD: Duration = Duration::from_millis(500);

const THREADS: &str = "/proc/self/task";

/// Exits as the C library would have, if only threads are left that are not the program's. The
/// caller is the thread called `name`.
pub(crate) fn exit_if_only_ours_are_left(name: &CStr) {
    // The link ends with the main thread. Unlike a file, it takes no descriptor from the program.
    if fs::read_link("/proc/self/exe").is_ok() || !only_ours_are_left().unwrap_or(false) {
        return;
    }
    // Other copies of pinhold take this name for a thread of the program. Each renames before it
    // looks, so at most one goes on, and `exit` is not called twice.
    set_name(c"pinhold-exit");
    if only_ours_are_left().unwrap_or(false) {
        sanitizer::end_ignoring();
        // SAFETY: zeroes are an empty set of signals, and no other thread can be exiting.
        unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
            libc::exit(0);
        }
    }
    set_name(name);
}

fn only_ours_are_left() -> io::Result<bool> {
    let listed = fs::read_dir(THREADS)?.map(|entry| Ok(entry?.path()));
    let listed: Vec<PathBuf> = listed.collect::<io::Result<_>>()?;
    // A listing can miss a thread that starts meanwhile. The listed threads exist before the count
    // and after it, so if the numbers agree, there was a moment with no other thread.
    let count = fs::metadata(THREADS)?.nlink().saturating_sub(2);
    Ok(count == listed.len() as u64
        && listed.iter().all(|it| is_not_the_programs(it) == Some(true)))
}

fn is_not_the_programs(thread: &Path) -> Option<bool> {
    /// The flag of io_uring's threads, which the C library does not count.
    const IO_WORKER: u64 = 0x10;
    let status = fs::read(thread.join("stat")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let (_, rest) = status.split_once(" (")?;
    let (name, fields) = rest.rsplit_once(") ")?;
    let flags: u64 = fields.split(' ').nth(6)?.parse().ok()?;
    // Not `gettid`: this `/proc` may be that of an outer PID namespace.
    let is_caller = fs::read_link("/proc/thread-self").ok()?.file_name() == thread.file_name();
    let is_ours = NAMES.iter().any(|ours| ours.to_bytes() == name.as_bytes());
    Some(is_caller || is_ours || fields.starts_with('Z') || flags & IO_WORKER != 0)
}
