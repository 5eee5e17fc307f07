//! Listing keys with no lock and no hazard, for an observer that must not write to the arena.

use super::entry::Glimpse;
use super::index::{TAG_MASK, slot_line};
use crate::arena::shared::Segment;

/// How often a table is read while the directory keeps changing.
const TRIES: usize = 4;

impl Segment {
    /// Calls `visit` with each key in memory and its value's length. A key that is stored, removed or
    /// moved to another table meanwhile may be missed or come twice.
    pub(crate) fn glance_at_keys(&self, mut visit: impl FnMut(&[u8], usize)) {
        let (shape, mut key) = (&self.header().reader.shape, Vec::new());
        for number in self.table_numbers() {
            // A table that has left the index may be a value's bytes by now, so its slots are
            // copied, and believed only if the directory has stayed the same.
            let copy = |_| {
                let (seen, depth) = (shape.get(), self.depth());
                let slots = self.table_at(number).ok()?.as_flattened().iter();
                // A split copies slots to the new table before it clears them in the old one.
                let is_here = |word| self.table_number(word & TAG_MASK, depth) == number;
                let filled = slots.map(|slot| (slot, slot.get()));
                let filled = Vec::from_iter(filled.filter(|&(_, it)| it != 0 && is_here(it)));
                (shape.get() == seen).then_some(filled)
            };
            for (slot, word) in (0..TRIES).find_map(copy).unwrap_or_default() {
                let Some(entry) = Glimpse::at(self, slot_line(word)) else { continue };
                let value_len = entry.value().len();
                // An entry is freed only after it has left its slot.
                if entry.copy_key(&mut key) && slot.get() == word {
                    visit(&key, value_len);
                }
            }
        }
    }
}
