//! What a miss asks for, and what to register for it: under which witness, and how wide.

use std::ops::Range;
use std::ptr;

use super::entries::{Locked, entry};
use super::reaper;
use super::shared::Shared;
use crate::Access;
use crate::domain::Share;
use crate::sys::page_span;
use crate::witness::{Monitor, NoWitness, Probe, Tracker, Watch, Witness};

pub(super) fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

pub(super) fn within(inner: &Range<usize>, outer: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

pub(super) fn pages(range: &Range<usize>) -> Range<usize> {
    page_span(range.start, range.len())
}

pub(super) struct Miss {
    pub(super) start: *const u8,
    pub(super) asked: Range<usize>,
    /// The least that an entry for it has: its pages, unless a peer is to have access.
    pub(super) least: Range<usize>,
    pub(super) access: Access,
}

/// Whether the entry `old` serves nothing that `new` does not serve as fast.
pub(super) fn makes_needless(new: &Share, old: &Share) -> bool {
    let is_fast = |share| matches!(entry(share).witness, Witness::Tracked(_));
    let serves_all = match new.access().is_remote() {
        true => new.access() == old.access() && new.range() == old.range(),
        // Local access never stands in for remote.
        false => new.access().can_stand_in_for(old.access()) && new.covers(&old.range()),
    };
    !ptr::eq(new.region(), old.region()) && serves_all && (is_fast(new) || !is_fast(old))
}

impl Shared {
    /// The best witness for the memory, and the most that may be registered under it.
    pub(super) fn witness(
        &self,
        miss: &Miss,
        probe: &mut Probe,
    ) -> Result<(Witness, Range<usize>), NoWitness> {
        if let Some((block, seal)) = Tracker::seal(&miss.asked) {
            // The first and the last page may be shared, but they stay while the block does.
            return Ok((Witness::Tracked(seal), pages(&block)));
        }
        let monitor = Monitor::get()?;
        // The reaper sees to it that neither thread keeps the process from ending.
        reaper::start();
        let (since, swept) = (monitor.watch(&miss.asked, probe)?, self.watched_swept.clone());
        // Only pages that the caller holds: others may have been reported already, and be about
        // to go.
        Ok((Witness::Watched(Watch { monitor, since, swept }), miss.least.clone()))
    }

    /// A miss that overlaps an entry of the same block is likely one of a run of windows. Rounding
    /// it out to multiples of its own size keeps all of them within a few times the bytes that they
    /// touch, where merging with the entry would register the same bytes again and again.
    pub(super) fn widen(
        &self,
        locked: &Locked<'_>,
        miss: &Miss,
        witness: &Witness,
        bounds: &Range<usize>,
    ) -> Range<usize> {
        let (least, limits) = (&miss.least, &self.domain.device.limits);
        let Witness::Tracked(seal) = witness else { return least.clone() };
        let step = least.len().next_power_of_two();
        let wide = (least.start / step * step).max(bounds.start)
            ..least.end.next_multiple_of(step).min(bounds.end);
        let same_block = |other: &Share| {
            matches!(entry(other).witness, Witness::Tracked(its) if ptr::eq(its.word, seal.word))
                && !other.covers(least)
        };
        let allowed = !miss.access.is_remote()
            && limits.allows_overlap()
            && wide.len() <= limits.max_region_len().min(self.max_bytes / 4);
        let worth_it =
            allowed && wide != *least && locked.overlapping(least).iter().any(same_block);
        if worth_it { wide } else { least.clone() }
    }
}
