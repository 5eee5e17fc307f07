//! The invariants of the index, and of the blocks that belong to the keys.
//!
//! As in the heap, a broken invariant is an error, which only the unit tests turn into a panic.

use std::collections::HashSet;

use super::entry::Entry;
use super::index::slot_line;
use super::write::LockedKeys;
use crate::Result;
use crate::arena::format::{BlockState, LINE, PAGE};
use crate::arena::heap::Keyed;
use crate::arena::shared::{Client, ensure};

pub(crate) fn check_keys(
    client: Client<'_>,
    writer: &LockedKeys<'_>,
    mut keyed: Keyed,
) -> Result<()> {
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
    check_directory(client)?;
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
        let is_right = keyed.remove(&offset) == Some((PAGE, BlockState::INDEX));
        ensure!(is_right, "the index uses the page at offset {offset}, which is not its own");
    }
    ensure!(keyed.is_empty(), "{} blocks are neither in the index nor retired", keyed.len());
    Ok(())
}

/// Each table was split off a table that still exists.
fn check_directory(client: Client<'_>) -> Result<()> {
    for (number, _) in client.directory().iter().enumerate().filter(|(_, page)| page.get() != 0) {
        let is_split_off = |bit: u32| {
            let parent = number ^ 1 << bit;
            let has_parent = parent == 0 || client.directory()[parent].get() != 0;
            bit < client.depth() && has_parent && bit < client.shared_bits(parent)
        };
        ensure!(number.checked_ilog2().is_some_and(is_split_off), "table {number} is out of place");
    }
    Ok(())
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Arena;
    use crate::arena::keys::index::TAG_MASK;
    use crate::arena::shared::{Patience, at_unlock};

    /// A check reads the whole directory, which would take too long in a larger arena.
    const LARGEST: usize = 4 << 20;

    /// Asserts what needs no sub-pool's lock, each time that the keys are unlocked.
    impl Drop for LockedKeys<'_> {
        fn drop(&mut self) {
            let client = self.client;
            if client.geometry.size > LARGEST || !at_unlock::is_checked(&self.guard) {
                return;
            }
            check_directory(client).unwrap();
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
