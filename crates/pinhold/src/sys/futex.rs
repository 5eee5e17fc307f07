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
    /// Returns false if the call timed out or was interrupted.
    fn call(self, word: *const u32, operation: c_int, value: u32, time: Duration) -> bool {
        let time =
            libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
        // SAFETY: the kernel checks the addresses, and neither operation writes to them.
        let result = unsafe {
            libc::syscall(libc::SYS_futex, word, operation | self as c_int, value, &time)
        };
        let error = super::check(result).err().and_then(|error| error.raw_os_error());
        !matches!(error, Some(libc::ETIMEDOUT | libc::EINTR))
    }

    /// Sleeps if `word` is `value`. Returns false if `timeout` or a signal ended the sleep.
    pub(crate) fn wait(self, word: *const u32, value: u32, timeout: Duration) -> bool {
        self.call(word, libc::FUTEX_WAIT, value, timeout)
    }

    pub(crate) fn wake(self, word: *const u32, count: i32) {
        self.call(word, libc::FUTEX_WAKE, count as u32, Duration::ZERO);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::os::unix::thread::JoinHandleExt;
    use std::thread;

    use super::*;

    /// A waiter that took a profiler's signals for wake-ups would never look for a dead holder.
    #[test]
    fn a_signal_is_no_wake_up() {
        extern "C" fn ignore(_: c_int) {}
        crate::testkit::alone(|| {
            // SAFETY: the handler does nothing.
            unsafe { libc::signal(libc::SIGUSR1, ignore as *const () as usize) };
            let waiter = thread::spawn(|| Scope::Threads.wait(&7, 7, Duration::from_secs(3600)));
            while !waiter.is_finished() {
                // SAFETY: the thread has not been joined.
                unsafe { libc::pthread_kill(waiter.as_pthread_t(), libc::SIGUSR1) };
                thread::yield_now();
            }
            assert!(!waiter.join().unwrap());
        });
    }
}
