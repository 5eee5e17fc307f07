//! The invariants of the index, and of the blocks that belong to the keys.
//!
//! As in the heap, a broken invariant is an error, which only the unit tests turn into a panic.

use std::collections::HashSet;

use super::entry::Entry;
use super::index::{TAG_MASK, slot_line};
use super::write::LockedKeys;
use crate::Result;
use crate::arena::format::{BUCKET_SLOTS, BUCKETS, BlockState, Kind, LINE, PAGE};
use crate::arena::shared::{Client, Locked, Pace, Patience, ensure};

impl Locked for LockedKeys<'_> {
    fn is_awaited(&self) -> bool {
        self.guard.is_awaited()
    }
}

/// The blocks of the keys for which the walk through the sub-pools found no use, by offset. They
/// are only suspects, because the keys change between the stretches of a check.
#[derive(Default)]
pub(crate) struct Inventory(Vec<usize>);

impl Inventory {
    /// Notes a keyed block or a table, whose sub-pool is locked.
    pub(crate) fn note(&mut self, writer: &LockedKeys<'_>, offset: usize, state: BlockState) {
        if !is_in_use(writer, offset, state) {
            self.0.push(offset);
        }
    }

    /// Checks the index, and then that each suspect has a use or is gone.
    pub(crate) fn check_keys(mut self, client: Client<'_>, pace: &mut Pace) -> Result<()> {
        let lock = || client.lock_keys(Patience::Full);
        let (mut numbers, mut tables, mut entries) = (0..client.directory().len(), Vec::new(), 0);
        let mut before = None;
        pace.run(lock, |writer| {
            before.get_or_insert_with(|| fingerprint(writer));
            let Some(number) = numbers.next() else { return Ok(None) };
            let page = client.directory()[number].get();
            if number != 0 && page == 0 {
                return Ok(Some(1));
            }
            entries += check_table(writer, number)?;
            tables.push(page as usize * PAGE);
            Ok(Some(BUCKETS * BUCKET_SLOTS))
        })?;
        tables.sort_unstable();
        self.0.retain(|offset| tables.binary_search(offset).is_err());

        let writer = lock()?;
        if before == Some(fingerprint(&writer)) && entries != writer.head.entries.get() {
            check_count(&writer)?;
        }
        let retired = check_retired(&writer)?;
        self.0.retain(|offset| !retired.contains(offset));
        self.0.into_iter().try_for_each(|offset| check_suspect(&writer, offset))
    }
}

/// Whether a block is part of an entry that is in the index.
fn is_in_use(writer: &LockedKeys<'_>, offset: usize, state: BlockState) -> bool {
    let is_found = |entry: Entry<'_>| {
        entry.blocks().any(|block| block == offset)
            && matches!(writer.lookup(entry.key), Ok(Some((_, found))) if found.line == entry.line)
    };
    state.kind() == Kind::Keyed
        && Entry::at(writer.client.segment, state.detail()).is_ok_and(is_found)
}

/// Words of which at least one differs after any change to the index: a put moves `stored` or the
/// clock, removals alone lower `entries`, and a split or a repair moves `shape`.
fn fingerprint(writer: &LockedKeys<'_>) -> [u64; 4] {
    let (head, reader) = (writer.head, &writer.client.header().reader);
    [&head.stored, &reader.clock, &head.entries, &reader.shape].map(|word| word.get())
}

/// Counts the entries again, in one stretch.
fn check_count(writer: &LockedKeys<'_>) -> Result<()> {
    let (client, counted, mut entries) = (writer.client, writer.head.entries.get(), 0);
    for number in client.table_numbers() {
        let slots = client.table_at(number)?.as_flattened();
        entries += slots.iter().filter(|slot| slot.get() != 0).count() as u64;
    }
    ensure!(counted == entries, "the index has {entries} entries, and counts {counted}");
    Ok(())
}

/// Checks a table and its entries, and returns how many those are. None of their blocks is freed
/// while the keys are locked, so their records are read without a sub-pool's lock.
fn check_table(writer: &LockedKeys<'_>, number: usize) -> Result<u64> {
    let (client, mut entries) = (writer.client, 0);
    let offset = client.directory()[number].get() as usize * PAGE;
    if offset != 0 {
        check_place(client, number)?;
        let found = client.spot(offset).map(|spot| (spot.capacity, spot.record.state()));
        let is_right = found == Some((PAGE, BlockState::INDEX));
        ensure!(is_right, "the index uses the page at offset {offset}, which is not its own");
    }
    for slot in client.table_at(number)?.as_flattened().iter().filter(|slot| slot.get() != 0) {
        let entry = Entry::at(client.segment, slot_line(slot.get()))?;
        let is_found = client.table_number(slot.get() & TAG_MASK, client.depth()) == number
            && writer.lookup(entry.key)?.is_some_and(|(found, _)| std::ptr::eq(found, slot));
        ensure!(is_found, "the key of the entry at line {} does not lead to it", entry.line);
        check_blocks(client, &entry, true)?;
        entries += 1;
    }
    Ok(entries)
}

/// Each table was split off a table that still exists.
fn check_place(client: Client<'_>, number: usize) -> Result<()> {
    let is_split_off = |bit: u32| {
        let parent = number ^ 1 << bit;
        let has_parent = parent == 0 || client.directory()[parent].get() != 0;
        bit < client.depth() && has_parent && bit < client.shared_bits(parent)
    };
    ensure!(number.checked_ilog2().is_some_and(is_split_off), "table {number} is out of place");
    Ok(())
}

/// Checks that an entry lies in blocks that are marked as its own.
fn check_blocks(client: Client<'_>, entry: &Entry<'_>, is_live: bool) -> Result<()> {
    let key_end = (entry.line as usize + 1) * LINE;
    let (mut end, mut has_key, mut taken) = (entry.value.end, false, None);
    for offset in entry.blocks() {
        let block = client.spot(offset).filter(|spot| spot.record.state() == entry.state());
        let block_end = block.filter(|_| taken != Some(offset)).map(|spot| spot.bytes().end);
        // A writer that was killed may have freed the value of a retired entry already.
        let is_right = block_end.map_or(!is_live, |block_end| end <= block_end);
        ensure!(is_right, "the entry at line {} has lost its block", entry.line);
        has_key = block_end.is_some_and(|block_end| (offset..=block_end).contains(&key_end));
        (end, taken) = (key_end, Some(offset));
    }
    ensure!(has_key, "the entry at line {} is outside its block", entry.line);
    Ok(())
}

/// Checks the retired entries, and returns the offsets of their blocks.
fn check_retired(writer: &LockedKeys<'_>) -> Result<HashSet<usize>> {
    let (client, mut offsets) = (writer.client, HashSet::new());
    for entry in writer.retired()? {
        let is_listed = writer.lookup(entry.key)?.is_some_and(|(_, it)| it.line == entry.line);
        ensure!(!is_listed, "the entry at line {} is retired and in the index", entry.line);
        // If the value is freed already, its record is a real one only under this lock.
        let _heap = client.heap(client.geometry.sub_pool_at(entry.value.start), Patience::Full)?;
        check_blocks(client, &entry, false)?;
        let is_own = |&offset: &usize| {
            client.spot(offset).is_some_and(|spot| spot.record.state() == entry.state())
        };
        offsets.extend(entry.blocks().filter(is_own));
    }
    Ok(offsets)
}

/// Checks that the keys have no block at `offset`, or use it. It is not a retired entry's.
fn check_suspect(writer: &LockedKeys<'_>, offset: usize) -> Result<()> {
    let client = writer.client;
    let _heap = client.heap(client.geometry.sub_pool_at(offset), Patience::Full)?;
    let is_table = |number: usize| client.directory()[number].get() as usize * PAGE == offset;
    let is_right = client.spot(offset).map(|spot| spot.record.state()).is_none_or(|state| {
        match state.kind() {
            Kind::Keyed => is_in_use(writer, offset, state),
            Kind::Index => client.table_numbers().any(is_table),
            _ => true,
        }
    });
    ensure!(is_right, "the block at offset {offset} is neither in the index nor retired");
    Ok(())
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Arena;
    use crate::arena::shared::at_unlock;

    /// A check reads the whole directory, which would take too long in a larger arena.
    const LARGEST: usize = 4 << 20;

    /// Asserts what needs no sub-pool's lock, each time that the keys are unlocked.
    impl Drop for LockedKeys<'_> {
        fn drop(&mut self) {
            let client = self.client;
            if client.geometry.size > LARGEST || !at_unlock::is_checked(&self.guard) {
                return;
            }
            for (number, page) in client.directory().iter().enumerate() {
                (page.get() != 0).then(|| check_place(client, number).unwrap());
            }
            let (mut entries, depth) = (0, client.depth());
            for number in client.table_numbers() {
                let slots = client.table_at(number).unwrap().as_flattened();
                for word in slots.iter().map(|slot| slot.get()).filter(|&word| word != 0) {
                    let home = client.table_number(word & TAG_MASK, depth);
                    assert_eq!(home, number, "a slot is in the wrong table");
                    entries += 1;
                }
            }
            assert_eq!(self.head.entries.get(), entries, "the index miscounts its entries");
        }
    }

    #[test]
    #[should_panic = "miscounts its entries"]
    fn an_index_that_miscounts_is_noticed() {
        let arena = Arena::anonymous().size(1 << 20).create().unwrap();
        arena.member().client().unwrap().lock_keys(Patience::Full).unwrap().head.entries.add(1);
    }
}
