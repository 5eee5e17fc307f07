//! The invariants of a sub-pool: its extents, its records, its slabs' counts and its lists.
//!
//! Any process can damage an arena, so a broken invariant is an error and never a panic. Only the
//! unit tests, whose arenas are sound, assert them, each time a sub-pool is unlocked.

use std::collections::HashMap;
use std::ops::Range;

use super::chain::Extent;
use super::extent::bin_of;
use super::locked::Heap;
use super::spot::Spot;
use super::walk::{PAGES_PER_STEP, Stride, Walk};
use crate::Result;
use crate::arena::format::{BlockState, Class, ClientId, Half, Kind, PAGE, flag};
use crate::arena::shared::{Client, comes_true, ensure, is_issued};

/// The check of one sub-pool, in steps between which its lock may be released. Each step judges
/// only what it reads itself, so what other clients do between the steps is never taken for damage.
#[derive(Default)]
pub(crate) struct Audit {
    walk: Walk,
    /// The pages inside the last extent that are still to be checked.
    inside: Range<u32>,
    /// Each extent that has a predecessor on its list, with that predecessor.
    links: Vec<(u32, u32)>,
    /// The next lane whose shelves are checked.
    lane: usize,
}

impl Audit {
    /// Checks a little more, and says about how many records it read, or `None` at the end. It
    /// passes each block that belongs to the keys to `keyed`.
    pub(crate) fn step(
        &mut self,
        heap: &Heap<'_>,
        keyed: impl FnMut(Spot<'_>, BlockState),
    ) -> Result<Option<usize>> {
        if !self.inside.is_empty()
            && let Some(Extent { first, .. }) = self.walk.last(heap)
        {
            let pages = &heap.client.pages()[self.inside.start as usize..self.inside.end as usize];
            let pages = &pages[..pages.len().min(PAGES_PER_STEP as usize)];
            let is_blank = pages.iter().all(|page| page.record.state() == BlockState::BLANK);
            ensure!(is_blank, "a page inside the extent at page {first} has a state");
            self.inside.start += pages.len() as u32;
            return Ok(Some(pages.len()));
        }
        self.inside = 0..0;
        let step = self.walk.next(heap);
        ensure!(step.is_ok(), "the extent at page {} has a false length", self.walk.at());
        let Some(step) = step? else {
            self.lane += 1;
            return check_shelves(heap, self.lane - 1);
        };
        if let Stride::Extent(extent) = step {
            check_extent(heap, extent)?;
            check_blocks(heap, extent, keyed)?;
            let previous = check_links(heap, extent.first)?;
            self.links.extend((previous != 0).then_some((extent.first, previous)));
            self.inside = extent.first + 1..extent.end();
        }
        Ok(Some(step.records()))
    }

    /// One extent of each ring that the links seem to form. Links that were read in different
    /// stretches can form a ring that never was, so [`check_lists`] has to confirm each.
    pub(crate) fn rings(self) -> Vec<u32> {
        let mut unseen: HashMap<_, _> = self.links.iter().copied().collect();
        let comes_round = |&first: &u32| {
            let back = std::iter::successors(unseen.remove(&first), |page| unseen.remove(page));
            back.last() == Some(first)
        };
        self.links.iter().map(|&(first, _)| first).filter(comes_round).collect()
    }
}

fn check_extent(heap: &Heap<'_>, extent: Extent) -> Result<()> {
    let (Extent { first, state, .. }, end) = (extent, extent.end());
    let pages = heap.client.pages();
    let own = &pages[first as usize..end as usize];
    match state.kind() {
        Kind::Free if state == BlockState::FREE => {
            let is_followed = end < heap.span.end && pages[end as usize].record.state() == state;
            ensure!(!is_followed, "the free extent at page {end} follows another");
            ensure!(own[own.len() - 1].head.get() == first, "page {} has a false head", end - 1);
        }
        Kind::Slab => {
            let is_right = heap.client.slab(first).is_some_and(|slab| {
                let bits = slab.page.record.len.get();
                own.iter().all(|page| page.head.get() == first)
                    && bits == slab.blank_slots()
                    && bits != slab.all_slots()
            });
            ensure!(is_right, "the slab at page {first} does not match its slots");
        }
        Kind::Tail => ensure!(first == heap.span.start, "page {first} is a tail out of place"),
        _ => ensure!(state.is_block(), "page {first} has the unknown state {:#x}", state.0),
    }
    Ok(())
}

fn check_blocks(
    heap: &Heap<'_>,
    extent: Extent,
    mut keyed: impl FnMut(Spot<'_>, BlockState),
) -> Result<()> {
    for (spot, state) in heap.blocks_in(extent)? {
        let is_right = match state.kind() {
            Kind::Owned => is_issued(heap.client, ClientId(state.detail())),
            Kind::Exported | Kind::Frozen => {
                spot.record.len.get() <= spot.capacity as u64 && heap.head.tickets.0.get() != 0
            }
            Kind::Keyed | Kind::Index => {
                keyed(spot, state);
                true
            }
            Kind::Catalog => heap.client.geometry.has(flag::DISK),
            _ => false,
        };
        ensure!(is_right, "the block at offset {} has a false record", spot.offset);
        if spot.bytes().end > extent.end() as usize * PAGE {
            check_tails(heap.client, extent, spot.bytes().end / PAGE)?;
        }
    }
    Ok(())
}

/// The tails of a block stay as they are while the sub-pool of its first extent is locked.
fn check_tails(client: Client<'_>, head: Extent, end: usize) -> Result<()> {
    let mut at = head.end() as usize;
    while at < end {
        let (page, span) =
            (&client.pages()[at], client.geometry.span(client.geometry.sub_pool_at(at * PAGE)));
        let is_right = span.start == at * PAGE
            && page.record.state() == Kind::Tail.with(head.first.into())
            && page.pages.get() as usize == end.min(span.end / PAGE) - at;
        ensure!(is_right, "the block at page {} runs into page {at}", head.first);
        at = span.end / PAGE;
    }
    Ok(())
}

/// The list that the extent at page `first` belongs on, if it is free or a slab with room.
fn list_of<'a>(heap: &Heap<'a>, first: u32) -> Option<&'a Half> {
    let page = heap.client.pages().get(first as usize).filter(|_| heap.span.contains(&first))?;
    if page.record.state() == BlockState::FREE {
        return heap.head.bins.get(bin_of(page.pages.get()));
    }
    let slab = heap.client.slab(first).filter(|slab| slab.page.record.len.get() != 0)?;
    Some(&heap.head.slabs[slab.class.index()])
}

fn belongs_on(heap: &Heap<'_>, list: &Half, first: u32) -> bool {
    list_of(heap, first).is_some_and(|own| std::ptr::eq(own, list))
}

/// Checks that an extent's neighbours on its list link back to it, and returns its predecessor.
fn check_links(heap: &Heap<'_>, first: u32) -> Result<u32> {
    let Some(list) = list_of(heap, first) else { return Ok(0) };
    let page = |number: u32| &heap.client.pages()[number as usize];
    let (previous, next) = (page(first).previous.get(), page(first).next.get());
    let is_reached = match previous {
        0 => list.get() == first,
        _ => belongs_on(heap, list, previous) && page(previous).next.get() == first,
    };
    ensure!(is_reached, "the extent at page {first} is on no list");
    let goes_on = next == 0 || belongs_on(heap, list, next) && page(next).previous.get() == first;
    ensure!(goes_on, "a list is broken after page {first}");
    Ok(previous)
}

/// Checks the starts of the lists, and that none of `rings` is one. With the links that a
/// [`Audit`] has checked, each list then has exactly the extents that belong on it.
pub(crate) fn check_lists(heap: &Heap<'_>, rings: &[u32]) -> Result<()> {
    let previous = |first: u32| heap.client.pages()[first as usize].previous.get();
    for (bin, list) in heap.head.bins.iter().enumerate() {
        let is_marked = heap.head.filled[bin / 64].get() >> (bin % 64) & 1 == 1;
        ensure!(is_marked == (list.get() != 0), "the bit of bin {bin} is wrong");
    }
    for (what, lists) in [("free extents", &heap.head.bins[..]), ("slabs", &heap.head.slabs)] {
        for (index, list) in lists.iter().enumerate() {
            let first = list.get();
            let is_right = first == 0 || belongs_on(heap, list, first) && previous(first) == 0;
            ensure!(is_right, "list {index} of {what} is broken at page {first}");
        }
    }
    for &first in rings {
        let back = |&page: &u32| list_of(heap, page).map(|_| previous(page));
        let mut earlier = std::iter::successors(back(&first), back).take(heap.span.len());
        ensure!(earlier.all(|page| page != first), "the extent at page {first} is in a ring");
    }
    Ok(())
}

/// Checks the blocks of this sub-pool that a lane keeps. It gives `None` if there is no such lane.
fn check_shelves(heap: &Heap<'_>, index: usize) -> Result<Option<usize>> {
    let client = heap.client;
    let Some(lane) = client.used_lanes().get(index) else { return Ok(None) };
    let classes = Class::of(0).into_iter().flat_map(Class::and_larger);
    for (shelf, class) in lane.shelves.iter().zip(classes) {
        for place in shelf.iter().filter(|place| place.get() != 0) {
            let is_right = || {
                let offset = place.get() as usize;
                let nearest = client.geometry.span(client.geometry.sub_pool_at(offset));
                offset == 0
                    || nearest.start != heap.span.start as usize * PAGE
                    || client.spot(offset).is_some_and(|spot| {
                        spot.record.state() == ClientId(lane.client.get()).owns()
                            && spot.capacity == class.size()
                    })
            };
            ensure!(comes_true(is_right), "lane {index} keeps a block that is not its own");
        }
    }
    Ok(Some(lane.shelves.len()))
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Arena;
    use crate::arena::shared::{Patience, at_unlock};

    /// A check reads every page of its sub-pool, which would take too long in a larger one.
    const MOST_PAGES: usize = 1024;

    impl Drop for Heap<'_> {
        fn drop(&mut self) {
            if self.span.len() <= MOST_PAGES && at_unlock::is_checked(&self.guard) {
                let mut audit = Audit::default();
                while audit.step(self, |_, _| {}).unwrap().is_some() {}
                check_lists(self, &audit.rings()).unwrap();
            }
        }
    }

    /// Lets `spoil` change a locked sub-pool that has a slab, given the slab's first page.
    fn unlock_after(spoil: impl FnOnce(&Heap<'_>, u32)) {
        let arena = Arena::anonymous().size(1 << 20).nodes([0]).create().unwrap();
        // Freeing the block would meet the damage again.
        let block = std::mem::ManuallyDrop::new(arena.alloc(100).unwrap());
        let (client, spot) = block.owned().unwrap();
        spoil(&client.heap(0, Patience::Full).unwrap(), spot.slab.unwrap());
    }

    #[test]
    #[should_panic = "does not match its slots"]
    fn a_slab_that_miscounts_its_slots_is_noticed() {
        unlock_after(|heap, slab| heap.page(slab).unwrap().record.len.add(-2));
    }

    #[test]
    #[should_panic = "has a false record"]
    fn a_false_record_is_noticed() {
        unlock_after(|heap, slab| {
            heap.slab(slab).unwrap().spot(0).unwrap().record.set_state(Kind::Tail.with(0));
        });
    }

    #[test]
    #[should_panic = "is on no list"]
    fn a_slab_that_is_on_no_list_is_noticed() {
        unlock_after(|heap, _| heap.head.slabs.iter().for_each(|list| list.set(0)));
    }

    #[test]
    #[should_panic = "is in a ring"]
    fn a_ring_that_no_list_leads_to_is_noticed() {
        unlock_after(|heap, slab| {
            heap.head.slabs.iter().for_each(|list| list.set(0));
            let page = heap.page(slab).unwrap();
            [&page.next, &page.previous].into_iter().for_each(|link| link.set(slab));
        });
    }

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic = "inside its sub-pool"]
    fn an_empty_extent_is_never_listed() {
        unlock_after(|heap, slab| heap.list(slab, 0).unwrap());
    }
}
