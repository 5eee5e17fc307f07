//! Hold against retire: the protocol that decides when an object ends, and who ends it.
//!
//! An object is kept by *shares*, which are a reference count in its [`Life`], and by hazard
//! pointers behind an asymmetric fence. All hazard pointers together count as one share, the `SEEN`
//! flag. Unlike classic hazard pointers, there is no list of retired objects to scan again later:
//! the last holder ends the object at once.
//!
//! To retire an object, its owner clears `LIVE`, runs the heavy barrier and sets `FENCED`. No new
//! hazard pointer can protect it then, so a thread whose scan finds none may clear `SEEN`. The
//! owner scans once, and so does each thread that clears a hazard pointer later. Exactly one thread
//! finds that no flag and no share is left.

use std::ptr;

use crate::runtime::barrier;
use crate::sys::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sys::sync::atomic::{AtomicPtr, AtomicU64};

/// New holds are allowed.
pub(crate) const LIVE: u64 = 1 << 0;
/// Hazard pointers may point here. An object that never had one retires without a barrier.
const SEEN: u64 = 1 << 1;
/// The reference bit for CLOCK: the object was used since eviction last looked.
const RECENT: u64 = 1 << 2;
/// Every hazard pointer that protects the object is visible to a thread that reads this flag.
const FENCED: u64 = 1 << 3;
/// With these flags, [`HazardPointer::protect`] alone keeps the object and records its use.
pub(crate) const READY: u64 = LIVE | SEEN | RECENT;
/// The bits from this one up to the shares are the object's own, and constant during a life.
pub(crate) const FIRST_OWN_FLAG: u64 = 1 << 4;

const SHARE: u64 = 1 << 16;

/// An object's flags and shares, in one word. Its memory is never freed, only used for a new life.
#[derive(Default)]
pub(crate) struct Life(AtomicU64);

fn is_over(word: u64) -> bool {
    word < SHARE && word & (SEEN | LIVE) == 0
}

impl Life {
    /// Begins a new life with one share and the object's own flags. It is not yet `LIVE`.
    pub(crate) fn begin(&self, own: u64) {
        debug_assert!(is_over(self.0.load(Relaxed)), "a life begins only after the last has ended");
        debug_assert!(
            own < SHARE && own.is_multiple_of(FIRST_OWN_FLAG),
            "only own flags are given"
        );
        // Relaxed: nobody can take a hold before `open`.
        self.0.store(own | SHARE, Relaxed);
    }

    /// Allows holds. The caller has a share.
    pub(crate) fn open(&self) {
        // Release: publishes the object's fields to each Acquire that finds it `LIVE`.
        let old = self.0.fetch_or(LIVE, Release);
        debug_assert!(old >= SHARE && old.is_multiple_of(FIRST_OWN_FLAG), "only a new life opens");
    }

    /// The word. It is only a hint unless the caller keeps the object.
    #[inline]
    pub(crate) fn load(&self) -> u64 {
        // Acquire: pairs with `open`.
        self.0.load(Acquire)
    }

    /// Takes a share if the object is live.
    pub(crate) fn try_share(&self) -> bool {
        // Acquire: pairs with `open`. 48 bits of count take years of leaking to fill.
        self.0.fetch_update(Acquire, Relaxed, |w| (w & LIVE != 0).then_some(w + SHARE)).is_ok()
    }

    /// Takes another share for a caller that has one.
    pub(crate) fn share_again(&self) {
        // Relaxed: the caller's share already keeps the object.
        let old = self.0.fetch_add(SHARE, Relaxed);
        debug_assert!(old >= SHARE, "only a share can be copied");
    }

    /// Gives a share back. True means that the caller must end the object.
    #[must_use]
    pub(crate) fn unshare(&self) -> bool {
        // AcqRel: every holder's use comes before the end.
        let old = self.0.fetch_sub(SHARE, AcqRel);
        debug_assert!(old >= SHARE, "a share is given back only once");
        is_over(old - SHARE)
    }

    pub(crate) fn shares(&self) -> u64 {
        self.load() / SHARE
    }

    /// Sets `flags` if the object is live, and says whether it is. It writes only to change them.
    fn mark(&self, flags: u64) -> bool {
        let change = |w| (w & LIVE != 0 && w & flags != flags).then_some(w | flags);
        // Acquire, both: pairs with `open`.
        self.0.fetch_update(Acquire, Acquire, change).unwrap_or_else(|same| same) & LIVE != 0
    }

    pub(crate) fn set_recent(&self) {
        self.mark(RECENT);
    }

    /// Clears the reference bit, and returns whether it was set.
    pub(crate) fn take_recent(&self) -> bool {
        // Relaxed: recency is only a hint.
        self.0.load(Relaxed) & RECENT != 0 && self.0.fetch_and(!RECENT, Relaxed) & RECENT != 0
    }

    /// Refuses new holds. The caller has a share, and goes on with [`Life::retire`].
    pub(crate) fn close(&self) {
        // Relaxed: the barriers in `retire` order it.
        self.0.fetch_and(!LIVE, Relaxed);
    }

    /// Hands closed objects over to their last holders, with one barrier for all. The caller has a
    /// share of each, and gives it back afterwards. `scan` reads every hazard pointer, and its
    /// result says whether one of them pointed to an object.
    pub(crate) fn retire<'a, Saw: Fn(&Self) -> bool>(
        lives: impl Iterator<Item = &'a Self> + Clone,
        scan: impl FnOnce() -> Saw,
    ) {
        debug_assert!(lives.clone().all(|it| it.0.load(Relaxed) & LIVE == 0), "it is closed first");
        // Relaxed: `mark` sets the flag only before `close`, in the order of this one word.
        let seen = lives.filter(|life| life.0.load(Relaxed) & SEEN != 0);
        if seen.clone().next().is_some() {
            // Pairs with the light barriers in `protect` and `release`.
            barrier::heavy();
            // Relaxed: the heavy barrier ends in a fence, which releases what it made visible.
            seen.clone().for_each(|life| _ = life.0.fetch_or(FENCED, Relaxed));
            // Pairs with the full barrier in `settle`.
            barrier::full();
            let saw = scan();
            seen.filter(|life| !saw(life)).for_each(Self::forget_hazards);
        }
    }

    /// Finishes a release from a closed object. True means that the caller must end the object.
    #[must_use]
    pub(crate) fn settle(&self, any_hazard_points_here: impl FnOnce() -> bool) -> bool {
        // Of two threads that each clear a hazard pointer, or of one and the retiring thread, at
        // least one sees what the other did.
        barrier::full();
        let waiting = |w| (w & (LIVE | SEEN | FENCED) == SEEN | FENCED).then_some(w + SHARE);
        // The share keeps the object in this life during the scan. Acquire: pairs with `retire`.
        if self.0.fetch_update(Acquire, Relaxed, waiting).is_err() {
            return false;
        }
        if !any_hazard_points_here() {
            self.forget_hazards();
        }
        self.unshare()
    }

    /// Drops the hazard pointers' joint share.
    fn forget_hazards(&self) {
        // Relaxed: the caller has a share, and its `unshare` passes on what the scan acquired.
        let old = self.0.fetch_and(!SEEN, Relaxed);
        debug_assert!(old >= SHARE && old & (LIVE | FENCED) == FENCED, "the barrier comes first");
    }
}

/// Says which object a thread holds. Only its owner sets it, but any thread may clear it.
#[derive(Default)]
pub(crate) struct HazardPointer(AtomicPtr<Life>);

impl HazardPointer {
    /// What it points to; null if it is free.
    #[inline(always)]
    pub(crate) fn target(&self) -> *const Life {
        // Acquire: pairs with `release`, so a holder's use comes before the scan that misses it.
        self.0.load(Acquire)
    }

    /// Points at `life` and returns its word. The object is protected if that has [`READY`].
    /// Either way, [`HazardPointer::release`] must follow.
    #[inline(always)]
    pub(crate) fn protect(&self, life: &Life) -> u64 {
        // Release: a scan that reads this also comes after the use of the last target.
        self.0.store(ptr::from_ref(life).cast_mut(), Release);
        // Either the retiring thread's scan sees the pointer, or the load below sees it closed.
        barrier::light();
        life.load()
    }

    /// The same, but sets the flags that are missing. Returns whether the object is protected.
    pub(crate) fn protect_and_mark(&self, life: &Life) -> bool {
        self.protect(life);
        life.mark(SEEN | RECENT)
    }

    /// Clears the pointer. True means that the caller must go on with [`Life::settle`].
    #[inline(always)]
    #[must_use]
    pub(crate) fn release(&self, life: &Life) -> bool {
        // Release: pairs with `target`.
        self.0.store(ptr::null_mut(), Release);
        // Either the retiring thread's scan sees it clear, or the load below sees it closed.
        barrier::light();
        // Relaxed: `settle` looks again, with ordering.
        life.0.load(Relaxed) & LIVE == 0
    }
}

#[cfg(all(test, debug_assertions, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_step_out_of_order_is_caught() {
        let misuses: [fn(&Life); 4] = [
            |life| life.begin(0),
            |life| life.open(),
            |life| Life::retire([life].into_iter(), || |_| false),
            |life| _ = [life.unshare(), life.unshare()],
        ];
        for misuse in misuses {
            let life = Life::default();
            life.begin(0);
            life.open();
            assert!(std::panic::catch_unwind(|| misuse(&life)).is_err());
        }
    }
}
