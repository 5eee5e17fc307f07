//! Locking a sub-pool, and rebuilding its lists and bitmaps if the last holder died.

use super::locked::Heap;
use crate::Result;
use crate::arena::format::{BlockState, Kind, PAGE};
use crate::arena::shared::{Client, Patience, shelf, unless_busy};

impl<'a> Client<'a> {
    /// Locks a sub-pool, and repairs it if its last holder died.
    #[inline(always)]
    pub(crate) fn heap(self, sub_pool: usize, patience: Patience) -> Result<Heap<'a>> {
        let head = &self.segment.sub_pools()[sub_pool];
        let bytes = self.geometry.span(sub_pool);
        let span = (bytes.start / PAGE) as u32..(bytes.end / PAGE) as u32;
        let heap = Heap {
            client: self,
            head,
            span,
            guard: self.lock(&head.lock, &head.waiters, patience)?,
        };
        if heap.guard.needs_repair() {
            heap.repair()?;
        }
        Ok(heap)
    }

    /// Locks a sub-pool or, if it is busy, marks it so that a sweep does the caller's freeing.
    pub(super) fn heap_or_litter(self, sub_pool: usize) -> Result<Option<Heap<'a>>> {
        let heap = unless_busy(self.heap(sub_pool, Patience::Brief))?;
        if heap.is_none() {
            self.sub_pools()[sub_pool].littered.set(1);
        }
        Ok(heap)
    }
}

impl Heap<'_> {
    /// Finishes what a dead holder began. If this is cut short, the next repair starts again.
    #[cold]
    fn repair(&self) -> Result<()> {
        // The holder may have died in a sweep, and its burial may have to wait for its devices.
        self.head.littered.set(1);
        self.finish_seizures();
        if self.has_orphan()? {
            self.page(self.span.start)?.record.set_state(BlockState::BLANK);
        }
        // Most lists are empty already, and reading is cheaper than writing.
        let lists = self.head.bins.iter().chain(&self.head.slabs);
        lists.filter(|list| list.get() != 0).for_each(|list| list.set(0));
        self.head.filled.iter().for_each(|bits| bits.set(0));
        let mut free_since = None;
        let close = |since: Option<u32>, end| since.map_or(Ok(()), |it| self.list_as_one(it..end));
        for extent in self.extents() {
            let extent = extent?;
            let is_free = match extent.state.kind() {
                Kind::Blank | Kind::Free => true,
                Kind::Slab => self.relist_slab(extent.first)?,
                Kind::Unknown => return Err(self.damaged()),
                _ => false,
            };
            if is_free {
                self.page(extent.first)?.record.set_state(BlockState::BLANK);
                free_since.get_or_insert(extent.first);
            } else {
                close(free_since.take(), extent.first)?;
            }
        }
        close(free_since, self.span.end)?;
        self.guard.set_needs_repair(false);
        Ok(())
    }

    /// Rebuilds a slab's bitmap and lists the slab. Says whether it is empty and is to be freed.
    fn relist_slab(&self, first: u32) -> Result<bool> {
        let slab = self.slab(first)?;
        let free = slab.blank_slots();
        slab.page.record.len.set(free);
        if free != 0 && free != slab.all_slots() {
            self.link(&self.head.slabs[slab.class.index()], first, slab.page)?;
        }
        Ok(free == slab.all_slots() && !self.keep_if_protected(slab))
    }

    /// Frees the blocks that the dead holder was seizing. Each is either still owned or already
    /// free, because the lock has been held ever since.
    fn finish_seizures(&self) {
        let bytes = self.span.start as usize * PAGE..self.span.end as usize * PAGE;
        for place in self.client.used_lanes().iter().flat_map(|lane| lane.shelves.as_flattened()) {
            let word = place.get();
            let offset = (word & !shelf::SEIZED) as usize;
            if word & shelf::SEIZED != 0 && bytes.contains(&offset) {
                if let Some(spot) = self.block(offset, Kind::Owned) {
                    spot.record.set_state(BlockState::BLANK);
                }
                place.set(0);
            }
        }
    }
}
