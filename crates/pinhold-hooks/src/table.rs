//! Tracked ranges that can also be found by what they overlap.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::listeners;
use crate::ranges::{ADDRESS_LIMIT, LEAF_SPAN, LONGEST, OnDemand, RangeTable, STRETCH};
use crate::seal::{RangeEntry, SHORTEST, Seal};

/// For each stretch of a leaf, whether a range ever started in it. Relaxed: whoever may unmap or
/// discard a range comes after its tracking.
type Used = [AtomicBool; LEAF_SPAN / STRETCH];

/// All zeroes is an empty table.
pub(crate) struct Table {
    ranges: RangeTable,
    /// It lets a search skip most of a large range.
    used: [OnDemand<Used>; ADDRESS_LIMIT / LEAF_SPAN],
}

impl Table {
    pub(crate) const fn new() -> Self {
        // SAFETY: it has only pointers that may be null, to tables whose zeroes mean "empty".
        unsafe { std::mem::zeroed() }
    }

    /// Tracks `range` if it can. A part of an earlier range needs no new memory for the table.
    pub(crate) fn insert(&self, range: Range<usize>) {
        if !(SHORTEST..=LONGEST).contains(&range.len()) || range.end > ADDRESS_LIMIT {
            return;
        }
        let leaves = &self.used[range.start / LEAF_SPAN..=(range.end - 1) / LEAF_SPAN];
        let all_mapped = leaves.iter().all(|used| used.get_or_map().is_some());
        let Some(used) = leaves[0].get().filter(|_| all_mapped) else { return };
        let used = &used[range.start % LEAF_SPAN / STRETCH];
        if !used.load(Relaxed) {
            used.store(true, Relaxed);
        }
        self.displace(&range);
        self.ranges.insert(range);
    }

    /// A block can be freed unseen, as through jemalloc's `sdallocx`. Its seal stays good while a
    /// search can find the block, because the hooks see whatever takes its pages away. So the block
    /// is ended here, before a new range takes its entry or one of its signposts.
    fn displace(&self, new: &Range<usize>) {
        let borders = ((new.start + 1).next_multiple_of(STRETCH)..new.end).step_by(STRETCH);
        let crossing = borders.filter_map(|border| self.crossing(border));
        for old in self.near(new.start).into_iter().chain(crossing) {
            self.remove(old.start);
        }
    }

    /// Ends the range that starts at `start`, if there is one.
    #[inline(always)]
    pub(crate) fn remove(&self, start: usize) {
        if let Some(range) = self.ranges.remove(start) {
            listeners::tell(range);
        }
    }

    /// The same, for a range that is about to be resized.
    pub(crate) fn remove_to_resize(&self, start: usize) {
        if let Some(range) = self.ranges.remove(start) {
            listeners::note_remap();
            listeners::tell(range);
        }
    }

    /// Breaks the seal on a range, which stays tracked.
    pub(crate) fn renew(&self, range: Range<usize>) {
        if self.entry(range.start).is_some_and(RangeEntry::renew) {
            listeners::tell(range);
        }
    }

    pub(crate) fn seal(&self, wanted: &Range<usize>) -> Option<(Range<usize>, Seal)> {
        self.ranges.seal(wanted)
    }

    #[inline(always)]
    fn entry(&self, address: usize) -> Option<&'static RangeEntry> {
        Some(self.ranges.leaf(address)?.entry(address))
    }

    /// The range that starts in the same 4 KiB as `address`.
    #[inline(always)]
    pub(crate) fn near(&self, address: usize) -> Option<Range<usize>> {
        self.entry(address)?.range(address)
    }

    /// The range that crosses into the stretch that starts at `border`.
    fn crossing(&self, border: usize) -> Option<Range<usize>> {
        // Relaxed: a hint, which is checked.
        let start = self.ranges.leaf(border)?.signpost(border).load(Relaxed);
        self.near(start).filter(|range| range.start < border && border < range.end)
    }

    /// Visits each range that overlaps `span`. `visit` may change the table.
    pub(crate) fn overlapping(&self, span: &Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        let mut offer = |found: Option<Range<usize>>| {
            found.filter(|range| range.start < span.end && span.start < range.end).map(&mut visit)
        };
        let (mut stretch, end) = (span.start / STRETCH * STRETCH, span.end.min(ADDRESS_LIMIT));
        offer(self.crossing(stretch));
        while stretch < end {
            let Some(used) = self.used[stretch / LEAF_SPAN].get() else {
                stretch = (stretch + 1).next_multiple_of(LEAF_SPAN);
                continue;
            };
            if used[stretch % LEAF_SPAN / STRETCH].load(Relaxed) {
                for address in (stretch..end.min(stretch + STRETCH)).step_by(SHORTEST) {
                    offer(self.near(address));
                }
            }
            stretch += STRETCH;
        }
    }
}
