//! Slabs: extents cut into equal slots, with the slots' records at their end.

use std::ops::Range;

use super::{Heap, Spot};
use crate::Result;
use crate::arena::format::PAGE;
use crate::arena::format::class::Class;
use crate::arena::format::layout::{Page, Record};
use crate::arena::format::state::{Kind, State};
use crate::arena::shared::segment::Segment;

#[derive(Clone, Copy)]
pub(crate) struct Slab<'a> {
    pub(super) first: u32,
    pub(crate) page: &'a Page,
    pub(crate) class: Class,
    /// From 1 to 64 of them.
    records: &'a [Record],
}

impl Segment {
    /// The slab that starts at page `first`, if one does.
    #[inline]
    pub(crate) fn slab(&self, first: u32) -> Option<Slab<'_>> {
        let state = self.pages().get(first as usize)?.record.state();
        let class = Class::numbered(state.detail()).filter(|_| state.kind() == Kind::Slab)?;
        self.slab_of(first, class)
    }

    #[inline]
    fn slab_of(&self, first: u32, class: Class) -> Option<Slab<'_>> {
        let page = self.pages().get(first as usize)?;
        let (start, pages) = (first as usize * PAGE, page.pages.get());
        let (len, slots) = (pages as usize * PAGE, class.slots(pages));
        if slots == 0 || !self.geometry.admits(start, len) {
            return None;
        }
        let records = self.in_payload(start + len - slots * size_of::<Record>(), slots).ok()?;
        Some(Slab { first, page, class, records })
    }
}

impl<'a> Slab<'a> {
    #[inline]
    fn spot(&self, slot: usize) -> Option<Spot<'a>> {
        let (record, capacity) = (self.records.get(slot)?, self.class.size());
        let offset = self.first as usize * PAGE + slot * capacity;
        Some(Spot { offset, capacity, record, slab: Some(self.first) })
    }

    #[inline]
    fn slot_at(&self, offset: usize) -> usize {
        (offset.wrapping_sub(self.first as usize * PAGE) as u32 / self.class.size() as u32) as usize
    }

    #[inline]
    pub(super) fn spot_at(&self, offset: usize) -> Option<Spot<'a>> {
        self.spot(self.slot_at(offset)).filter(|spot| spot.offset == offset)
    }

    pub(crate) fn spots(self) -> impl Iterator<Item = Spot<'a>> {
        (0..).map_while(move |slot| self.spot(slot))
    }

    /// The bitmap when every slot is free.
    pub(crate) fn all_slots(&self) -> u64 {
        u64::MAX >> (64 - self.records.len())
    }

    /// The bitmap that the records call for.
    pub(crate) fn blank_slots(&self) -> u64 {
        let is_blank = |record: &Record| u64::from(record.state() == State::BLANK);
        self.records.iter().rev().fold(0, |bits, record| bits << 1 | is_blank(record))
    }
}

impl<'a> Heap<'a> {
    #[inline]
    pub(super) fn slab(&self, first: u32) -> Result<Slab<'a>> {
        let slab = self.client.segment.slab(first).filter(|_| self.span.contains(&first));
        slab.ok_or_else(|| self.damaged())
    }

    pub(super) fn take_slot(&self, class: Class) -> Result<Option<usize>> {
        let list = &self.head.slabs[class.index()];
        if list.get() == 0 && !self.add_slab(class)? {
            return Ok(None);
        }
        let slab = self.slab(list.get())?;
        let free = slab.page.record.len.get();
        let spot = slab.spot(free.trailing_zeros() as usize);
        let spot = spot.filter(|spot| spot.record.state() == State::BLANK && slab.class == class);
        let spot = spot.ok_or_else(|| self.damaged())?;
        slab.page.record.len.set(free & (free - 1));
        if free.is_power_of_two() {
            self.unlink(list, slab.page)?;
        }
        spot.record.set_state(self.client.id.owns());
        Ok(Some(spot.offset))
    }

    #[cold]
    fn add_slab(&self, class: Class) -> Result<bool> {
        for pages in [class.slab_pages(), class.fewest_pages()] {
            let place = |free: Range<u32>| (free.len() >= pages as usize).then_some(free.start);
            let Some(first) = self.take_pages(pages, true, place)? else { continue };
            let slab = self.client.slab_of(first, class).ok_or_else(|| self.damaged())?;
            slab.records.iter().for_each(|record| record.set_state(State::BLANK));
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

    /// Frees a blank slot, and its slab too if that was the last.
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
        if self.keep_if_held(slab) {
            return Ok(());
        }
        slab.page.record.set_state(State::BLANK);
        self.release_pages(first)
    }
}
