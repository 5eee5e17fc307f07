//! Reading the chain of extents with no lock. What is read is a hint, unless the caller has locked the
//! sub-pools. Either way, every extent lies inside the arena, and after the one before it.

use std::ops::Range;

use super::spot::{Slab, Spot};
use crate::arena::format::{BlockState, Kind, PAGE};
use crate::arena::shared::Segment;

#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) first: u32,
    pub(crate) pages: u32,
    pub(crate) state: BlockState,
}

impl Extent {
    pub(crate) fn end(self) -> u32 {
        self.first + self.pages
    }
}

impl Segment {
    /// The numbers of the pages that can have blocks.
    pub(crate) fn payload_pages(&self) -> Range<u32> {
        (self.geometry.payload / PAGE) as u32..(self.geometry.size / PAGE) as u32
    }

    /// The extent that starts at page `first`. A block that spans sub-pools counts as one extent,
    /// and a page that starts no extent counts as a blank one.
    pub(crate) fn extent_at(&self, first: u32) -> Option<Extent> {
        let payload = self.payload_pages();
        let page = self.pages().get(first as usize).filter(|_| payload.contains(&first))?;
        let state = page.record.state();
        let pages = match state.kind() {
            Kind::Blank => 1,
            Kind::Free | Kind::Slab | Kind::Tail => page.pages.get(),
            _ => self.spot(first as usize * PAGE).map_or(1, |spot| (spot.capacity / PAGE) as u32),
        };
        Some(Extent { first, pages: pages.clamp(1, payload.end - first), state })
    }

    /// The extents from the one that starts at page `first` to the end of the arena.
    pub(crate) fn chain_from(&self, first: u32) -> impl Iterator<Item = Extent> {
        std::iter::successors(self.extent_at(first), |extent| self.extent_at(extent.end()))
    }

    /// The first page of the extent that has `page`, if that is at most `reach` pages before it.
    pub(crate) fn start_of(&self, page: u32, reach: u32) -> Option<u32> {
        let earliest = page.saturating_sub(reach).max(self.payload_pages().start);
        let pages = self.pages().get(earliest as usize..=page as usize)?;
        let start = pages.iter().rposition(|page| page.record.state() != BlockState::BLANK)?;
        Some(earliest + start as u32)
    }

    /// The first page of the free extent that ends where page `end` starts.
    #[inline(always)]
    pub(crate) fn free_ending_at(&self, end: u32) -> Option<u32> {
        let first = self.pages().get(end as usize - 1)?.head.get();
        let page = self.pages().get(first as usize).filter(|_| first < end)?;
        (page.record.state() == BlockState::FREE && page.pages.get() == end - first)
            .then_some(first)
    }

    /// The blocks that start in an extent, each with its state. `None` means that the extent has
    /// changed, or is damaged.
    pub(crate) fn blocks_of(
        &self,
        extent: Extent,
    ) -> Option<impl Iterator<Item = (Spot<'_>, BlockState)>> {
        let (slab, whole) = match extent.state.kind() {
            Kind::Blank | Kind::Free | Kind::Tail => (None, None),
            Kind::Slab => (Some(self.slab(extent.first)?), None),
            _ => (None, Some(self.spot(extent.first as usize * PAGE)?)),
        };
        let spots = slab.into_iter().flat_map(Slab::spots).chain(whole);
        let blocks = spots.map(|spot| (spot, spot.record.state()));
        Some(blocks.filter(|(_, state)| *state != BlockState::BLANK))
    }
}
