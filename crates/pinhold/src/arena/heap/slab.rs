//! Slabs: extents cut into equal slots, with the slots' records at their end.

use std::ops::Range;

use super::locked::Heap;
use crate::Result;
use crate::arena::format::{BlockState, Class, Kind};

impl<'a> Heap<'a> {
    pub(super) fn take_slot(&self, class: Class, from_end: bool) -> Result<Option<usize>> {
        let list = &self.head.slabs[class.index()];
        if list.get() == 0 && !self.add_slab(class, from_end)? {
            return Ok(None);
        }
        let slab = self.slab(list.get())?;
        let free = slab.page.record.len.get();
        let spot = slab.spot(free.trailing_zeros() as usize);
        let spot =
            spot.filter(|spot| spot.record.state() == BlockState::BLANK && slab.class == class);
        let spot = spot.ok_or_else(|| self.damaged())?;
        slab.page.record.len.set(free & (free - 1));
        if free.is_power_of_two() {
            self.unlink(list, slab.page)?;
        }
        spot.record.set_state(self.client.id.owns());
        Ok(Some(spot.offset))
    }

    #[cold]
    fn add_slab(&self, class: Class, from_end: bool) -> Result<bool> {
        for pages in [class.slab_pages(), class.fewest_pages()] {
            let place = |free: Range<u32>| {
                let start = || if from_end { free.end - pages } else { free.start };
                (free.len() >= pages as usize).then(start)
            };
            let Some(first) = self.take_pages(pages, true, place)? else { continue };
            let slab = self.client.slab_of(first, class).ok_or_else(|| self.damaged())?;
            slab.records.iter().for_each(|record| record.set_state(BlockState::BLANK));
            for number in first..first + pages {
                self.page(number)?.head.set(first);
            }
            slab.page.record.len.set(slab.all_slots());
            slab.page.record.set_state(Kind::Slab.with(class.index() as u64));
            self.link(&self.head.slabs[class.index()], first, slab.page)?;
            return Ok(true);
        }
        Ok(false)
    }

    /// Frees a blank slot, and the slab too if no other slot is in use.
    pub(super) fn release_slot(&self, first: u32, offset: usize) -> Result<()> {
        let slab = self.slab(first)?;
        let list = &self.head.slabs[slab.class.index()];
        let was_free = slab.page.record.len.get();
        let free = was_free | 1 << (slab.slot_at(offset) % 64);
        slab.page.record.len.set(free);
        if was_free == 0 {
            self.link(list, first, slab.page)?;
        }
        if free != slab.all_slots() {
            return Ok(());
        }
        if slab.blank_slots() != free {
            return Err(self.damaged());
        }
        self.unlink(list, slab.page)?;
        if self.keep_if_protected(slab) {
            return Ok(());
        }
        slab.page.record.set_state(BlockState::BLANK);
        self.release_pages(first)
    }
}
