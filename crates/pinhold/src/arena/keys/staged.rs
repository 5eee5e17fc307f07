//! Finding several keys at once, by group prefetching.
//!
//! A lookup waits for memory twice: for its buckets, and for its entry. Here each of those stages is
//! started for a whole group of keys before the next begins, so the waits overlap. An entry is still
//! protected and checked as a single lookup does it, and any doubt is settled by a single lookup.

use super::index::{Found, Hash, slot_line};
use crate::Result;
use crate::arena::format::{LINE, Trailer, Word};
use crate::arena::shared::Segment;
use crate::sys::prefetch;

/// The most keys in a group.
pub(crate) const GROUP_OF_KEYS: usize = 32;

/// What the buckets of a key said.
#[derive(Clone, Copy)]
enum Lead<'a> {
    /// The first slot with the key's tag, and its word.
    Slot(&'a Word, u64),
    Absent,
    Unknown,
}

impl Segment {
    /// Finds each of at most [`GROUP_OF_KEYS`] keys as [`Segment::find`] does, and visits the
    /// results in order.
    #[inline(always)]
    pub(crate) fn find_group<'a>(
        &'a self,
        keys: &[&[u8]],
        protect: impl Fn(u64) -> Result<&'a Word>,
        mut visit: impl FnMut(Option<Found<'a>>) -> Result<()>,
    ) -> Result<()> {
        assert!(keys.len() <= GROUP_OF_KEYS);
        let shape = &self.header().reader.shape;
        let seen = shape.get();
        let mut places = [None; GROUP_OF_KEYS];
        for (place, key) in places.iter_mut().zip(keys) {
            let hash = Hash::of(self, key);
            let buckets = self.table_for(hash, seen).ok().map(|table| hash.buckets(table));
            buckets.into_iter().flatten().for_each(|bucket| prefetch(bucket));
            *place = buckets.map(|buckets| (hash, buckets));
        }

        let mut leads = [Lead::Unknown; GROUP_OF_KEYS];
        for ((lead, place), key) in leads.iter_mut().zip(&places).zip(keys) {
            let Some((hash, buckets)) = place else { continue };
            *lead = Lead::Absent;
            'search: for bucket in buckets {
                for slot in *bucket {
                    let word = slot.get();
                    if hash.matches(word) {
                        self.prefetch_entry(slot_line(word), key.len());
                        *lead = Lead::Slot(slot, word);
                        break 'search;
                    }
                }
            }
        }

        for (&lead, &key) in leads.iter().zip(keys) {
            let found = match lead {
                Lead::Absent if shape.get() == seen => None,
                Lead::Slot(slot, word) => {
                    match self.hold((slot, word), seen, &protect)?.filter(|it| it.0.key == key) {
                        None => self.find_again(key, &protect)?,
                        found => found,
                    }
                }
                _ => self.find_again(key, &protect)?,
            };
            visit(found)?;
        }
        Ok(())
    }

    /// Starts to load an entry's trailer, and the start of its key.
    #[inline(always)]
    fn prefetch_entry(&self, line: u64, key_len: usize) {
        let start = self.address(line as usize * LINE);
        prefetch(start);
        prefetch(start.wrapping_add(LINE - size_of::<Trailer>()).wrapping_sub(key_len));
    }

    #[cold]
    #[inline(never)]
    fn find_again<'a>(
        &'a self,
        key: &[u8],
        protect: impl Fn(u64) -> Result<&'a Word>,
    ) -> Result<Option<Found<'a>>> {
        self.find(key, protect)
    }
}
