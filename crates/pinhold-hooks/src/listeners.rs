//! The copies of pinhold that want to hear of broken seals.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::{mem, ptr};

use crate::interface::Listener;

/// Filled from the start, and never emptied. AcqRel and Acquire: a listener is called only after
/// what its copy did to prepare. A seal's own ordering makes its breaker see the listener.
static LISTENERS: [AtomicPtr<()>; 64] = [const { AtomicPtr::new(ptr::null_mut()) }; 64];

#[unsafe(export_name = "pinhold_hooks_remaps_v1")]
static REMAPS: AtomicU64 = AtomicU64::new(0);

/// Call it before sealed memory may be moved. Relaxed: the kernel orders it before the move.
pub(crate) fn note_remap() {
    REMAPS.fetch_add(1, Relaxed);
}

/// False if there is no room.
pub(crate) fn add(listener: Listener) -> bool {
    let new = listener as *mut ();
    LISTENERS.iter().any(|place| {
        place
            .compare_exchange(ptr::null_mut(), new, AcqRel, Acquire)
            .err()
            .is_none_or(|it| it == new)
    })
}

#[cold]
pub(crate) fn tell(range: Range<usize>) {
    for place in &LISTENERS {
        // SAFETY: it is null or what `add` was given, whose library stays loaded.
        match unsafe { mem::transmute::<*mut (), Option<Listener>>(place.load(Acquire)) } {
            Some(listener) => listener(range.start, range.end),
            None => break,
        }
    }
}
