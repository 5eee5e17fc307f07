//! How much memory this process may pin.

use pinhold::Budget;

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The memlock limit in bytes, or `None` if there is none.
pub(crate) fn memlock_limit() -> Option<usize> {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limits` is valid for writing. The call cannot fail with these arguments.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limits) };
    (limits.rlim_cur != libc::RLIM_INFINITY).then_some(limits.rlim_cur as usize)
}

/// The budget of `bench`: all of the memlock limit. The default budget leaves a quarter of that for
/// the program's other uses, and this program has none.
pub(crate) fn budget() -> usize {
    let default = Budget::default().limit();
    let is_followed = |limit: &usize| (limit / 4 * 3..*limit).contains(&default);
    // A setting overrides this budget as it does every other.
    Budget::new(memlock_limit().filter(is_followed).unwrap_or(default)).limit()
}
