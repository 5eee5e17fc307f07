//! Address ranges that may nest and repeat, each with a value.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

/// Adding or removing a range costs the same however many others overlap it.
///
/// Ranges are ordered by their *rank*, the logarithm of their length, and then by address. So a
/// search looks back in each rank only as far as a range of that rank can reach.
pub(crate) struct Intervals<T> {
    values: BTreeMap<(u32, usize, usize), Vec<T>>,
    len: usize,
}

impl<T> Default for Intervals<T> {
    fn default() -> Self {
        Self { values: BTreeMap::new(), len: 0 }
    }
}

/// `range` is not empty.
fn key(range: &Range<usize>) -> (u32, usize, usize) {
    (range.len().ilog2(), range.start, range.end)
}

impl<T> Intervals<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.values.values().flatten()
    }

    pub(crate) fn insert(&mut self, range: &Range<usize>, value: T) {
        self.values.entry(key(range)).or_insert_with(|| Vec::with_capacity(1)).push(value);
        self.len += 1;
    }

    /// Removes one value of this very range that `pick` picks.
    pub(crate) fn remove(&mut self, range: &Range<usize>, pick: impl Fn(&T) -> bool) {
        if let Entry::Occupied(mut values) = self.values.entry(key(range))
            && let Some(index) = values.get().iter().position(pick)
        {
            values.get_mut().swap_remove(index);
            self.len -= 1;
            if values.get().is_empty() {
                values.remove();
            }
        }
    }

    /// The values of the ranges that share an address with `range`.
    pub(crate) fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = &T> {
        let rank_from = |least| self.values.range((least, 0, 0)..).next().map(|(key, _)| key.0);
        let first = rank_from(0).filter(|_| !range.is_empty());
        std::iter::successors(first, move |rank| rank_from(rank + 1)).flat_map(move |rank| {
            let longest = usize::MAX >> (usize::BITS - 1 - rank);
            let near = (rank, range.start.saturating_sub(longest), 0)..(rank, range.end, 0);
            let reaching = self.values.range(near).filter(move |(key, _)| key.2 > range.start);
            reaching.flat_map(|(_, values)| values)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Intervals;
    use crate::memory::overlap;

    proptest! {
        #[test]
        fn agrees_with_a_list(ranges in prop::collection::vec((0..40usize, 1..20usize), 1..24)) {
            let ranges = Vec::from_iter(ranges.iter().map(|&(start, len)| start..start + len));
            let mut intervals = Intervals::default();
            ranges.iter().enumerate().for_each(|(index, range)| intervals.insert(range, index));
            for (gone, range) in ranges.iter().enumerate() {
                for asked in ranges.iter().chain([&(0..usize::MAX), &(range.end..range.end + 1)]) {
                    let mut found = Vec::from_iter(intervals.overlapping(asked.clone()).copied());
                    found.sort_unstable();
                    let expected = (gone..ranges.len()).filter(|&it| overlap(&ranges[it], asked));
                    prop_assert_eq!(found, Vec::from_iter(expected));
                }
                prop_assert_eq!(intervals.overlapping(range.start + 1..range.start + 1).count(), 0);
                intervals.remove(range, |&index| index == gone);
            }
            prop_assert!(intervals.values.is_empty() && intervals.len() == 0);
        }
    }
}
