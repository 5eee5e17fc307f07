//! A locked sub-pool, and checked reading of its pages, extents and blocks.

use std::ops::Range;

use super::chain::Extent;
use super::spot::{Slab, Spot};
use crate::arena::format::{BlockState, Kind, PAGE, Page, SubPool};
use crate::arena::shared::{Client, Guard, damaged};
use crate::{Error, Result};

/// A sub-pool, locked.
pub(crate) struct Heap<'a> {
    pub(super) client: Client<'a>,
    pub(crate) head: &'a SubPool,
    /// The numbers of the sub-pool's pages.
    pub(crate) span: Range<u32>,
    pub(super) guard: Guard<'a>,
}

impl<'a> Heap<'a> {
    /// Reports damage, and has the next holder rebuild the lists and bitmaps, which may mend it.
    #[cold]
    pub(super) fn damaged(&self) -> Error {
        self.guard.set_needs_repair(true);
        damaged()
    }

    #[inline(always)]
    pub(super) fn page(&self, number: u32) -> Result<&'a Page> {
        match self.client.segment.pages().get(number as usize) {
            Some(page) if self.span.contains(&number) => Ok(page),
            _ => Err(self.damaged()),
        }
    }

    /// The checked length of the extent that starts with `page`, whose number is `first`.
    #[inline(always)]
    pub(super) fn length(&self, first: u32, page: &Page) -> Result<u32> {
        let pages = page.pages.get();
        if (1..=self.span.end - first).contains(&pages) { Ok(pages) } else { Err(self.damaged()) }
    }

    /// The block at `offset`, if it is in this sub-pool and of that kind.
    pub(super) fn block(&self, offset: usize, kind: Kind) -> Option<Spot<'a>> {
        let is_here = (self.span.start as usize..self.span.end as usize).contains(&(offset / PAGE));
        self.client
            .segment
            .spot(offset)
            .filter(|spot| is_here && spot.record.state().kind() == kind)
    }

    #[inline]
    pub(super) fn slab(&self, first: u32) -> Result<Slab<'a>> {
        let slab = self.client.segment.slab(first).filter(|_| self.span.contains(&first));
        slab.ok_or_else(|| self.damaged())
    }

    /// Whether this sub-pool starts with the tail of a block that is gone. No newer block can reach
    /// into the tail, because the tail's pages have not been free.
    pub(super) fn has_orphan(&self) -> Result<bool> {
        let state = self.page(self.span.start)?.record.state();
        let reaches = |spot: Spot<'_>| spot.bytes().contains(&(self.span.start as usize * PAGE));
        let block = || self.client.spot(state.detail() as u32 as usize * PAGE);
        Ok(state.kind() == Kind::Tail && !block().is_some_and(reaches))
    }

    /// The extents from the one at page `first` on. The iterator ends after an error.
    fn extents_at(&self, mut first: u32) -> impl Iterator<Item = Result<Extent>> {
        std::iter::from_fn(move || {
            let extent = (first < self.span.end).then(|| {
                let page = self.page(first)?;
                Ok(Extent { first, pages: self.length(first, page)?, state: page.record.state() })
            })?;
            first = extent.as_ref().map_or(self.span.end, |extent| extent.end());
            Some(extent)
        })
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = Result<Extent>> {
        self.extents_at(self.span.start)
    }

    /// The extents that start at page `from` or later.
    pub(crate) fn extents_from(&self, from: u32) -> impl Iterator<Item = Result<Extent>> {
        let starts =
            |&page: &u32| self.client.pages()[page as usize].record.state() != BlockState::BLANK;
        let first = (from.max(self.span.start)..self.span.end).find(starts);
        self.extents_at(first.unwrap_or(self.span.end))
    }

    /// The blocks that start in an extent, each with its state.
    pub(crate) fn blocks_in(
        &self,
        extent: Extent,
    ) -> Result<impl Iterator<Item = (Spot<'a>, BlockState)> + use<'a>> {
        self.client.segment.blocks_of(extent).ok_or_else(|| self.damaged())
    }

    pub(crate) fn each_block(&self, mut visit: impl FnMut(Spot<'a>, BlockState)) -> Result<()> {
        for extent in self.extents() {
            self.blocks_in(extent?)?.for_each(|(spot, state)| visit(spot, state));
        }
        Ok(())
    }
}
