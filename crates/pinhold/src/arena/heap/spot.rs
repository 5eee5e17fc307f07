//! Finding a block and its record from an offset. This takes no lock and writes nothing.

use std::ops::Range;

use crate::arena::format::{BlockState, Class, Kind, LINE, PAGE, Page, Record};
use crate::arena::shared::{FROZEN, Segment};

/// Where a block, or a free slot, is.
#[derive(Clone, Copy)]
pub(crate) struct Spot<'a> {
    pub(crate) offset: usize,
    pub(crate) capacity: usize,
    pub(crate) record: &'a Record,
    /// The first page of its slab.
    pub(crate) slab: Option<u32>,
}

impl Spot<'_> {
    /// The line that the views of a frozen block protect.
    pub(crate) fn frozen_line(&self) -> u64 {
        (self.offset / LINE) as u64 | FROZEN
    }

    pub(crate) fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.capacity
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Slab<'a> {
    pub(super) first: u32,
    pub(crate) page: &'a Page,
    pub(crate) class: Class,
    /// The records of its 1 to 64 slots.
    pub(super) records: &'a [Record],
}

impl Segment {
    /// The block that starts at `offset`, if one does. The answer lasts only while the caller owns
    /// the block or has the lock; otherwise the record may be any 16 bytes of the arena.
    #[inline]
    pub(crate) fn spot(&self, offset: usize) -> Option<Spot<'_>> {
        let page = self.pages().get(offset / PAGE).filter(|_| self.geometry.admits(offset, 0))?;
        if !page.record.state().is_block() {
            return self.slab(page.head.get())?.spot_at(offset);
        }
        // A block that goes on into later sub-pools is longer than its first extent.
        let len = (page.record.len.get() as usize).checked_next_multiple_of(PAGE)?;
        let capacity = len.max(page.pages.get() as usize * PAGE);
        (offset.is_multiple_of(PAGE) && self.geometry.admits(offset, capacity)).then_some(Spot {
            offset,
            capacity,
            record: &page.record,
            slab: None,
        })
    }

    /// The slab that starts at page `first`, if one does.
    #[inline]
    pub(crate) fn slab(&self, first: u32) -> Option<Slab<'_>> {
        let state = self.pages().get(first as usize)?.record.state();
        let class = Class::numbered(state.detail()).filter(|_| state.kind() == Kind::Slab)?;
        self.slab_of(first, class)
    }

    #[inline]
    pub(super) fn slab_of(&self, first: u32, class: Class) -> Option<Slab<'_>> {
        let page = self.pages().get(first as usize)?;
        let (start, pages) = (first as usize * PAGE, page.pages.get());
        let (len, slots) = (pages as usize * PAGE, class.slots(pages));
        if slots == 0 || !self.geometry.admits(start, len) {
            return None;
        }
        let records = self.in_payload(start + len - slots * size_of::<Record>(), slots).ok()?;
        debug_assert!(slots * (class.size() + size_of::<Record>()) <= len, "slots overlap records");
        Some(Slab { first, page, class, records })
    }
}

impl<'a> Slab<'a> {
    #[inline]
    pub(super) fn spot(&self, slot: usize) -> Option<Spot<'a>> {
        let (record, capacity) = (self.records.get(slot)?, self.class.size());
        let offset = self.first as usize * PAGE + slot * capacity;
        Some(Spot { offset, capacity, record, slab: Some(self.first) })
    }

    #[inline]
    pub(super) fn slot_at(&self, offset: usize) -> usize {
        (offset.wrapping_sub(self.first as usize * PAGE) as u32 / self.class.size() as u32) as usize
    }

    #[inline]
    fn spot_at(&self, offset: usize) -> Option<Spot<'a>> {
        self.spot(self.slot_at(offset)).filter(|spot| spot.offset == offset)
    }

    pub(crate) fn spots(self) -> impl Iterator<Item = Spot<'a>> {
        (0..).map_while(move |slot| self.spot(slot))
    }

    /// The bytes of all its slots.
    pub(crate) fn capacity(&self) -> usize {
        self.records.len() * self.class.size()
    }

    /// The bitmap when every slot is free.
    pub(crate) fn all_slots(&self) -> u64 {
        u64::MAX >> (64 - self.records.len())
    }

    /// The bitmap of the slots whose records are blank.
    pub(crate) fn blank_slots(&self) -> u64 {
        let is_blank = |record: &Record| u64::from(record.state() == BlockState::BLANK);
        self.records.iter().rev().fold(0, |bits, record| bits << 1 | is_blank(record))
    }
}
