//! How many regions cover each address.

use std::collections::BTreeMap;
use std::ops::Range;

/// A count for every address, kept as the points where it changes, so that a region's size costs
/// nothing. Each entry's count holds up to the next entry, and differs from the one before it.
#[derive(Default)]
pub(super) struct Counts {
    points: BTreeMap<usize, usize>,
    covered: usize,
}

impl Counts {
    /// How many addresses have a count.
    pub(super) fn covered(&self) -> usize {
        self.covered
    }

    /// `range` in parts, each with whether it has a count.
    fn parts(&self, range: &Range<usize>) -> Vec<(Range<usize>, bool)> {
        let (mut start, mut count) = (range.start, self.just_below(range.start + 1));
        let mut parts = Vec::new();
        for (&at, &next) in self.points.range(range.start + 1..range.end) {
            if (next == 0) != (count == 0) {
                parts.push((start..at, count != 0));
                (start, count) = (at, next);
            }
        }
        parts.push((start..range.end, count != 0));
        parts
    }

    /// The parts of `range`, which is not empty, that have no count.
    pub(super) fn gaps(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        self.parts(range).into_iter().filter(|part| !part.1).map(|part| part.0).collect()
    }

    /// The other parts.
    pub(super) fn runs(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        self.parts(range).into_iter().filter(|part| part.1).map(|part| part.0).collect()
    }

    pub(super) fn add(&mut self, range: Range<usize>) {
        self.covered += self.gaps(&range).iter().map(Range::len).sum::<usize>();
        self.cut_at_ends(&range);
        self.points.range_mut(range.clone()).for_each(|(_, count)| *count += 1);
        self.join_at_ends(&range);
    }

    /// Undoes an `add` of the same range, and reports the parts that nothing covers any longer.
    pub(super) fn remove(&mut self, range: Range<usize>, mut uncovered: impl FnMut(Range<usize>)) {
        self.cut_at_ends(&range);
        let mut end = range.end;
        for (&start, count) in self.points.range_mut(range.clone()).rev() {
            *count -= 1;
            if *count == 0 {
                self.covered -= end - start;
                uncovered(start..end);
            }
            end = start;
        }
        self.join_at_ends(&range);
    }

    fn just_below(&self, address: usize) -> usize {
        self.points.range(..address).next_back().map_or(0, |(_, &count)| count)
    }

    fn cut_at_ends(&mut self, range: &Range<usize>) {
        for address in [range.start, range.end] {
            let count = self.just_below(address);
            self.points.entry(address).or_insert(count);
        }
    }

    fn join_at_ends(&mut self, range: &Range<usize>) {
        for address in [range.start, range.end] {
            if self.points[&address] == self.just_below(address) {
                self.points.remove(&address);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Counts;

    proptest! {
        #[test]
        fn agrees_with_a_count_for_each_address(
            regions in prop::collection::vec((0..24usize, 1..8usize), 1..24),
        ) {
            let (mut counts, mut model) = (Counts::default(), [0; 32]);
            for &(start, len) in &regions {
                let gaps = Vec::from_iter(counts.gaps(&(start..start + len)).into_iter().flatten());
                prop_assert_eq!(gaps, Vec::from_iter((start..start + len).filter(|&at| model[at] == 0)));
                counts.add(start..start + len);
                model[start..start + len].iter_mut().for_each(|count| *count += 1);
            }
            for &(start, len) in &regions {
                let mut uncovered = Vec::new();
                counts.remove(start..start + len, |part| uncovered.extend(part));
                uncovered.sort_unstable();
                model[start..start + len].iter_mut().for_each(|count| *count -= 1);
                let expected: Vec<_> = (start..start + len).filter(|&at| model[at] == 0).collect();
                prop_assert_eq!(uncovered, expected);
            }
            prop_assert!(counts.points.is_empty() && counts.covered() == 0);
        }
    }
}
