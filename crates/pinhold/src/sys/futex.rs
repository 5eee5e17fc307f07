//! Sleeping on a word of this process.

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

fn futex(word: &AtomicU32, operation: c_int, value: u32, time: Duration) -> std::io::Result<i64> {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    let time = libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
    // SAFETY: the word and the time are valid, and neither operation writes to them.
    super::check(unsafe { libc::syscall(libc::SYS_futex, word, operation, value, &time) })
}

/// Sleeps if `word` is `value`. Returns false if that lasted for all of `timeout`.
pub(crate) fn wait(word: &AtomicU32, value: u32, timeout: Duration) -> bool {
    let result = futex(word, libc::FUTEX_WAIT, value, timeout);
    !result.is_err_and(|error| error.raw_os_error() == Some(libc::ETIMEDOUT))
}

pub(crate) fn wake_one(word: &AtomicU32) {
    let _ = futex(word, libc::FUTEX_WAKE, 1, Duration::ZERO);
}
