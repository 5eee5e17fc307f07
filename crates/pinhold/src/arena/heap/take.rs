//! Making a block inside one sub-pool.

use std::iter::successors;
use std::ops::Range;

use super::extent::{bin_of, filled_bin};
use super::locked::Heap;
use crate::Result;
use crate::arena::format::{BlockState, Class, Half, Kind, PAGE};
use crate::arena::shared::Segment;

/// What an allocation asks for.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) len: usize,
    /// The class of the slab that the block lies in, if the block has no extent of its own.
    slab_class: Option<Class>,
    /// The alignment, in pages.
    pub(super) align: u32,
    /// Whether to cut the block, or its new slab, from the end of a free extent, away from other blocks.
    pub(crate) from_end: bool,
    /// Whether to look at every free extent that might do, however many there are.
    pub(crate) thorough: bool,
}

impl Shape {
    /// `len` is no more than the arena's size, and `align` is a power of two.
    #[inline]
    pub(crate) fn new(len: usize, align: usize) -> Self {
        // A slab starts on a page, so its slots are as aligned as their size is.
        let mut classes = Class::of(len).into_iter().flat_map(Class::and_larger);
        let class = classes.find(|class| class.size() & (align.min(PAGE) - 1) == 0);
        let slab_class = class.filter(|class| class.uses_slabs() && align < PAGE);
        let align = align.div_ceil(PAGE) as u32;
        Self { len, slab_class, align, from_end: false, thorough: false }
    }

    /// The length of the block's extent.
    #[inline]
    pub(crate) fn pages(self) -> u32 {
        self.len.div_ceil(PAGE).max(1) as u32
    }

    /// The length of a free run that is sure to have room for the block.
    pub(crate) fn run(self) -> u32 {
        self.slab_class.map_or(self.pages() + self.align - 1, Class::fewest_pages)
    }

    /// The same, but with room for a slab that wastes little.
    pub(crate) fn ample_run(self) -> u32 {
        self.slab_class.map_or(self.run(), Class::slab_pages)
    }

    /// The bytes that the block will have.
    pub(crate) fn capacity(self) -> usize {
        self.slab_class.map_or(self.pages() as usize * PAGE, Class::size)
    }

    /// Whether an extent in that state is a slab of the block's class.
    pub(crate) fn lies_in(self, state: BlockState) -> bool {
        self.slab_class.is_some_and(|class| state == Kind::Slab.with(class.index() as u64))
    }

    pub(crate) fn has_own_extent(self) -> bool {
        self.slab_class.is_none()
    }

    /// The class of the shelf that the block could come from or go to.
    #[inline]
    pub(crate) fn class(self) -> Option<Class> {
        self.slab_class.or_else(|| Class::of(self.pages() as usize * PAGE))
    }
}

impl Segment {
    /// Whether a sub-pool seems to have a slab with a free slot for a block. This is a hint.
    #[inline]
    pub(crate) fn has_free_slot(&self, sub_pool: usize, shape: Shape) -> bool {
        let slabs = &self.sub_pools()[sub_pool].slabs;
        shape.slab_class.is_some_and(|class| slabs[class.index()].get() != 0)
    }

    /// Whether some sub-pool seems to have room for a block. It takes no lock, so this is a hint.
    pub(crate) fn may_have_room(&self, shape: Shape) -> bool {
        self.sub_pools().iter().enumerate().any(|(index, sub_pool)| {
            self.has_free_slot(index, shape) || filled_bin(sub_pool, bin_of(shape.run())).is_some()
        })
    }

    /// The same hint, for room that does not start in `pages`.
    pub(crate) fn may_have_room_outside(&self, shape: Shape, pages: &Range<u32>) -> bool {
        let next = |&first: &u32| self.pages().get(first as usize).map(|page| page.next.get());
        let leads_outside = |list: &Half| {
            // The steps are bounded, because a change or damage can turn a list into a ring.
            let mut extents = successors(Some(list.get()), next).take(pages.len() + 1);
            extents.find(|first| !pages.contains(first)).is_some_and(|first| first != 0)
        };
        self.sub_pools().iter().any(|sub_pool| {
            let shortest = filled_bin(sub_pool, bin_of(shape.run()));
            let bins = successors(shortest, |bin| filled_bin(sub_pool, bin + 1));
            let slabs = shape.slab_class.map(|class| &sub_pool.slabs[class.index()]);
            slabs.into_iter().chain(bins.map(|bin| &sub_pool.bins[bin])).any(leads_outside)
        })
    }
}

impl Heap<'_> {
    /// Makes a block for the client, if there is room, and returns its offset.
    #[inline]
    pub(crate) fn take(&self, shape: Shape) -> Result<Option<usize>> {
        if let Some(class) = shape.slab_class {
            return self.take_slot(class, shape.from_end);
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

    /// Makes a block of one page that lies outside `pages`, and returns its offset.
    pub(super) fn take_page_outside(&self, pages: &Range<u32>) -> Result<Option<usize>> {
        let place = |free: Range<u32>| {
            [free.end - 1, free.start].into_iter().find(|page| !pages.contains(page))
        };
        self.take_pages(1, true, place)?.map(|first| self.commit(first, PAGE)).transpose()
    }

    /// Turns a blank extent into the client's block.
    #[inline]
    pub(super) fn commit(&self, first: u32, len: usize) -> Result<usize> {
        let record = &self.page(first)?.record;
        record.len.set(len as u64);
        record.set_state(self.client.id.owns());
        Ok(first as usize * PAGE)
    }
}
