//! Changing the index, and freeing what has left it.

use super::index::TAG_MASK;
use super::{Entry, Hash, Writer, slot_line};
use crate::arena::format::cell::Word;
use crate::arena::format::geometry::TAG_BITS;
use crate::arena::format::layout::Table;
use crate::arena::format::state::State;
use crate::arena::format::{LINE, PAGE};
use crate::arena::shared::damaged;
use crate::{Error, ErrorKind, Result};

/// The retired list is collected when it has this many entries, or 1/256 of the arena.
const BATCH: usize = 64;
/// It waits for one more entry for each this many holds that collecting has to scan.
const HOLDS_PER_ENTRY: usize = 128;
/// The clock moves this often while an arena's worth of bytes is stored.
const TICKS: usize = 32;

pub(crate) enum Insertion {
    Done,
    /// The key has a value, which was to be kept.
    Present,
    /// The key's table must be split first.
    NeedsPage,
}

impl<'a> Writer<'a> {
    fn table_of(&self, hash: Hash) -> (usize, Result<&'a Table>) {
        let number = self.client.table_number(hash.tag(), self.client.depth());
        (number, self.client.segment.table_at(number))
    }

    /// The slot and the entry of a key.
    pub(crate) fn lookup(&self, key: &[u8]) -> Result<Option<(&'a Word, Entry<'a>)>> {
        let hash = Hash::of(&self.client, key);
        for slot in hash.buckets(self.table_of(hash).1?).into_iter().flatten() {
            let word = slot.get();
            if word != 0 && word & TAG_MASK == hash.tag() {
                let entry = Entry::at(self.client.segment, slot_line(word))?;
                if entry.key == key {
                    return Ok(Some((slot, entry)));
                }
            }
        }
        Ok(None)
    }

    /// Puts an entry, whose blocks the client owns, into the index. After `Done` they are the
    /// arena's; after anything else, errors too, they are still the client's.
    pub(crate) fn insert(&self, entry: &Entry<'_>, replace: bool) -> Result<Insertion> {
        let hash = Hash::of(&self.client, entry.key);
        let (slot, old) = match self.lookup(entry.key)? {
            Some(_) if !replace => return Ok(Insertion::Present),
            Some((slot, old)) => (slot, Some(old)),
            None => {
                let empty = |bucket: &'a [Word]| bucket.iter().filter(|slot| slot.get() == 0);
                let [one, other] = hash.buckets(self.table_of(hash).1?);
                let emptier = if empty(other).count() > empty(one).count() { other } else { one };
                let Some(slot) = empty(emptier).next() else { return Ok(Insertion::NeedsPage) };
                (slot, None)
            }
        };
        let mut records = [None; 2];
        // The key's block first: repair finds a value through it.
        for (record, offset) in records.iter_mut().zip(entry.blocks().rev()) {
            *record = Some(self.client.segment.spot(offset).ok_or_else(damaged)?.record);
        }
        entry.trailer.used.set(self.tick(entry.size()));
        records.into_iter().flatten().for_each(|record| record.set_state(entry.state()));
        slot.set(hash.slot(entry.line));
        match old {
            Some(old) => self.retire(&old),
            None => self.head.entries.add(1),
        }
        Ok(Insertion::Done)
    }

    /// Counts bytes as stored, and returns the time.
    fn tick(&self, bytes: usize) -> u64 {
        let clock = &self.client.header().reader.clock;
        if self.head.stored.get() >= (self.client.geometry.size / TICKS) as u64 {
            self.head.stored.set(0);
            clock.add(1);
        }
        self.head.stored.add(bytes as i64);
        clock.get()
    }

    /// Splits the table of `key` into the client's block of one page at `offset`, which is then
    /// the arena's unless this fails.
    pub(crate) fn split(&self, key: &[u8], offset: usize) -> Result<()> {
        let (number, old) = self.table_of(Hash::of(&self.client, key));
        let (old, bit) = (old?.as_flattened(), self.client.shared_bits(number));
        if bit >= self.client.tables.max_depth {
            let message = "cannot add the key: the arena's index is as large as it can be. Remove \
                           some keys, or create a larger arena.";
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let new = self.client.in_payload::<Table>(offset, 1)?[0].as_flattened();
        let record = self.client.spot(offset).ok_or_else(damaged)?.record;
        let moves = |slot: &Word| slot.get() >> bit & 1 == 1;
        for (from, to) in old.iter().zip(new) {
            to.set(if moves(from) { from.get() } else { 0 });
        }
        record.set_state(State::INDEX);
        let depth = self.client.depth().max(bit + 1);
        self.client.reshape(depth);
        self.client.directory()[number | 1 << bit].set((offset / PAGE) as u32);
        // A reader that is still in the old table finds its key there, or sees this.
        self.client.reshape(depth);
        old.iter().filter(|slot| moves(slot)).for_each(|slot| slot.set(0));
        Ok(())
    }

    /// Moves a table, not the root, to the client's block of one page at `offset`.
    pub(super) fn move_table(&self, number: usize, offset: usize) -> Result<()> {
        let (client, place) = (self.client, &self.client.directory()[number]);
        let (old, new) = (client.table_at(number)?, &client.in_payload::<Table>(offset, 1)?[0]);
        for (from, to) in old.as_flattened().iter().zip(new.as_flattened()) {
            to.set(from.get());
        }
        client.spot(offset).ok_or_else(damaged)?.record.set_state(State::INDEX);
        let old_offset = place.get() as usize * PAGE;
        place.set((offset / PAGE) as u32);
        // The two are the same until this sends the old one's readers back to the start.
        client.reshape(client.depth());
        client.free(old_offset, State::INDEX).map(drop)
    }

    /// Takes an entry out of the index.
    pub(crate) fn unlink(&self, slot: &Word, entry: &Entry<'_>) {
        slot.set(0);
        self.head.entries.add(-1);
        self.retire(entry);
    }

    /// Keeps an entry that has left the index until no reader holds it.
    pub(super) fn retire(&self, entry: &Entry<'_>) {
        entry.trailer.next.set(self.head.retired.get());
        self.head.retired.set(entry.line);
        self.head.retired_weight.add(entry.size().max(self.threshold() / BATCH) as i64);
    }

    fn threshold(&self) -> usize {
        self.client.geometry.size / 256
    }

    /// Collects, if enough has been retired or the index is empty.
    pub(crate) fn tidy(&self) -> Result<()> {
        let (weight, is_empty) =
            (self.head.retired_weight.get() as i64, self.head.entries.get() == 0);
        let is_due = weight >= self.threshold() as i64
            || is_empty && (weight >= 0 || self.client.depth() > 0);
        if is_due { self.collect() } else { Ok(()) }
    }

    pub(crate) fn retired(&self) -> Result<Vec<Entry<'a>>> {
        let (mut entries, mut line) = (Vec::<Entry<'_>>::new(), self.head.retired.get());
        while line != 0 {
            // In a ring, an entry comes to be the same as the one half as far along.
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

    /// Frees the retired entries that nobody holds, and the tables of an empty index.
    pub(crate) fn collect(&self) -> Result<()> {
        // An error leaves the list half made.
        self.guard.set_needs_repair(true);
        self.client.shorten_reach();
        if self.head.retired.get() != 0 {
            let (entries, held) = (self.retired()?, self.client.held());
            self.head.retired.set(0);
            let mut kept = 0;
            for entry in entries {
                if held.contains(entry.line) || !self.free_blocks(&entry)? {
                    self.retire(&entry);
                    kept += 1;
                }
            }
            // What has to be looked at again puts the next time off, which spreads its cost.
            let delay = kept + self.client.scan_len() / HOLDS_PER_ENTRY;
            self.head
                .retired_weight
                .set((delay * (self.threshold() / BATCH)).wrapping_neg() as u64);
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
        // The value's block first: repair finds it through the key's. So a writer that was killed
        // may have freed that one already, and only its sub-pool's lock can tell.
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
            // Before and after: a reader that sees either side of the change starts again.
            self.client.reshape(depth);
            place.set(0);
            self.client.reshape(depth);
            self.client.free(offset, State::INDEX)?;
        }
        self.client.reshape(0);
        Ok(())
    }

    /// Visits the entries of one table, and returns where the next starts. Tables are taken in the
    /// order of their tags' reversed bits, which splits and drops between two calls do not upset.
    pub(crate) fn scan(
        &self,
        cursor: u64,
        mut visit: impl FnMut(&Word, Entry<'a>),
    ) -> Result<Option<u64>> {
        let reversed = |tag: u64| tag.reverse_bits() >> (64 - TAG_BITS);
        let number = self.client.table_number(reversed(cursor), self.client.depth());
        for slot in self.client.segment.table_at(number)?.as_flattened() {
            let word = slot.get();
            if word != 0 && reversed(word & TAG_MASK) >= cursor {
                visit(slot, Entry::at(self.client.segment, slot_line(word))?);
            }
        }
        let next = (cursor | TAG_MASK >> self.client.shared_bits(number)) + 1;
        Ok((next <= TAG_MASK).then_some(next))
    }
}

#[cfg(test)]
mod tests {
    use crate::Arena;
    use crate::arena::shared::lock::Patience;

    /// Or each change would cost as much as there are views.
    #[test]
    fn many_views_make_collecting_rarer() {
        // Alone, or another test's fork could inherit the views.
        crate::testkit::alone(|| {
            let arena = Arena::anonymous().size(64 << 20).create().unwrap();
            let client = arena.member().client().unwrap();
            let retired = || client.writer(Patience::Full).unwrap().retired().unwrap().len();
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
