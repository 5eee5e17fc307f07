//! Making room by recency, with a variant of CLOCK that has times in place of reference bits.
//!
//! The hand goes round the arena in the order of addresses, so that what it frees lies together. It
//! evicts the entries last used no later than the horizon, which advances after each lap.

use std::ops::ControlFlow::{self, Break, Continue};
use std::ops::Range;

use super::entry::Entry;
use super::write::LockedKeys;
use crate::Result;
use crate::arena::format::{BlockState, Kind, PAGE};
use crate::arena::heap::{Extent, Heap};
use crate::arena::shared::{Patience, Protected};

/// A sub-pool's lock is given up after this many extents.
const STRETCH: usize = 512;

/// What came of clearing the way for a run.
pub(crate) enum Clearing {
    /// Entries were evicted, or tables moved.
    Changed,
    /// A run was found and nothing was done. Most likely another client has just cleared it.
    Needless,
    Impossible,
}

struct Run<'a> {
    pages: Range<u32>,
    entries: Vec<Entry<'a>>,
}

impl<'a> LockedKeys<'a> {
    /// Visits the extents from page `from` to the end of the arena, until `visit` stops it.
    fn go_round(
        &self,
        mut from: u32,
        mut visit: impl FnMut(&Heap<'a>, Extent) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let geometry = &self.client.geometry;
        while (from as usize) < geometry.size / PAGE {
            let heap =
                self.client.heap(geometry.sub_pool_at(from as usize * PAGE), Patience::Full)?;
            let mut extents = heap.extents_from(from);
            for extent in extents.by_ref().take(STRETCH) {
                if visit(&heap, extent?)?.is_break() {
                    return Ok(Break(()));
                }
            }
            from = extents.next().transpose()?.map_or(heap.span.end, |extent| extent.first);
        }
        Ok(Continue(()))
    }

    /// When an entry was last used. A time in the future is damage, and counts as long ago.
    fn last_use(&self, entry: &Entry<'_>) -> u64 {
        let now = self.client.header().reader.clock.get();
        Some(entry.trailer.used.get()).filter(|&used| used <= now).unwrap_or(0)
    }

    /// Evicts an entry, and says whether it was still in the index.
    fn evict(&self, entry: &Entry<'_>) -> Result<bool> {
        let found = self.lookup(entry.key)?.filter(|(_, found)| found.line == entry.line);
        if let Some((slot, _)) = found {
            self.unlink(slot, entry);
            self.head.evictions.add(1);
        }
        Ok(found.is_some())
    }

    /// Evicts about `bytes` of the least recently used entries, and returns how much it did.
    pub(crate) fn evict_oldest(&self, bytes: usize) -> Result<usize> {
        let (head, protected, mut evicted) = (self.head, self.client.protected(), 0);
        // At most three laps: the rest of this one, one to find the oldest use, one to evict it.
        for _ in 0..3 {
            let lap = self.go_round(head.hand.get() as u32, |heap, extent| {
                for (spot, state) in heap.blocks_in(extent)? {
                    if state.kind() != Kind::Keyed || protected.contains(state.detail()) {
                        continue;
                    }
                    let entry = Entry::at(self.client.segment, state.detail())?;
                    let used = self.last_use(&entry);
                    if used > head.horizon.get() {
                        head.oldest.set(head.oldest.get().min(used));
                    } else if entry.value.start == spot.offset && self.evict(&entry)? {
                        evicted += spot.capacity;
                    }
                }
                head.hand.set(extent.end().into());
                Ok(if evicted >= bytes { Break(()) } else { Continue(()) })
            })?;
            if lap.is_break() {
                break;
            }
            self.start_lap();
        }
        self.collect_garbage()?;
        Ok(evicted)
    }

    fn start_lap(&self) {
        let (head, clock) = (self.head, &self.client.header().reader.clock);
        let horizon = head.oldest.get().max(head.horizon.get().saturating_add(1)).min(clock.get());
        if horizon == clock.get() {
            // Advance the clock, so that values used from now on are newer than the horizon.
            clock.add(1);
        }
        head.horizon.set(horizon);
        head.oldest.set(u64::MAX);
        head.hand.set(0);
    }

    /// Clears the way for one free run of `pages`. If no such run is possible, it evicts nothing.
    pub(crate) fn evict_run(&self, pages: u32) -> Result<Clearing> {
        let (protected, hand) = (self.client.protected(), self.head.hand.get() as u32);
        let now = self.client.header().reader.clock.get();
        let older_half = self.head.horizon.get().midpoint(now);
        let outcome =
            |has_changed| if has_changed { Clearing::Changed } else { Clearing::Needless };
        for (from, newest) in [(hand, older_half), (0, older_half), (0, u64::MAX)] {
            if let Some(run) = self.find_run(from, pages, newest, &protected, false)? {
                self.head.hand.set(run.pages.end.into());
                let mut evicted = false;
                for entry in &run.entries {
                    evicted |= self.evict(entry)?;
                }
                self.collect_garbage()?;
                return Ok(outcome(evicted));
            }
        }
        // If the index grew while the arena was full, its tables are scattered and block all runs.
        match self.find_run(0, pages, u64::MAX, &protected, true)? {
            Some(run) => self.move_tables_from(&run.pages).map(outcome),
            None => Ok(Clearing::Impossible),
        }
    }

    /// The first run of `pages` that has only unprotected entries last used no later than `newest`.
    /// With `has_tables`, the run may also have tables of the index.
    fn find_run(
        &self,
        from: u32,
        pages: u32,
        newest: u64,
        protected: &Protected,
        has_tables: bool,
    ) -> Result<Option<Run<'a>>> {
        let (mut start, mut end, mut entries) = (None, 0, Vec::new());
        let found = self.go_round(from, |heap, extent| {
            // A tail is clear only if the extent before it is, since that has the block's record.
            let mut is_clear = extent.state.kind() != Kind::Tail || start.is_some();
            let is_movable = |state: BlockState| has_tables && state == BlockState::INDEX;
            for (_, state) in heap.blocks_in(extent)?.filter(|&(_, state)| !is_movable(state)) {
                is_clear &= state.kind() == Kind::Keyed && !protected.contains(state.detail());
                if is_clear {
                    let entry = Entry::at(self.client.segment, state.detail())?;
                    is_clear = self.last_use(&entry) <= newest;
                    entries.push(entry);
                }
            }
            end = extent.end();
            if !is_clear {
                entries.clear();
                start = None;
            } else if end - *start.get_or_insert(extent.first) >= pages {
                return Ok(Break(()));
            }
            Ok(Continue(()))
        })?;
        Ok(start.filter(|_| found.is_break()).map(|start| Run { pages: start..end, entries }))
    }

    /// Moves the tables that are in `pages` elsewhere, and says whether it changed anything.
    pub(crate) fn move_tables_from(&self, pages: &Range<u32>) -> Result<bool> {
        let is_inside = |number: &usize| pages.contains(&self.client.directory()[*number].get());
        let mut numbers: Vec<_> = self.client.table_numbers().skip(1).filter(is_inside).collect();
        let mut has_changed = false;
        // Evicting the last entry drops the tables.
        while let Some(number) = numbers.last().copied().filter(is_inside) {
            if let Some(offset) = self.page_outside(pages)? {
                self.move_table(number, offset)?;
                numbers.pop();
            } else if self.evict_oldest(numbers.len() * PAGE)? == 0 {
                break;
            }
            has_changed = true;
        }
        Ok(has_changed)
    }

    fn page_outside(&self, pages: &Range<u32>) -> Result<Option<usize>> {
        let take = |index| self.client.heap(index, Patience::Full)?.take_page_outside(pages);
        let from_the_end = (0..self.client.geometry.sub_pools).rev();
        from_the_end.map(take).find_map(Result::transpose).transpose()
    }
}
