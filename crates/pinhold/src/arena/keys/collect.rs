//! Freeing what has left the index: retired entries that no hazard protects, and empty tables.

use super::entry::Entry;
use super::write::{BATCH, LockedKeys};
use crate::Result;
use crate::arena::format::{BlockState, LINE, PAGE};
use crate::arena::shared::damaged;

/// Collecting waits for one more retired entry for each this many hazards that it must scan.
const HAZARDS_PER_ENTRY: usize = 128;

impl<'a> LockedKeys<'a> {
    /// Collects, if enough has been retired or the index is empty.
    pub(crate) fn tidy(&self) -> Result<()> {
        let (weight, is_empty) =
            (self.head.retired_weight.get() as i64, self.head.entries.get() == 0);
        let is_due = weight >= self.threshold() as i64
            || is_empty && (weight >= 0 || self.client.depth() > 0);
        if is_due { self.collect_garbage() } else { Ok(()) }
    }

    /// Collects, if more was retired since the last collection than that one's cost calls for.
    pub(crate) fn collect_if_worthwhile(&self) -> Result<()> {
        if self.head.retired_weight.get() as i64 > 0 { self.collect_garbage() } else { Ok(()) }
    }

    pub(crate) fn retired(&self) -> Result<Vec<Entry<'a>>> {
        let (mut entries, mut line) = (Vec::<Entry<'_>>::new(), self.head.retired.get());
        while line != 0 {
            // Floyd's test: in a ring, some entry equals the one that is half as far along.
            let is_ring = entries.get(entries.len() / 2).is_some_and(|entry| entry.line == line);
            if is_ring || entries.len() > self.client.geometry.size / LINE {
                return Err(damaged());
            }
            let entry = Entry::at(self.client.segment, line)?;
            line = entry.trailer.next.get();
            entries.push(entry);
        }
        Ok(entries)
    }

    /// Frees the retired entries that no hazard protects, and the tables of an empty index.
    pub(crate) fn collect_garbage(&self) -> Result<()> {
        // An error would leave the retired list half rebuilt.
        self.guard.set_needs_repair(true);
        self.client.shorten_reach();
        if self.head.retired.get() != 0 {
            let entries = self.retired()?;
            let protected = self.client.protected_of(entries.iter().map(|entry| entry.line));
            self.head.retired.set(0);
            let mut kept = 0;
            for entry in entries {
                if protected.contains(entry.line) || !self.free_blocks(&entry)? {
                    self.retire(&entry);
                    kept += 1;
                }
            }
            // Kept entries and long scans delay the next collection, which spreads their cost.
            let delay = kept + self.client.scan_len() / HAZARDS_PER_ENTRY;
            let credit = delay * (self.threshold() / BATCH);
            self.head.retired_weight.set(credit.wrapping_neg() as u64);
        }
        if self.head.entries.get() == 0 && self.client.depth() > 0 {
            self.drop_tables()?;
        }
        self.guard.set_needs_repair(false);
        Ok(())
    }

    /// Frees the blocks of an entry, and says whether it could.
    fn free_blocks(&self, entry: &Entry<'_>) -> Result<bool> {
        let (mut blocks, state) = (entry.blocks(), entry.state());
        let with_key = blocks.next_back().expect("an entry has a block");
        // The value's block goes first, because a repair finds it through the key's. A writer that
        // was killed may thus have freed it already, which only its sub-pool's lock can tell.
        if let Some(value) = blocks.next()
            && self.client.free_unless_busy(value, state)?.is_none()
        {
            return Ok(false);
        }
        self.client.free(with_key, state).map(|_| true)
    }

    fn drop_tables(&self) -> Result<()> {
        for number in self.client.table_numbers() {
            if self.client.table_at(number)?.as_flattened().iter().any(|slot| slot.get() != 0) {
                return Err(damaged());
            }
        }
        let depth = self.client.depth();
        for number in self.client.table_numbers().rev().filter(|&number| number != 0) {
            let place = &self.client.directory()[number];
            let offset = place.get() as usize * PAGE;
            // `shape` changes on both sides, so a reader that overlaps the write starts again.
            self.client.reshape(depth);
            place.set(0);
            self.client.reshape(depth);
            self.client.free(offset, BlockState::INDEX)?;
        }
        self.client.reshape(0);
        self.head.peak.set(0);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::Arena;
    use crate::arena::shared::Patience;

    /// Otherwise each change would cost a scan of all the views.
    #[test]
    #[cfg_attr(loom, ignore = "it is no model")]
    fn many_views_make_collecting_rarer() {
        // The test runs alone, since another test's fork could inherit the views.
        crate::testkit::alone(|| {
            let arena = Arena::anonymous().size(64 << 20).create().unwrap();
            let client = arena.member().client().unwrap();
            let retired = || client.lock_keys(Patience::Full).unwrap().retired().unwrap().len();
            let view = |key: u32| {
                arena.put_if_absent((key % 100).to_le_bytes(), "value").unwrap();
                arena.get((key % 100).to_le_bytes()).unwrap()
            };
            let _views: Vec<_> = (0..60_000).map(view).collect();
            let most = (0..2000).map(|_| (arena.put("key", "value").unwrap(), retired()).1).max();
            assert!((200..2000).contains(&most.unwrap()), "{most:?}");

            arena.clear().unwrap();
            arena.put("key", "value").unwrap();
            arena.remove_key("key").unwrap();
            assert_eq!(retired(), 101);
        });
    }
}
