//! The monotonic clock, which all processes share, and a thread's own.

/// How far [`now_ms`] lags while the kernel's ticks come on time.
pub(crate) const CLOCK_LAG_MS: u64 = 10;

/// Milliseconds on a clock that all processes share, read with no system call.
pub(crate) fn now_ms() -> u64 {
    read_ns(libc::CLOCK_MONOTONIC_COARSE) / 1_000_000
}

/// The same clock, but slower, and with no lag even when a virtual machine misses its ticks.
pub(crate) fn exact_now_ms() -> u64 {
    now_ns() / 1_000_000
}

/// The exact clock in nanoseconds.
pub(crate) fn now_ns() -> u64 {
    read_ns(libc::CLOCK_MONOTONIC)
}

/// The CPU time of the calling thread. Reading it is a system call.
pub(crate) fn thread_time_ns() -> u64 {
    read_ns(libc::CLOCK_THREAD_CPUTIME_ID)
}

fn read_ns(clock: libc::clockid_t) -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is valid for writing. The call cannot fail with these arguments.
    unsafe { libc::clock_gettime(clock, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
