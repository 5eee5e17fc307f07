//! Counting the calls that may have moved witnessed memory, and any lock on it, to another address.
//!
//! Relaxed: most calls are counted before they are made, so the kernel's own locks order the count
//! before any check that finds the memory gone. For the others, see [`noted_late`].

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::{mem, ptr};

static OWN: AtomicU64 = AtomicU64::new(0);
static OF_HOOKS: AtomicPtr<AtomicU64> = AtomicPtr::new(ptr::null_mut());
static CATCH_UP: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

/// Counts one such call. It neither allocates, locks nor waits.
pub(crate) fn note() {
    OWN.fetch_add(1, Relaxed);
}

/// Adds in the count that the hooks keep.
pub(crate) fn include(count: &'static AtomicU64) {
    OF_HOOKS.store(ptr::from_ref(count).cast_mut(), Relaxed);
}

/// Says that some thread counts calls only after they were made, and how to wait for that thread.
pub(crate) fn noted_late(catch_up: fn()) {
    CATCH_UP.store(catch_up as *mut (), Relaxed);
}

/// A number that changes with each such call.
pub(crate) fn count() -> u64 {
    // SAFETY: it is null, or what `include` was given.
    let of_hooks = unsafe { OF_HOOKS.load(Relaxed).as_ref() };
    OWN.load(Relaxed) + of_hooks.map_or(0, |count| count.load(Relaxed))
}

/// Whether there was such a call since [`count`] was `before`.
pub(crate) fn any_since(before: u64) -> bool {
    // SAFETY: it is null, or what `noted_late` was given.
    let catch_up = unsafe { mem::transmute::<*mut (), Option<fn()>>(CATCH_UP.load(Relaxed)) };
    catch_up.inspect(|catch_up| catch_up());
    count() != before
}
