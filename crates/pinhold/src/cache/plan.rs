//! What to register for a miss: under which witness, and how wide.

use std::ops::Range;
use std::ptr;

use super::entries::{Entries, LockedEntries};
use super::flight::{Miss, pages};
use super::reaper;
use crate::domain::Share;
use crate::witness::{Monitor, NoWitness, Probe, Witness};

/// Whether the entry `old` serves nothing that `new` does not serve as fast.
pub(super) fn makes_needless(new: &Share, old: &Share) -> bool {
    let is_fast = |share: &Share| matches!(share.witness(), Some(Witness::Tracked(_)));
    let serves_all = match new.access().is_remote() {
        true => new.access() == old.access() && new.range() == old.range(),
        // Local access never stands in for remote.
        false => new.access().can_stand_in_for(old.access()) && new.covers(&old.range()),
    };
    !ptr::eq(new.region(), old.region()) && serves_all && (is_fast(new) || !is_fast(old))
}

/// The best witness for the memory, and the most that may be registered under it.
pub(super) fn best_witness(
    entries: &Entries,
    miss: &Miss,
    probe: &mut Probe,
) -> Result<(Witness, Range<usize>), NoWitness> {
    if let Some((block, seal)) = Witness::seal(&miss.asked) {
        // The first and the last page may be shared, but they stay while the block does.
        return Ok((Witness::Tracked(seal), pages(&block)));
    }
    let monitor = Monitor::get()?;
    // The reaper also ends the process if only it and the monitor are left.
    reaper::start();
    let (since, swept) = (monitor.watch(&miss.asked, probe)?, entries.watched_swept.clone());
    // Only the caller's own pages are safe. The unmap of others may have been reported already.
    Ok((Witness::Watched { monitor, since, swept }, miss.least.clone()))
}

/// A miss that overlaps an entry of the same block is likely one of a run of windows. Rounding
/// it out to multiples of its own size keeps all of them within a few times the bytes that they
/// touch, where merging with the entry would register the same bytes again and again.
pub(super) fn widen(
    locked: &LockedEntries<'_>,
    miss: &Miss,
    witness: &Witness,
    bounds: &Range<usize>,
) -> Range<usize> {
    let (least, limits) = (&miss.least, &locked.entries.domain.device.limits);
    let Witness::Tracked(seal) = witness else { return least.clone() };
    let step = least.len().next_power_of_two();
    let wide = (least.start / step * step).max(bounds.start)
        ..least.end.next_multiple_of(step).min(bounds.end);
    let same_block = |other: &Share| {
        matches!(other.witness(), Some(Witness::Tracked(its)) if ptr::eq(its.word, seal.word))
            && !other.covers(least)
    };
    let allowed = !miss.access.is_remote()
        && limits.allows_overlap()
        && wide.len() <= limits.max_region_len().min(locked.entries.max_bytes / 4);
    let worth_it = allowed && wide != *least && locked.overlapping(least).iter().any(same_block);
    if worth_it { wide } else { least.clone() }
}
