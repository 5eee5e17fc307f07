//! What to register for a miss: under which witness, and how wide.

use std::ops::Range;
use std::ptr;

use super::entries::{Entries, LockedEntries};
use super::flight::{Miss, Width, pages};
use super::pieces::WholeId;
use super::reaper;
use crate::domain::Share;
use crate::sys::page_size;
use crate::witness::{Monitor, Probe, Seal, Uncached, Witness};

/// Whether the entry `old` serves nothing that `new` does not serve as fast.
pub(super) fn makes_needless(new: &Share, old: &Share) -> bool {
    let is_fast = |share: &Share| matches!(share.witness(), Some(Witness::Tracked(_)));
    let has_rights = match new.access().is_remote() {
        true => new.access() == old.access(),
        // Local access never stands in for remote.
        false => new.access().can_stand_in_for(old.access()),
    };
    let has_bytes = match new.is_exact() {
        true => old.is_exact() && new.range() == old.range(),
        false => new.covers(&old.range()),
    };
    let is_other = !ptr::eq(new.region(), old.region());
    is_other && has_rights && has_bytes && (is_fast(new) || !is_fast(old))
}

/// The best witness for the memory, and the most that may be registered under it.
pub(super) fn best_witness(
    entries: &Entries,
    miss: &Miss,
    probe: &Probe,
) -> Result<(Witness, Range<usize>), Uncached> {
    let limits = &entries.domain.device.limits;
    if !limits.may_cache {
        return Err(Uncached::NotAllowed);
    }
    if let Some((block, seal)) = Witness::seal(&miss.asked) {
        // The first and the last page may be shared, but they stay while the block does. No peer
        // may see the rest of them.
        let is_exact = miss.access.is_remote() || limits.works_by_address;
        let bounds = if is_exact { block } else { pages(&block) };
        return Ok((Witness::Tracked(seal), bounds));
    }
    let monitor = Monitor::get()?;
    // The reaper also ends the process if only it and the monitor are left.
    reaper::start();
    let (since, swept) = (monitor.watch(&miss.asked, probe)?, entries.watched_swept.clone());
    // Only the caller's own pages are safe. The unmap of others may have been reported already.
    Ok((Witness::Watched { monitor, since, swept }, miss.least.clone()))
}

/// The largest entry that could serve the miss: its block or, where the registrar takes no such
/// region, one of the equal parts that the block is cut into.
pub(super) fn whole_of(
    entries: &Entries,
    miss: &Miss,
    witness: &Witness,
    bounds: &Range<usize>,
) -> Option<Range<usize>> {
    let is_allowed = match witness {
        Witness::Watched { .. } => false,
        _ if miss.access.is_remote() => entries.settings.whole_blocks_remote,
        Witness::Tracked(_) => true,
        Witness::Gpu(_) => entries.settings.whole_blocks,
    };
    if !is_allowed {
        return None;
    }
    let most = entries.domain.device.limits.max_region_len() / page_size() * page_size();
    let start = bounds.start + (miss.least.start - bounds.start) / most * most;
    Some(start..start.saturating_add(most).min(bounds.end)).filter(|it| miss.least.end <= it.end)
}

/// How much to try for.
pub(super) fn choose(
    locked: &mut LockedEntries<'_>,
    miss: &Miss,
    witness: &Witness,
    (bounds, whole): (&Range<usize>, Option<&Range<usize>>),
) -> Width {
    let Witness::Tracked(seal) = witness else {
        return whole.cloned().map_or(Width::Least, Width::Whole);
    };
    let is_remote = miss.access.is_remote();
    if let Some(whole) = whole.filter(|&whole| is_remote || *whole != miss.least) {
        // Pieces overlap, so together they can exceed a budget that their block fits. From the
        // point where they cost as much as the whole, that pins less and never misses again.
        let at_first_sight = is_remote || locked.entries.settings.whole_blocks;
        let enough = if at_first_sight { 0 } else { whole.len() - miss.least.len() + 1 };
        let id = WholeId::new(seal, whole.start, miss.access);
        if locked.list.pieces.start_try(id, whole.len(), enough) {
            return Width::Whole(whole.clone());
        }
    }
    if is_remote { Width::Least } else { widen(locked, miss, seal, bounds) }
}

/// A miss that overlaps an entry of the same block is likely one of a run of windows. Rounding
/// it out to multiples of its own size keeps all of them within a few times the bytes that they
/// touch, where merging with the entry would register the same bytes again and again.
fn widen(locked: &LockedEntries<'_>, miss: &Miss, seal: &Seal, bounds: &Range<usize>) -> Width {
    let (least, limits) = (&miss.least, &locked.entries.domain.device.limits);
    let step = least.len().next_power_of_two();
    let wide = (least.start / step * step).max(bounds.start)
        ..least.end.next_multiple_of(step).min(bounds.end);
    let same_block = |other: &Share| {
        matches!(other.witness(), Some(Witness::Tracked(its)) if ptr::eq(its.word, seal.word))
            && !other.covers(least)
    };
    let allowed = limits.allows_overlap()
        && wide.len() <= limits.max_region_len().min(locked.entries.settings.max_bytes / 4);
    // Parts of a block that lie side by side share a page at each end, and are no such run.
    let page = page_size();
    let inner = miss.asked.start.next_multiple_of(page)..miss.asked.end / page * page;
    let worth_it = allowed && wide != *least && locked.overlapping(&inner).iter().any(same_block);
    if worth_it { Width::Wide(wide) } else { Width::Least }
}
