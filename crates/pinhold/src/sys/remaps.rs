//! Counting the calls that may have moved cached memory, and any lock on it, to another address.
//!
//! Relaxed: a call is counted before it is made or before it is reported, and the kernel's own
//! locks order that before any look that finds the memory gone.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};

static OWN: AtomicU64 = AtomicU64::new(0);
static OF_HOOKS: AtomicPtr<AtomicU64> = AtomicPtr::new(ptr::null_mut());

/// It neither allocates, locks nor waits.
pub(crate) fn note() {
    OWN.fetch_add(1, Relaxed);
}

/// Adds in the count that the hooks keep.
pub(crate) fn include(count: &'static AtomicU64) {
    OF_HOOKS.store(ptr::from_ref(count).cast_mut(), Relaxed);
}

/// It changes with each such call.
pub(crate) fn count() -> u64 {
    // SAFETY: it is null, or what `include` was given.
    let of_hooks = unsafe { OF_HOOKS.load(Relaxed).as_ref() };
    OWN.load(Relaxed) + of_hooks.map_or(0, |count| count.load(Relaxed))
}
