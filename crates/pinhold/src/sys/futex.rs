//! Sleeping on a word.

use std::ffi::c_int;
use std::time::Duration;

/// Who may share a word.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    Threads = libc::FUTEX_PRIVATE_FLAG as isize,
    Processes = 0,
}

impl Scope {
    /// Returns false if the call timed out.
    fn call(self, word: *const u32, operation: c_int, value: u32, time: Duration) -> bool {
        let time =
            libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
        // SAFETY: the kernel checks the addresses, and neither operation writes to them.
        let result = unsafe {
            libc::syscall(libc::SYS_futex, word, operation | self as c_int, value, &time)
        };
        !super::check(result).is_err_and(|error| error.raw_os_error() == Some(libc::ETIMEDOUT))
    }

    /// Sleeps if `word` is `value`. Returns false if that lasted for all of `timeout`.
    pub(crate) fn wait(self, word: *const u32, value: u32, timeout: Duration) -> bool {
        self.call(word, libc::FUTEX_WAIT, value, timeout)
    }

    pub(crate) fn wake(self, word: *const u32, count: i32) {
        self.call(word, libc::FUTEX_WAKE, count as u32, Duration::ZERO);
    }
}
