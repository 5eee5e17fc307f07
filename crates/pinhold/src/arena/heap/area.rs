//! Neighbouring sub-pools that are locked together, so that nobody else takes what is freed there.

use std::ops::Range;

use super::locked::Heap;
use super::span::take_across;
use super::spot::Spot;
use super::take::Shape;
use crate::Result;
use crate::arena::format::PAGE;
use crate::arena::shared::{Client, Patience};

/// One or more locked sub-pools, in order.
pub(crate) struct Area<'a>(Vec<Heap<'a>>);

impl<'a> Client<'a> {
    /// Locks the sub-pools that have any of `pages`.
    pub(crate) fn area(self, pages: &Range<u32>) -> Result<Area<'a>> {
        let at = |page: u32| self.geometry.sub_pool_at(page as usize * PAGE);
        let lock = |sub_pool| self.heap(sub_pool, Patience::Full);
        (at(pages.start)..=at(pages.end - 1)).map(lock).collect::<Result<_>>().map(Area)
    }
}

impl Area<'_> {
    fn index_of(&self, offset: usize) -> Option<usize> {
        self.0.iter().position(|heap| heap.span.contains(&((offset / PAGE) as u32)))
    }

    /// Frees a block that nobody can use any more, if all of it lies here. Says whether it did.
    pub(crate) fn release(&self, spot: Spot<'_>) -> Result<bool> {
        let ends = [spot.offset, spot.bytes().end - 1].map(|offset| self.index_of(offset));
        let [Some(first), Some(last)] = ends else { return Ok(false) };
        self.0[first].release_head(spot)?;
        self.0[first + 1..=last].iter().try_for_each(Heap::release_orphan).map(|()| true)
    }

    /// Makes a block for the client, if there is room, and returns its offset.
    pub(crate) fn take(&self, shape: Shape) -> Result<Option<usize>> {
        match self.0.iter().find_map(|heap| heap.take(shape).transpose()) {
            Some(offset) => offset.map(Some),
            None => take_across(shape, self.0.iter().map(Ok)),
        }
    }

    /// Makes a block of one page that lies outside `pages`, and returns its offset.
    pub(crate) fn take_page_outside(&self, pages: &Range<u32>) -> Result<Option<usize>> {
        self.0.iter().rev().find_map(|heap| heap.take_page_outside(pages).transpose()).transpose()
    }
}
