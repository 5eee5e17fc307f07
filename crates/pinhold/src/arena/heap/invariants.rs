//! The invariants of a sub-pool: its extents, its records, its slabs' counts and its lists.
//!
//! Any process can damage an arena, so a broken invariant is an error and never a panic. Only the
//! unit tests, whose arenas are sound, assert them, each time a sub-pool is unlocked.

use std::collections::HashMap;

use super::extent::bin_of;
use super::locked::{Extent, Heap};
use crate::Result;
use crate::arena::format::{BlockState, Class, ClientId, Half, Kind, PAGE};
use crate::arena::shared::{Client, comes_true, ensure, is_issued};

/// The capacity and the state of each block that belongs to the keys, by offset.
pub(crate) type Keyed = HashMap<usize, (usize, BlockState)>;

pub(crate) fn check_sub_pool(client: Client<'_>, heap: &Heap<'_>, keyed: &mut Keyed) -> Result<()> {
    let pages = client.pages();
    // The bin of each free extent, and the class of each slab that has room.
    let (mut free, mut open_slabs) = (HashMap::new(), HashMap::new());
    let mut was_free = false;
    let mut at = heap.span.start;
    for extent in heap.extents() {
        ensure!(extent.is_ok(), "the extent at page {at} has a false length");
        let extent @ Extent { first, state, .. } = extent?;
        at = extent.end();
        let own = &pages[first as usize..at as usize];
        let is_blank = own[1..].iter().all(|page| page.record.state() == BlockState::BLANK);
        ensure!(is_blank, "a page inside the extent at page {first} has a state");
        match state.kind() {
            Kind::Free if state == BlockState::FREE => {
                ensure!(!was_free, "the free extent at page {first} follows another");
                ensure!(own[own.len() - 1].head.get() == first, "page {} has a false head", at - 1);
                free.insert(first, bin_of(extent.pages));
            }
            Kind::Slab => {
                let slab =
                    client.slab(first).filter(|_| own.iter().all(|page| page.head.get() == first));
                let is_right = slab.is_some_and(|slab| {
                    let bits = slab.page.record.len.get();
                    open_slabs.extend((bits != 0).then_some((first, slab.class.index())));
                    bits == slab.blank_slots() && bits != slab.all_slots()
                });
                ensure!(is_right, "the slab at page {first} does not match its slots");
            }
            Kind::Tail => ensure!(first == heap.span.start, "page {first} is a tail out of place"),
            _ => ensure!(state.is_block(), "page {first} has the unknown state {:#x}", state.0),
        }
        was_free = state == BlockState::FREE;
        for (spot, state) in heap.blocks_in(extent)? {
            let offset = spot.offset;
            let is_right = match state.kind() {
                Kind::Owned => is_issued(client, ClientId(state.detail())),
                Kind::Exported | Kind::Frozen => {
                    spot.record.len.get() <= spot.capacity as u64 && heap.head.tickets.0.get() != 0
                }
                Kind::Keyed | Kind::Index => keyed.insert(offset, (spot.capacity, state)).is_none(),
                _ => false,
            };
            ensure!(is_right, "the block at offset {offset} has a false record");
            if spot.bytes().end > at as usize * PAGE {
                check_tails(client, extent, spot.bytes().end / PAGE)?;
            }
        }
    }
    for (bin, list) in heap.head.bins.iter().enumerate() {
        let is_marked = heap.head.filled[bin / 64].get() >> (bin % 64) & 1 == 1;
        ensure!(is_marked == (list.get() != 0), "the bit of bin {bin} is wrong");
    }
    check_lists(client, "free extents", &heap.head.bins, free)?;
    check_lists(client, "slabs", &heap.head.slabs, open_slabs)?;
    check_shelves(client, heap)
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

/// `expected` says which list each extent belongs on.
fn check_lists(
    client: Client<'_>,
    what: &str,
    lists: &[Half],
    mut expected: HashMap<u32, usize>,
) -> Result<()> {
    for (index, list) in lists.iter().enumerate() {
        let (mut previous, mut first) = (0, list.get());
        while first != 0 {
            let belongs = expected.remove(&first) == Some(index);
            let page =
                client.pages().get(first as usize).filter(|page| page.previous.get() == previous);
            ensure!(belongs && page.is_some(), "list {index} of {what} is broken at page {first}");
            (previous, first) = (first, page.map_or(0, |page| page.next.get()));
        }
    }
    ensure!(expected.is_empty(), "{} {what} are on no list", expected.len());
    Ok(())
}

fn check_shelves(client: Client<'_>, heap: &Heap<'_>) -> Result<()> {
    for (index, lane) in client.used_lanes().iter().enumerate() {
        for (shelf, class) in
            lane.shelves.iter().zip(Class::of(0).into_iter().flat_map(Class::and_larger))
        {
            for place in shelf {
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
    }
    Ok(())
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
                check_sub_pool(self.client, self, &mut Keyed::new()).unwrap();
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
    #[should_panic = "are on no list"]
    fn a_slab_that_is_on_no_list_is_noticed() {
        unlock_after(|heap, _| heap.head.slabs.iter().for_each(|list| list.set(0)));
    }

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic = "inside its sub-pool"]
    fn an_empty_extent_is_never_listed() {
        unlock_after(|heap, slab| heap.list(slab, 0).unwrap());
    }
}
