//! Checking every invariant of an arena, while its clients go on.

use std::collections::{HashMap, HashSet};

use super::Arena;
use super::format::cell::{Half, Word};
use super::format::class::Class;
use super::format::layout::Seat;
use super::format::state::{ClientId, Kind, State};
use super::format::{LINE, PAGE};
use super::heap::{Extent, Heap, bin_of};
use super::keys::{Entry, Writer, slot_line};
use super::shared::Client;
use super::shared::census::SEIZED;
use super::shared::holds::held_by;
use super::shared::lock::Patience;
use crate::{Error, ErrorKind, Result};

/// Returns an error that says what is wrong, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($what:tt)+) => {
        if !$condition {
            return Err(Error::new(ErrorKind::Corrupt, format!($($what)+)));
        }
    };
}

/// The capacity and the state of each block that belongs to the keys, by offset.
type Keyed = HashMap<usize, (usize, State)>;

impl Arena {
    /// Checks every invariant, and fails with [`ErrorKind::Corrupt`] at the first that is broken.
    ///
    /// What a killed client left half done is finished first, as any client would. Writers of keys
    /// wait while it runs, and so do allocations in the sub-pool that it has reached.
    pub fn check(&self) -> Result<()> {
        let client = self.member().client()?;
        let within = |part: String| {
            move |error: Error| match error.kind() {
                ErrorKind::Corrupt => Error::new(error.kind(), format!("in {part}: {error}")),
                _ => error,
            }
        };
        check_clients(client).map_err(within("the table of clients".into()))?;
        let writer = client.writer(Patience::Full).map_err(within("the keys".into()))?;
        let mut keyed = Keyed::new();
        for index in 0..client.geometry.sub_pools {
            let heap = client.heap(index, Patience::Full);
            let checked = heap.and_then(|heap| check_sub_pool(client, &heap, &mut keyed));
            checked.map_err(within(format!("sub-pool {index}")))?;
        }
        check_keys(client, &writer, keyed).map_err(within("the keys".into()))
    }
}

fn check_clients(client: Client<'_>) -> Result<()> {
    // No arena has had half as many clients as there are numbers. Past the last, ids come again.
    let serials = client.header().census.serials.get();
    ensure!(serials < ClientId::SERIALS / 2, "the count of clients, {serials}, is false");
    for (index, seat) in client.seats().iter().enumerate() {
        let id = ClientId(seat.client.get());
        let is_known = || index < client.used_seats().len() && is_issued(client, id);
        ensure!(id.0 == 0 || id.seat() == index && is_known(), "seat {index} has a false client");
        let is_clear = || seat.has_device.get() | seat.holds_all.get() == 0;
        let is_right = || is_clear() && seat.dead_since.get() == 0 || seat.client.get() != 0;
        ensure!(comes_true(is_right), "seat {index} is empty, and has a client's marks");
    }
    for (index, lane) in client.lanes().iter().enumerate() {
        let id = ClientId(lane.client.get());
        // A client gives up its lanes before its seat.
        let is_known = || client.is_seated(id) && index < client.used_lanes().len();
        ensure!(id.0 == 0 || is_known() || lane.client.get() != id.0, "lane {index} has no client");
        let is_empty = |place: &Word| place.get() == 0 || place.get() & SEIZED != 0;
        let is_right =
            || lane.shelves.as_flattened().iter().all(is_empty) || lane.client.get() != 0;
        ensure!(comes_true(is_right), "lane {index} has no client, and keeps a block");
        check_holds(client, &lane.holds, |_| lane.client.get() != 0)?;
    }
    check_holds(client, client.spare_holds(), |index| (index as u64) < client.furthest_reach())
}

/// A hold that no burial would find keeps its block for good.
fn check_holds(client: Client<'_>, holds: &[Word], is_found: impl Fn(usize) -> bool) -> Result<()> {
    for (index, hold) in holds.iter().enumerate() {
        let is_taken = |seat: &Seat| seat.client.get() != 0;
        let is_right = || match hold.get() {
            0 => true,
            word => is_found(index) && client.seats().get(held_by(word)).is_some_and(is_taken),
        };
        ensure!(comes_true(is_right), "the hold {:#x} has no reader", hold.get());
    }
    Ok(())
}

/// Clients go on with what needs no lock, so only what stays wrong is a fault.
fn comes_true(is_right: impl Fn() -> bool) -> bool {
    (0..1000).any(|_| is_right())
}

fn is_issued(client: Client<'_>, id: ClientId) -> bool {
    id.seat() < client.geometry.seats && id.serial() <= client.header().census.serials.get()
}

fn check_sub_pool(client: Client<'_>, heap: &Heap<'_>, keyed: &mut Keyed) -> Result<()> {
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
        let is_blank = own[1..].iter().all(|page| page.record.state() == State::BLANK);
        ensure!(is_blank, "a page inside the extent at page {first} has a state");
        match state.kind() {
            Kind::Free if state == State::FREE => {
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
        was_free = state == State::FREE;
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

fn check_keys(client: Client<'_>, writer: &Writer<'_>, mut keyed: Keyed) -> Result<()> {
    let mut take_blocks = |entry: &Entry<'_>, is_live: bool| {
        let (mut end, mut has_key) = (entry.value.end, false);
        let key_end = (entry.line as usize + 1) * LINE;
        for offset in entry.blocks() {
            let block = keyed.get(&offset).filter(|(_, state)| *state == entry.state());
            let block_end = block.map(|(capacity, _)| offset + capacity);
            // A writer that was killed may have freed the value of a retired entry already.
            let is_right = block_end.map_or(!is_live, |block_end| end <= block_end);
            ensure!(is_right, "the entry at line {} has lost its block", entry.line);
            has_key = block_end.is_some_and(|block_end| (offset..=block_end).contains(&key_end));
            block_end.map(|_| keyed.remove(&offset));
            end = key_end;
        }
        ensure!(has_key, "the entry at line {} is outside its block", entry.line);
        Ok(())
    };
    for (number, _) in client.directory().iter().enumerate().filter(|(_, page)| page.get() != 0) {
        let is_split_off = |bit: u32| {
            let parent = number ^ 1 << bit;
            let has_parent = parent == 0 || client.directory()[parent].get() != 0;
            bit < client.depth() && has_parent && bit < client.shared_bits(parent)
        };
        ensure!(number.checked_ilog2().is_some_and(is_split_off), "table {number} is out of place");
    }
    let (mut entries, mut tables) = (0, HashSet::new());
    for number in client.table_numbers() {
        tables.extend((number != 0).then(|| client.directory()[number].get() as usize * PAGE));
        for slot in client.table_at(number)?.as_flattened().iter().filter(|slot| slot.get() != 0) {
            let entry = Entry::at(client.segment, slot_line(slot.get()))?;
            let is_found =
                writer.lookup(entry.key)?.is_some_and(|(found, _)| std::ptr::eq(found, slot));
            ensure!(is_found, "the key of the entry at line {} does not lead to it", entry.line);
            take_blocks(&entry, true)?;
            entries += 1;
        }
    }
    let counted = client.header().writer.entries.get();
    ensure!(counted == entries, "the index has {entries} entries, and counts {counted}");
    writer.retired()?.iter().try_for_each(|entry| take_blocks(entry, false))?;
    for offset in tables {
        let is_right = keyed.remove(&offset) == Some((PAGE, State::INDEX));
        ensure!(is_right, "the index uses the page at offset {offset}, which is not its own");
    }
    ensure!(keyed.is_empty(), "{} blocks are neither in the index nor retired", keyed.len());
    Ok(())
}
