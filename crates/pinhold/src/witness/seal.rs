//! The seal: a version number that changes before tracked memory is freed.
//!
//! An entry is a seqlock whose state is the sequence number and whose data is a range. A reader
//! validates with an exchange, which also tells the range's owner that its end must be reported.
//! The hooks library compiles this file too, so it uses nothing else of this crate.

use std::ops::Range;
#[cfg(not(loom))]
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

#[cfg(loom)]
use loom::sync::atomic::AtomicU64;

/// Shorter ranges are not tracked.
pub(super) const SHORTEST: usize = 4096;

const TRACKED: u64 = 1;
/// This generation has a seal. Without `TRACKED`, the flag means that a thread is filling the entry.
const SEALED: u64 = 2;
const GENERATION: u64 = 4;

/// Says whether a tracked range still has the pages that it had. A word never has a value twice.
#[derive(Clone, Copy)]
pub(crate) struct Seal {
    pub(crate) word: &'static AtomicU64,
    pub(crate) value: u64,
}

impl Seal {
    #[inline(always)]
    pub(crate) fn is_intact(self) -> bool {
        // Acquire: pairs with `end`, which comes before the allocator hands the address out again.
        self.word.load(Acquire) == self.value
    }
}

/// The range that starts in some 4 KiB of the address space. All zeroes is an empty entry.
#[derive(Default)]
#[repr(C)]
pub(super) struct RangeEntry {
    state: AtomicU64,
    /// The range's length, and below that its offset in these 4 KiB.
    extent: AtomicU64,
}

// In these methods, `near` is any address in the entry's 4 KiB.
impl RangeEntry {
    #[inline]
    fn range_in(&self, state: u64, near: usize) -> Option<Range<usize>> {
        // Acquire: a thread that reads a later generation's extent also sees the state change.
        let extent = (state & TRACKED != 0).then(|| self.extent.load(Acquire) as usize)?;
        let start = near - near % SHORTEST + extent % SHORTEST;
        Some(start..start + extent / SHORTEST)
    }

    #[inline(always)]
    pub(super) fn range(&self, near: usize) -> Option<Range<usize>> {
        // Acquire: pairs with `begin`.
        self.range_in(self.state.load(Acquire), near)
    }

    /// Tracks `range`, unless the entry is taken.
    #[inline]
    pub(super) fn begin(&self, range: &Range<usize>) -> bool {
        let take = |state| (state % GENERATION == 0).then_some(state | SEALED);
        // Acquire: the new extent is stored after the last generation's.
        let Ok(state) = self.state.fetch_update(Acquire, Relaxed, take) else { return false };
        // Release, both: they pair with the loads in `range_in` and `range`.
        self.extent.store((range.len() * SHORTEST + range.start % SHORTEST) as u64, Release);
        self.state.store(state | TRACKED, Release);
        true
    }

    /// Ends the range that starts at `start`. Returns the range if it was sealed.
    #[inline]
    pub(super) fn end(&self, start: usize) -> Option<Range<usize>> {
        let range = self.range(start).filter(|range| range.start == start)?;
        let next =
            |state| (state & TRACKED != 0).then_some(state - state % GENERATION + GENERATION);
        // AcqRel: Acquire pairs with `seal`, so the report finds the sealer's listener. Release
        // keeps the read of the extent before the next `begin`.
        let last = self.state.fetch_update(AcqRel, Relaxed, next).ok()?;
        (last & SEALED != 0).then_some(range)
    }

    /// Breaks the seal on a range that stays tracked. Returns whether there was a seal.
    #[allow(dead_code)] // Only the hooks see pages being dropped.
    pub(super) fn renew(&self) -> bool {
        let next = |old| (old % GENERATION == TRACKED | SEALED).then(|| old - SEALED + GENERATION);
        // Acquire: as in `end`.
        self.state.fetch_update(Acquire, Relaxed, next).is_ok()
    }

    /// The entry's range and a seal on it, if the range has all of `wanted`.
    pub(super) fn seal(
        &'static self,
        near: usize,
        wanted: &Range<usize>,
    ) -> Option<(Range<usize>, Seal)> {
        let mut range = 0..0;
        // The exchange succeeds only if the extent belongs to this generation. Acquire: pairs with
        // `begin`. Release: pairs with `end`, and keeps the read of the extent before the exchange.
        let marked = self.state.fetch_update(Release, Acquire, |state| {
            range = self.range_in(state, near)?;
            (range.start <= wanted.start && wanted.end <= range.end).then_some(state | SEALED)
        });
        Some((range, Seal { word: &self.state, value: marked.ok()? | SEALED }))
    }
}
