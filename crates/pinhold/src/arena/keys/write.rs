//! Changing the index, under the lock of the keys.

use super::entry::Entry;
use super::index::{Hash, TAG_MASK, slot_line};
use crate::arena::format::{BlockState, KeysWriter, LINE, PAGE, TAG_BITS, Table, Word, flag};
use crate::arena::heap::Spot;
use crate::arena::shared::{Client, Guard, damaged};
use crate::{Error, ErrorKind, Result};

/// The retired list is collected when it has this many entries, or 1/256 of the arena.
pub(super) const BATCH: usize = 64;
/// The clock moves this often while an arena's worth of bytes is stored.
const TICKS: usize = 32;
/// A table with this many keys is crowded. Below that, a few keys in ten million find both
/// their buckets full. So in a full arena, the room that a removal makes is enough for a new key.
const CROWD: usize = 208;
/// A table's keys are counted only if a key finds this few empty slots in both its buckets.
const FEW_SLOTS: usize = 3;

pub(crate) enum Insertion {
    Done,
    /// The key has a value already, and the caller asked to keep that.
    Present,
    /// The key's table must be split first.
    NeedsPage,
    /// It is done, and the key's table should be split if a page is free.
    Crowded,
}

/// The keys, locked. This lock is taken before any sub-pool's.
pub(crate) struct LockedKeys<'a> {
    pub(super) client: Client<'a>,
    pub(super) head: &'a KeysWriter,
    pub(super) guard: Guard<'a>,
}

impl<'a> LockedKeys<'a> {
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

    /// An empty slot in the emptier of a key's buckets, and how many that bucket has.
    fn empty_slot(&self, hash: Hash) -> Result<Option<(&'a Word, usize)>> {
        let empty = |bucket: &'a [Word]| bucket.iter().filter(|slot| slot.get() == 0);
        let buckets = hash.buckets(self.table_of(hash).1?);
        let [one, other] = buckets.map(|bucket| (bucket, empty(bucket).count()));
        let (emptier, count) = if other.1 > one.1 { other } else { one };
        Ok(empty(emptier).next().map(|slot| (slot, count)))
    }

    /// Whether storing a key would need a page for the index.
    pub(super) fn lacks_slot(&self, key: &[u8]) -> Result<bool> {
        Ok(self.empty_slot(Hash::of(&self.client, key))?.is_none() && self.lookup(key)?.is_none())
    }

    /// Puts an entry, whose blocks the client owns, into the index. After `Done` or `Crowded` the
    /// blocks are the arena's; after any other outcome or an error, they are still the client's.
    pub(crate) fn insert(&self, entry: &Entry<'_>, replace: bool) -> Result<Insertion> {
        let hash = Hash::of(&self.client, entry.key);
        let (slot, old, empty) = match self.lookup(entry.key)? {
            Some(_) if !replace => return Ok(Insertion::Present),
            Some((slot, old)) => (slot, Some(old), 0),
            None => match self.empty_slot(hash)? {
                Some((slot, empty)) => (slot, None, empty),
                None => return Ok(Insertion::NeedsPage),
            },
        };
        let mut records = [None; 2];
        // The key's block is marked first, because a repair finds a value through it.
        for (record, offset) in records.iter_mut().zip(entry.blocks().rev()) {
            *record = Some(self.client.segment.spot(offset).ok_or_else(damaged)?.record);
        }
        entry.trailer.used.set(self.tick(entry.size()));
        records.into_iter().flatten().for_each(|record| record.set_state(entry.state()));
        slot.set(hash.slot(entry.line));
        if let Some(old) = old {
            self.retire(&old);
            return Ok(Insertion::Done);
        }
        self.head.entries.add(1);
        let is_crowded = self.is_at_peak() && empty <= FEW_SLOTS && self.is_crowded(entry.key);
        Ok(if is_crowded { Insertion::Crowded } else { Insertion::Done })
    }

    /// Whether an arena that refuses has more keys than ever. Only then is a table split early,
    /// since otherwise its page could be the room that a removal has made for a later key.
    fn is_at_peak(&self) -> bool {
        let (entries, peak) = (self.head.entries.get(), self.head.peak.get());
        let is_sound = peak <= (self.client.geometry.size / LINE) as u64;
        let is_at_peak = !self.client.geometry.has(flag::EVICT) && (entries > peak || !is_sound);
        is_at_peak.then(|| self.head.peak.set(entries)).is_some()
    }

    /// Whether a key's table has too many keys, and can be split.
    fn is_crowded(&self, key: &[u8]) -> bool {
        let (number, table) = self.table_of(Hash::of(&self.client, key));
        let keys = |table: &Table| table.as_flattened().iter().filter(|it| it.get() != 0).count();
        table.is_ok_and(|table| keys(table) >= CROWD)
            && self.client.shared_bits(number) < self.client.tables.max_depth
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

    /// Splits the table of `key`. The new half goes into the client's block of one page at
    /// `offset`, which is then the arena's unless this fails.
    pub(crate) fn split(&self, key: &[u8], offset: usize) -> Result<()> {
        let (number, old) = self.table_of(Hash::of(&self.client, key));
        let (old, bit) = (old?.as_flattened(), self.client.shared_bits(number));
        if bit >= self.client.tables.max_depth {
            let message = "cannot add the key: the arena's index is as large as it can be. Remove \
                           some keys, or create a larger arena.";
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        debug_assert!(number >> bit == 0, "a table splits on a bit above those of its number");
        let new = self.client.in_payload::<Table>(offset, 1)?[0].as_flattened();
        let record = self.client.spot(offset).ok_or_else(damaged)?.record;
        let moves = |slot: &Word| slot.get() >> bit & 1 == 1;
        for (from, to) in old.iter().zip(new) {
            to.set(if moves(from) { from.get() } else { 0 });
        }
        record.set_state(BlockState::INDEX);
        let depth = self.client.depth().max(bit + 1);
        self.client.reshape(depth);
        self.client.directory()[number | 1 << bit].set((offset / PAGE) as u32);
        // A reader that is still in the old table finds its key there, or sees `shape` change.
        self.client.reshape(depth);
        old.iter().filter(|slot| moves(slot)).for_each(|slot| slot.set(0));
        Ok(())
    }

    /// Moves a table, not the root, to the client's block of one page at `offset`. Returns the old
    /// page, for the caller to free.
    pub(super) fn move_table(&self, number: usize, offset: usize) -> Result<Spot<'a>> {
        let (client, place) = (self.client, &self.client.directory()[number]);
        let (old, new) = (client.table_at(number)?, &client.in_payload::<Table>(offset, 1)?[0]);
        for (from, to) in old.as_flattened().iter().zip(new.as_flattened()) {
            to.set(from.get());
        }
        client.spot(offset).ok_or_else(damaged)?.record.set_state(BlockState::INDEX);
        let old_offset = place.get() as usize * PAGE;
        place.set((offset / PAGE) as u32);
        // Both tables are equal until this change sends the old one's readers back to the start.
        client.reshape(client.depth());
        let old = client.segment.spot(old_offset);
        old.filter(|spot| spot.record.state() == BlockState::INDEX).ok_or_else(damaged)
    }

    /// Takes an entry out of the index.
    pub(crate) fn unlink(&self, slot: &Word, entry: &Entry<'_>) {
        slot.set(0);
        self.head.entries.add(-1);
        self.retire(entry);
    }

    /// Lists an entry that has left the index, to be freed once no hazard protects it.
    pub(super) fn retire(&self, entry: &Entry<'_>) {
        entry.trailer.next.set(self.head.retired.get());
        self.head.retired.set(entry.line);
        self.head.retired_weight.add(entry.size().max(self.threshold() / BATCH) as i64);
    }

    /// The weight of retired entries at which they are collected.
    pub(super) fn threshold(&self) -> usize {
        self.client.geometry.size / 256
    }

    /// Visits the entries of one table, and returns where the next starts. Tables are taken in the
    /// order of their tags' reversed bits, which splits and drops between two calls do not upset.
    pub(crate) fn scan(
        &self,
        cursor: u64,
        mut visit: impl FnMut(&'a Word, Entry<'a>),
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
