//! The allocator behind the shelves.
//!
//! The truth is the chain of extents in each sub-pool, which each page's `pages` links, and the
//! state of each block. Every step changes it in one write. The free lists, the lists of slabs and
//! their bitmaps are derived, and whoever takes a lock over from the dead builds them afresh.

mod claim;
mod extent;
mod slab;
mod span;
mod sweep;
mod walk;

use std::ops::Range;

use super::format::class::Class;
use super::format::layout::{Page, Record, SubPool};
use super::format::state::{Kind, State};
use super::format::{LINE, PAGE};
use super::shared::holds::FROZEN;
use super::shared::lock::{Guard, Patience, unless_busy};
use super::shared::segment::Segment;
use super::shared::{Client, damaged};
use crate::{Error, Result};
pub(super) use extent::{bin_of, filled_bin};
pub(super) use slab::Slab;
pub(super) use walk::Extent;

/// A sub-pool, locked.
pub(super) struct Heap<'a> {
    client: Client<'a>,
    pub(super) head: &'a SubPool,
    /// Its pages.
    pub(super) span: Range<u32>,
    guard: Guard<'a>,
}

/// What a block must be like.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) len: usize,
    /// The class whose slabs hold it, if it has no extent of its own.
    slab_class: Option<Class>,
    /// Its alignment, in pages.
    align: u32,
    /// Whether to cut it from the end of a free extent, away from other blocks.
    pub(super) from_end: bool,
    /// Whether to look at every free extent that might do, however many there are.
    pub(super) thorough: bool,
}

impl Shape {
    /// `len` is no more than the arena's size, and `align` is a power of two.
    #[inline]
    pub(super) fn new(len: usize, align: usize) -> Self {
        // A slab starts on a page, so its slots are as aligned as their size is.
        let mut classes = Class::of(len).into_iter().flat_map(Class::and_larger);
        let class = classes.find(|class| class.size() & (align.min(PAGE) - 1) == 0);
        let slab_class = class.filter(|class| class.uses_slabs() && align < PAGE);
        let align = align.div_ceil(PAGE) as u32;
        Self { len, slab_class, align, from_end: false, thorough: false }
    }

    /// The length of its extent.
    #[inline]
    pub(super) fn pages(self) -> u32 {
        self.len.div_ceil(PAGE).max(1) as u32
    }

    /// A run of this many free pages has room for it.
    pub(super) fn run(self) -> u32 {
        self.slab_class.map_or(self.pages() + self.align - 1, Class::fewest_pages)
    }

    pub(super) fn has_own_extent(self) -> bool {
        self.slab_class.is_none()
    }

    /// The shelf that it could come from or go to.
    #[inline]
    pub(super) fn class(self) -> Option<Class> {
        self.slab_class.or_else(|| Class::of(self.pages() as usize * PAGE))
    }
}

/// Where a block, or a free slot, is.
#[derive(Clone, Copy)]
pub(super) struct Spot<'a> {
    pub(super) offset: usize,
    pub(super) capacity: usize,
    pub(super) record: &'a Record,
    /// The first page of its slab.
    pub(super) slab: Option<u32>,
}

impl Spot<'_> {
    /// What its views hold, if it is frozen.
    pub(super) fn frozen_line(&self) -> u64 {
        (self.offset / LINE) as u64 | FROZEN
    }

    pub(super) fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.capacity
    }
}

impl Segment {
    /// The block that starts at `offset`, if one does. The answer lasts only while the caller has
    /// the block or the lock; otherwise the record may be any 16 bytes of the arena.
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
}

impl<'a> Client<'a> {
    /// Locks a sub-pool, and repairs it if its last holder died.
    #[inline(always)]
    pub(crate) fn heap(self, sub_pool: usize, patience: Patience) -> Result<Heap<'a>> {
        let head = &self.segment.sub_pools()[sub_pool];
        let bytes = self.geometry.span(sub_pool);
        let span = (bytes.start / PAGE) as u32..(bytes.end / PAGE) as u32;
        let heap = Heap { client: self, head, span, guard: self.lock(&head.lock, patience)? };
        if heap.guard.needs_repair() {
            heap.repair()?;
        }
        Ok(heap)
    }

    /// Frees the block at `offset` if it is in `state`, and says whether it was. It does not wait
    /// for a stopped client, but leaves the block to a sweep. So the block must be known to exist,
    /// or that would write to what may be a user's bytes.
    #[inline]
    pub(crate) fn free(self, offset: usize, state: State) -> Result<bool> {
        if let Some(was) = self.free_unless_busy(offset, state)? {
            return Ok(was);
        }
        let spot = self.segment.spot(offset);
        let abandoned = spot.is_some_and(|spot| spot.record.change(state, State::ABANDONED));
        self.sub_pools()[self.geometry.sub_pool_at(offset)].littered.set(1);
        Ok(abandoned)
    }

    /// The same for a block that may be gone. `None` means that its sub-pool was busy.
    #[inline]
    pub(crate) fn free_unless_busy(self, offset: usize, state: State) -> Result<Option<bool>> {
        let heap = self.heap(self.geometry.sub_pool_at(offset), Patience::Brief);
        let Some(heap) = unless_busy(heap)? else { return Ok(None) };
        let spot = self.segment.spot(offset).filter(|spot| spot.record.state() == state);
        spot.map(|spot| heap.release(spot)).transpose().map(|freed| Some(freed.is_some()))
    }
}

impl<'a> Heap<'a> {
    /// The next holder rebuilds what is derived, which mends any damage to that.
    #[cold]
    fn damaged(&self) -> Error {
        self.guard.set_needs_repair(true);
        damaged()
    }

    #[inline(always)]
    fn page(&self, number: u32) -> Result<&'a Page> {
        match self.client.segment.pages().get(number as usize) {
            Some(page) if self.span.contains(&number) => Ok(page),
            _ => Err(self.damaged()),
        }
    }

    /// The length of the extent that `page`, which is number `first`, starts.
    #[inline(always)]
    fn length(&self, first: u32, page: &Page) -> Result<u32> {
        let pages = page.pages.get();
        if (1..=self.span.end - first).contains(&pages) { Ok(pages) } else { Err(self.damaged()) }
    }

    /// Makes a block for the client, if there is room, and returns its offset.
    #[inline]
    pub(super) fn take(&self, shape: Shape) -> Result<Option<usize>> {
        if let Some(class) = shape.slab_class {
            return self.take_slot(class);
        }
        let (wanted, mask) = (shape.pages(), shape.align - 1);
        let place = |free: Range<u32>| {
            let start = (free.start + mask) & !mask;
            let last = || (free.end - wanted) & !mask;
            (start + wanted <= free.end).then(|| if shape.from_end { last() } else { start })
        };
        let first = self.take_pages(wanted, shape.thorough, place)?;
        first.map(|first| self.commit(first, shape.len)).transpose()
    }

    /// The same for a block of one page that is none of `pages`.
    pub(super) fn take_page_outside(&self, pages: &Range<u32>) -> Result<Option<usize>> {
        let place = |free: Range<u32>| {
            [free.end - 1, free.start].into_iter().find(|page| !pages.contains(page))
        };
        self.take_pages(1, true, place)?.map(|first| self.commit(first, PAGE)).transpose()
    }

    /// Turns a blank extent into the client's block.
    #[inline]
    fn commit(&self, first: u32, len: usize) -> Result<usize> {
        let record = &self.page(first)?.record;
        record.len.set(len as u64);
        record.set_state(self.client.id.owns());
        Ok(first as usize * PAGE)
    }

    /// Frees a block that nobody can use any more.
    #[inline]
    pub(super) fn release(&self, spot: Spot<'_>) -> Result<()> {
        spot.record.set_state(State::BLANK);
        if let Some(first) = spot.slab {
            return self.release_slot(first, spot.offset);
        }
        self.release_pages((spot.offset / PAGE) as u32)?;
        if spot.bytes().end > self.span.end as usize * PAGE {
            self.release_tails(spot)?;
        }
        Ok(())
    }

    /// The block at `offset`, if it is in this sub-pool and of that kind.
    pub(super) fn block(&self, offset: usize, kind: Kind) -> Option<Spot<'a>> {
        let is_here = (self.span.start as usize..self.span.end as usize).contains(&(offset / PAGE));
        self.client
            .segment
            .spot(offset)
            .filter(|spot| is_here && spot.record.state().kind() == kind)
    }
}
