//! Reading the truth of a sub-pool from end to end, and rebuilding the rest from it.

use super::{Heap, Slab, Spot};
use crate::Result;
use crate::arena::format::PAGE;
use crate::arena::format::state::{Kind, State};
use crate::arena::shared::census::SEIZED;

#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) first: u32,
    pub(crate) pages: u32,
    pub(crate) state: State,
}

impl Extent {
    pub(crate) fn end(self) -> u32 {
        self.first + self.pages
    }
}

impl<'a> Heap<'a> {
    /// The extents from the one that starts at `first` on. It ends after an error.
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
            |&page: &u32| self.client.pages()[page as usize].record.state() != State::BLANK;
        let first = (from.max(self.span.start)..self.span.end).find(starts);
        self.extents_at(first.unwrap_or(self.span.end))
    }

    /// The blocks that start in an extent, each with its state.
    pub(crate) fn blocks_in(
        &self,
        extent: Extent,
    ) -> Result<impl Iterator<Item = (Spot<'a>, State)> + use<'a>> {
        let (slab, whole) = match extent.state.kind() {
            Kind::Blank | Kind::Free | Kind::Tail => (None, None),
            Kind::Slab => (Some(self.slab(extent.first)?), None),
            _ => {
                let spot = self.client.segment.spot(extent.first as usize * PAGE);
                (None, Some(spot.ok_or_else(|| self.damaged())?))
            }
        };
        let spots = slab.into_iter().flat_map(Slab::spots).chain(whole);
        Ok(spots
            .map(|spot| (spot, spot.record.state()))
            .filter(|(_, state)| *state != State::BLANK))
    }

    pub(crate) fn each_block(&self, mut visit: impl FnMut(Spot<'a>, State)) -> Result<()> {
        for extent in self.extents() {
            self.blocks_in(extent?)?.for_each(|(spot, state)| visit(spot, state));
        }
        Ok(())
    }

    /// Makes a new sub-pool one free extent.
    pub(crate) fn lay_out(&self) -> Result<()> {
        self.page(self.span.start)?.pages.set(self.span.len() as u32);
        self.list(self.span.start, self.span.len() as u32)
    }

    /// Finishes what a dead holder began. Cut short, it leaves a truth that is as good.
    #[cold]
    pub(super) fn repair(&self) -> Result<()> {
        // It may have been sweeping, and its burial may have to wait for its devices.
        self.head.littered.set(1);
        self.finish_seizures();
        if self.has_orphan()? {
            self.page(self.span.start)?.record.set_state(State::BLANK);
        }
        // Most are 0 already, and reading is cheaper than writing.
        let lists = self.head.bins.iter().chain(&self.head.slabs);
        lists.filter(|list| list.get() != 0).for_each(|list| list.set(0));
        self.head.filled.iter().for_each(|bits| bits.set(0));
        let mut free_since = None;
        let close = |since: Option<u32>, end: u32| {
            let Some(first) = since else { return Ok(()) };
            self.page(first)?.pages.set(end - first);
            self.list(first, end - first)
        };
        for extent in self.extents() {
            let extent = extent?;
            let is_free = match extent.state.kind() {
                Kind::Blank | Kind::Free => true,
                Kind::Slab => self.relist_slab(extent.first)?,
                Kind::Unknown => return Err(self.damaged()),
                _ => false,
            };
            if is_free {
                self.page(extent.first)?.record.set_state(State::BLANK);
                free_since.get_or_insert(extent.first);
            } else {
                close(free_since.take(), extent.first)?;
            }
        }
        close(free_since, self.span.end)?;
        self.guard.set_needs_repair(false);
        Ok(())
    }

    /// Says whether the slab is to be freed instead.
    fn relist_slab(&self, first: u32) -> Result<bool> {
        let slab = self.slab(first)?;
        let free = slab.blank_slots();
        slab.page.record.len.set(free);
        if free != 0 && free != slab.all_slots() {
            self.link(&self.head.slabs[slab.class.index()], first, slab.page)?;
        }
        Ok(free == slab.all_slots() && !self.keep_if_held(slab))
    }

    /// A seized block is either still owned or already free: the lock has been held ever since.
    fn finish_seizures(&self) {
        let bytes = self.span.start as usize * PAGE..self.span.end as usize * PAGE;
        for place in self.client.used_lanes().iter().flat_map(|lane| lane.shelves.as_flattened()) {
            let word = place.get();
            let offset = (word & !SEIZED) as usize;
            if word & SEIZED != 0 && bytes.contains(&offset) {
                if let Some(spot) = self.block(offset, Kind::Owned) {
                    spot.record.set_state(State::BLANK);
                }
                place.set(0);
            }
        }
    }
}
