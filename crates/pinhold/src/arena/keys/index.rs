//! The index, by extendible hashing: tables of one page each, which split as they fill, under a
//! [`directory`].
//!
//! A key has two buckets in its table and never moves within the table, so a removal is a write of 0.
//!
//! Readers check the directory against `shape`, as in a seqlock. They never wait for a writer,
//! because the index is valid after each write.

use super::entry::Entry;
use crate::Result;
use crate::arena::format::{BUCKET_SLOTS, BUCKETS, PAGE, TAG_BITS, Table, Word, directory, hash};
use crate::arena::shared::{Segment, Trial};

pub(super) const TAG_MASK: u64 = (1 << TAG_BITS) - 1;
const DEPTH_BITS: u32 = 8;

/// An entry, and the hazard that protects it.
pub(crate) type Found<'a> = (Entry<'a>, Trial<'a>);

#[derive(Clone, Copy)]
pub(crate) struct Hash(u64);

impl Hash {
    #[inline(always)]
    pub(crate) fn of(segment: &Segment, key: &[u8]) -> Self {
        Self(hash(segment.geometry.id, key))
    }

    #[inline(always)]
    pub(crate) fn tag(self) -> u64 {
        self.0 & TAG_MASK
    }

    #[inline(always)]
    pub(crate) fn buckets(self, table: &Table) -> [&[Word; BUCKET_SLOTS]; 2] {
        [&table[(self.0 >> 32) as usize % BUCKETS], &table[(self.0 >> 40) as usize % BUCKETS]]
    }

    /// Whether a slot's word names an entry with this hash's tag.
    #[inline(always)]
    pub(super) fn matches(self, word: u64) -> bool {
        word & TAG_MASK == self.tag() && slot_line(word) != 0
    }

    /// What a slot holds for the entry at `line`. An empty slot is 0.
    pub(crate) fn slot(self, line: u64) -> u64 {
        line << TAG_BITS | self.tag()
    }
}

#[inline(always)]
pub(crate) fn slot_line(slot: u64) -> u64 {
    slot >> TAG_BITS
}

impl Segment {
    #[inline(always)]
    fn depth_in(&self, shape: u64) -> u32 {
        (shape as u32 % (1 << DEPTH_BITS)).min(self.tables.max_depth)
    }

    /// No table has a number of more bits than this.
    pub(crate) fn depth(&self) -> u32 {
        self.depth_in(self.header().reader.shape.get())
    }

    /// Tells readers that the directory has changed.
    pub(super) fn reshape(&self, depth: u32) {
        let shape = &self.header().reader.shape;
        shape.set(((shape.get() >> DEPTH_BITS) + 1) << DEPTH_BITS | u64::from(depth));
    }

    /// The number of the table that has a tag.
    #[inline(always)]
    pub(crate) fn table_number(&self, tag: u64, depth: u32) -> usize {
        directory::table_number(self.directory(), tag, depth)
    }

    #[inline(always)]
    pub(crate) fn table_at(&self, number: usize) -> Result<&Table> {
        match number {
            0 => Ok(self.root()),
            _ => Ok(&self.in_payload(self.directory()[number].get() as usize * PAGE, 1)?[0]),
        }
    }

    pub(crate) fn table_numbers(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..1 << self.depth()).filter(|&number| number == 0 || self.directory()[number].get() != 0)
    }

    /// How many low bits the tags of a table share.
    pub(crate) fn shared_bits(&self, number: usize) -> u32 {
        directory::shared_bits(self.directory(), number)
    }

    /// The table that has a hash while `shape` is `seen`. Until `shape` is read again, the result
    /// may be a page that has left the index, or a false error.
    #[inline(always)]
    pub(super) fn table_for(&self, hash: Hash, seen: u64) -> Result<&Table> {
        self.table_at(self.table_number(hash.tag(), self.depth_in(seen)))
    }

    /// Protects the entry that `slot` named with `word` while `shape` was `seen`. This gives nothing
    /// if either has changed, because a hazard counts only if its entry is in the index afterwards.
    #[inline(always)]
    pub(super) fn hold<'a>(
        &'a self,
        (slot, word): (&Word, u64),
        seen: u64,
        protect: impl Fn(u64) -> Result<&'a Word>,
    ) -> Result<Option<Found<'a>>> {
        let trial = Trial(protect(slot_line(word))?);
        if slot.get() != word || self.header().reader.shape.get() != seen {
            return Ok(None);
        }
        Ok(Some((Entry::at(self, slot_line(word))?, trial)))
    }

    /// Finds a key with no lock. `protect` publishes a hazard on a line. The search starts again
    /// only if a writer has changed what it was reading.
    #[inline(always)]
    pub(crate) fn find<'a>(
        &'a self,
        key: &[u8],
        protect: impl Fn(u64) -> Result<&'a Word>,
    ) -> Result<Option<Found<'a>>> {
        let (hash, shape) = (Hash::of(self, key), &self.header().reader.shape);
        'again: loop {
            let seen = shape.get();
            let table = match self.table_for(hash, seen) {
                Err(_) if shape.get() != seen => continue,
                table => table?,
            };
            for bucket in hash.buckets(table) {
                for slot in bucket {
                    let word = slot.get();
                    if !hash.matches(word) {
                        continue;
                    }
                    match self.hold((slot, word), seen, &protect)? {
                        Some(found) if found.0.key == key => return Ok(Some(found)),
                        Some(_) => {}
                        None => continue 'again,
                    }
                }
            }
            if shape.get() == seen {
                return Ok(None);
            }
        }
    }
}
