//! Counting an opening's blocks and views, which may outlive every `Arena`.
//!
//! Each thread counts what it makes and drops in a tally of its own. Once the last `Arena` has gone
//! the sum can only fall, and whoever sees it at zero ends the opening. A drop writes its tally and
//! reads the phase, and closing does the reverse, with an asymmetric fence between the two steps.

use crate::runtime::barrier;
use crate::sys::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::atomic::{AtomicIsize, AtomicU8};

/// An `Arena` is left.
const OPEN: u8 = 0;
/// An `Arena` is left, and drops need a full fence because the kernel offers no asymmetric one.
const OPEN_FENCED: u8 = 1;
const CLOSING: u8 = 2;

/// The blocks and views that were made, less those that were dropped.
#[derive(Default)]
pub(super) struct Tally(AtomicIsize);

impl Tally {
    /// Counts a new block or view in the thread's `own` tally, or else in this shared one.
    #[inline(always)]
    pub(super) fn count_new(&self, own: Option<&Self>) {
        // Relaxed: the caller has an `Arena`, whose drop publishes the count.
        match own {
            Some(Self(own)) => own.store(own.load(Relaxed) + 1, Relaxed),
            None => _ = self.0.fetch_add(1, Relaxed),
        }
    }

    pub(super) fn get(&self) -> isize {
        // Acquire: a drop that is counted has finished with the arena.
        self.0.load(Acquire)
    }
}

/// Whether an opening still has an `Arena`. It is written only under the registry's lock.
#[derive(Default)]
pub(super) struct Phase(AtomicU8);

impl Phase {
    pub(super) fn open(&self, is_asymmetric: bool) {
        // Relaxed: whatever shares the opening publishes this too.
        self.0.store(if is_asymmetric { OPEN } else { OPEN_FENCED }, Relaxed);
    }

    /// After this, each drop is either in the `sum` of the tallies or sees the closing.
    pub(super) fn close(&self, sum: impl FnOnce() -> isize) {
        // Relaxed: the fence orders it, and with a sum of zero no drop is left to read it.
        let was_fenced = self.0.swap(CLOSING, Relaxed) == OPEN_FENCED;
        if sum() != 0 {
            if was_fenced { barrier::full() } else { barrier::heavy() }
        }
    }

    pub(super) fn is_closing(&self) -> bool {
        // Relaxed: the caller has the registry's lock, or has passed a fence.
        self.0.load(Relaxed) == CLOSING
    }

    /// Counts a drop in the thread's `own` tally, or else in the `shared` one. Another thread may
    /// free both from then on. It calls `if_closing` if the sum may have reached zero unseen.
    #[inline(always)]
    pub(super) fn count_drop(
        &self,
        own: Option<&Tally>,
        shared: &Tally,
        if_closing: impl FnOnce(&Self),
    ) {
        // Release: pairs with `Tally::get`.
        match own {
            Some(Tally(own)) => own.store(own.load(Relaxed) - 1, Release),
            None => _ = shared.0.fetch_sub(1, Release),
        }
        barrier::light();
        // Relaxed: the fence orders it.
        if self.0.load(Relaxed) != OPEN {
            self.look_again(if_closing);
        }
    }

    #[cold]
    fn look_again(&self, if_closing: impl FnOnce(&Self)) {
        barrier::full();
        if self.is_closing() {
            if_closing(self);
        }
    }
}
