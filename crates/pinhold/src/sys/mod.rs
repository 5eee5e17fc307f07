//! What the kernel and the C library offer, behind small safe interfaces and with no policy.

pub(crate) mod clock;
pub(crate) mod descriptor;
pub(crate) mod futex;
pub(crate) mod map;
pub(crate) mod numa;
pub(crate) mod sanitizer;
pub(crate) mod shm;
pub(crate) mod sync;
pub(crate) mod uffd;
pub(crate) mod version;
pub(crate) mod vma;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

/// The effective user's id.
pub(crate) fn user() -> u32 {
    // SAFETY: `geteuid` has no preconditions.
    unsafe { libc::geteuid() }
}

/// A number that no other thread or process draws. A forked child has its parent's hash keys.
pub(crate) fn random_id() -> u64 {
    RandomState::new().hash_one((SystemTime::now(), std::process::id()))
}

/// The size of a page, in bytes.
pub(crate) fn page_size() -> usize {
    static SIZE: AtomicUsize = AtomicUsize::new(0);
    // Relaxed: every thread computes the same value, and it guards nothing else.
    let mut size = SIZE.load(Relaxed);
    if size == 0 {
        // SAFETY: `sysconf` has no preconditions.
        size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        SIZE.store(size, Relaxed);
    }
    size
}

/// How many CPUs the machine had at the first call. No more threads than that run at once.
pub(crate) fn online_cpus() -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    // Relaxed: any thread's value will do, and it guards nothing else.
    if COUNT.load(Relaxed) == 0 {
        // SAFETY: `sysconf` has no preconditions.
        COUNT.store(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize, Relaxed);
    }
    COUNT.load(Relaxed)
}

/// The whole pages that `len` bytes from `start` touch. That range must not wrap.
pub(crate) fn page_span(start: usize, len: usize) -> std::ops::Range<usize> {
    let mask = page_size() - 1;
    start & !mask..(start + len).saturating_add(mask) & !mask
}

/// The soft limit on an `RLIMIT_` resource, if there is one.
pub(crate) fn soft_limit(resource: u32) -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is valid for writing.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)
}

/// The value after `field`, such as `VmLck:`, in the calling thread's status in `/proc`.
pub(crate) fn status_field(field: &str) -> Option<String> {
    let status = std::fs::read("/proc/thread-self/status").ok()?;
    // The thread's name is in there too, and need not be UTF-8.
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
}

/// Turns a system call's -1 into the error in `errno`.
pub(crate) fn check<T: Copy + Into<i64>>(result: T) -> io::Result<T> {
    if result.into() == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Repeats a call that a signal interrupted.
pub(crate) fn retry<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            other => return other,
        }
    }
}

/// Starts to load the cache line at `address`, which need not be mapped.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nostack, readonly));
    }
}

/// Moves the branch that calls it out of the way, so that the other runs straight through.
#[cold]
#[inline(always)]
pub(crate) fn out_of_line() {}
