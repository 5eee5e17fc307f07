//! The life of a region, in one word, and the protocol that decides when it ends.
//!
//! A region is kept in two ways. A *share* is a count in this word: its owner has one, and so do
//! slow paths. A *slot* is a pointer in a thread's own record, which a hit sets with a plain store.
//! All slots together count as one share, the `SEEN` flag.
//!
//! To retire a region, its owner clears `LIVE`, runs the heavy barrier and sets `FENCED`. From then
//! on no new slot can protect it, so whoever scans the slots and finds none may clear `SEEN`: the
//! owner tries once, and so does everyone who empties a slot later. The region ends when neither
//! flag nor count is left, which exactly one thread observes.

use std::ptr;

use crate::Access;
use crate::runtime::barrier;
use crate::sys::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sys::sync::atomic::{AtomicPtr, AtomicU64};

/// New holds are allowed.
pub(crate) const LIVE: u64 = 1 << 0;
/// Slots may point here. A region that never had a hit retires without a barrier.
pub(crate) const SEEN: u64 = 1 << 1;
/// It had a hit since eviction last looked.
pub(crate) const RECENT: u64 = 1 << 2;
/// Every slot that protects it is visible to whoever reads this flag.
const FENCED: u64 = 1 << 3;
/// It is a cache's, and a hit needs more than the hot path checks: a probe, or an exact range.
pub(crate) const SLOW: u64 = 1 << 4;

const ACCESS_SHIFT: u32 = 8;
const SHARE: u64 = 1 << 16;
const SHARES: u64 = !(SHARE - 1);

/// `access` as it stands in the word.
#[inline]
pub(crate) const fn access_flags(access: Access) -> u64 {
    (access.bits() as u64) << ACCESS_SHIFT
}

pub(crate) fn access_in(word: u64) -> Access {
    Access::from_bits((word >> ACCESS_SHIFT) as u8)
}

#[derive(Default)]
pub(crate) struct State(AtomicU64);

impl State {
    /// Begins a new life with one share, not yet `LIVE`.
    pub(crate) fn begin(&self, flags: u64) {
        // Relaxed: nobody can take a hold before `open`.
        self.0.store(flags | SHARE, Relaxed);
    }

    /// Allows holds. The caller has a share.
    pub(crate) fn open(&self) {
        // Release: publishes the region's fields to the Acquire that finds it `LIVE`.
        self.0.fetch_or(LIVE, Release);
    }

    /// The word. Only a holder can rely on more than a hint.
    #[inline]
    pub(crate) fn load(&self) -> u64 {
        // Acquire: pairs with `open`.
        self.0.load(Acquire)
    }

    /// Takes a share if the region is live.
    pub(crate) fn try_share(&self) -> bool {
        // Acquire: pairs with `open`. 48 bits of count take years of leaking to fill.
        self.0.fetch_update(Acquire, Relaxed, |w| (w & LIVE != 0).then_some(w + SHARE)).is_ok()
    }

    /// Takes another share for a caller that has one.
    pub(crate) fn share_again(&self) {
        // Relaxed: the caller's share already keeps the region.
        self.0.fetch_add(SHARE, Relaxed);
    }

    /// Gives a share back. True means that the caller must end the region.
    #[must_use]
    pub(crate) fn unshare(&self) -> bool {
        // AcqRel: every holder's use comes before the end.
        (self.0.fetch_sub(SHARE, AcqRel) - SHARE) & (SHARES | SEEN | LIVE) == 0
    }

    /// Sets `flags` if the region is live, writing only if that changes them. Returns the word.
    pub(crate) fn mark(&self, flags: u64) -> u64 {
        let change = |w| (w & LIVE != 0 && w & flags != flags).then_some(w | flags);
        // AcqRel: Acquire pairs with `open`; Release shows the caller's slot to `close`.
        self.0.fetch_update(AcqRel, Acquire, change).map_or_else(|same| same, |old| old | flags)
    }

    /// Clears the mark of recent use, and returns whether it was set.
    pub(crate) fn take_recent(&self) -> bool {
        // Relaxed: recency is only a hint.
        self.0.load(Relaxed) & RECENT != 0 && self.0.fetch_and(!RECENT, Relaxed) & RECENT != 0
    }

    pub(crate) fn shares(&self) -> u64 {
        self.load() / SHARE
    }

    /// Refuses new holds. The caller has a share, and goes on with [`State::has_slots`].
    pub(crate) fn close(&self) {
        // AcqRel: pairs with `mark`.
        self.0.fetch_and(!LIVE, AcqRel);
    }

    /// Whether a closed region needs the heavy barrier and then [`State::fence`].
    pub(crate) fn has_slots(&self) -> bool {
        self.load() & SEEN != 0
    }

    /// Notes that the heavy barrier ran after `close`. The caller then runs the full barrier,
    /// scans the slots, and calls [`State::forget_slots`] if none points here.
    pub(crate) fn fence(&self) {
        // Release: passes on what the barrier made visible, to the Acquire in `Slot::settle`.
        self.0.fetch_or(FENCED, Release);
    }

    /// Drops the slots' joint share. The caller has a share of its own.
    pub(crate) fn forget_slots(&self) {
        // Release: passes on the uses that the scan acquired, to whoever ends the region.
        self.0.fetch_and(!SEEN, Release);
    }
}

/// Where a thread says which region it holds. Any thread may empty it; only its owner fills it.
#[derive(Default)]
pub(crate) struct Slot(AtomicPtr<State>);

impl Slot {
    /// What it points to; null if it is free.
    #[inline(always)]
    pub(crate) fn target(&self) -> *const State {
        // Acquire: pairs with `release`, so a holder's use comes before the scan that misses it.
        self.0.load(Acquire)
    }

    /// Points at `state` and returns its word. The region is protected if that has `LIVE` and
    /// `SEEN`. Either way, [`Slot::release`] must follow.
    #[inline(always)]
    pub(crate) fn protect(&self, state: &State) -> u64 {
        // Release: a scan that reads this also comes after the use of the slot's last region.
        self.0.store(ptr::from_ref(state).cast_mut(), Release);
        // Either the retiring thread's scan sees the slot, or the load below sees it closed.
        barrier::light();
        state.load()
    }

    /// Empties the slot. True means that the caller must go on with [`Slot::settle`].
    #[inline(always)]
    #[must_use]
    pub(crate) fn release(&self, state: &State) -> bool {
        // Release: pairs with `target`.
        self.0.store(ptr::null_mut(), Release);
        // Either the retiring thread's scan sees it empty, or the load below sees it closed.
        barrier::light();
        // Relaxed: `settle` looks again, with ordering.
        state.0.load(Relaxed) & LIVE == 0
    }

    /// Finishes a release from a closed region. True means that the caller must end the region.
    #[must_use]
    pub(crate) fn settle(state: &State, any_slot_points_here: impl FnOnce() -> bool) -> bool {
        // Of two threads that each empty a slot, or of one and the retiring thread, at least one
        // sees what the other did.
        barrier::full();
        let waiting = |w| (w & (LIVE | SEEN | FENCED) == SEEN | FENCED).then_some(w + SHARE);
        // The share keeps the region in this life during the scan. Acquire: pairs with `fence`.
        if state.0.fetch_update(Acquire, Relaxed, waiting).is_err() {
            return false;
        }
        if !any_slot_points_here() {
            state.forget_slots();
        }
        state.unshare()
    }
}
