//! How many regions cover each address.

use std::collections::BTreeMap;
use std::ops::Range;

/// A count for every address, kept as the points where it changes, so that a region's size costs
/// nothing. Each entry's count holds up to the next entry, and differs from the one before it.
#[derive(Default)]
pub(crate) struct Coverage {
    points: BTreeMap<usize, usize>,
    covered: usize,
}

impl Coverage {
    /// How many addresses have a count above 0.
    pub(crate) fn covered(&self) -> usize {
        self.covered
    }

    /// The longest parts of `range`, which is not empty, that are covered, or that are not.
    fn parts(&self, range: &Range<usize>, covered: bool) -> Vec<Range<usize>> {
        let mut start = ((self.just_below(range.start + 1) != 0) == covered).then_some(range.start);
        let mut parts = Vec::new();
        for (&at, &count) in self.points.range(range.start + 1..range.end) {
            match (count != 0) == covered {
                true => start = start.or(Some(at)),
                false => parts.extend(start.take().map(|start| start..at)),
            }
        }
        parts.extend(start.map(|start| start..range.end));
        parts
    }

    pub(crate) fn gaps(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        self.parts(range, false)
    }

    pub(crate) fn runs(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        self.parts(range, true)
    }

    /// Whether any of `range`, which is not empty, is covered.
    pub(crate) fn any_in(&self, range: &Range<usize>) -> bool {
        self.just_below(range.start + 1) != 0
            || self.points.range(range.start + 1..range.end).next().is_some()
    }

    pub(crate) fn add(&mut self, range: Range<usize>) {
        self.covered += self.gaps(&range).iter().map(Range::len).sum::<usize>();
        self.cut_at_ends(&range);
        self.points.range_mut(range.clone()).for_each(|(_, count)| *count += 1);
        self.join_at_ends(&range);
    }

    /// Undoes an `add` of the same range, and returns the parts that nothing covers any longer.
    pub(crate) fn remove(&mut self, range: Range<usize>) -> Vec<Range<usize>> {
        self.cut_at_ends(&range);
        self.points.range_mut(range.clone()).for_each(|(_, count)| *count -= 1);
        self.join_at_ends(&range);
        let uncovered = self.gaps(&range);
        self.covered -= uncovered.iter().map(Range::len).sum::<usize>();
        uncovered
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

    use super::Coverage;

    proptest! {
        #[test]
        fn agrees_with_a_count_for_each_address(
            regions in prop::collection::vec((0..24usize, 1..8usize), 1..24),
        ) {
            let (mut counts, mut model) = (Coverage::default(), [0; 32]);
            for &(start, len) in &regions {
                let gaps = Vec::from_iter(counts.gaps(&(start..start + len)).into_iter().flatten());
                prop_assert_eq!(gaps, Vec::from_iter((start..start + len).filter(|&at| model[at] == 0)));
                let runs = Vec::from_iter(counts.runs(&(start..start + len)).into_iter().flatten());
                prop_assert_eq!(runs, Vec::from_iter((start..start + len).filter(|&at| model[at] > 0)));
                let is_any_covered = model[start..start + len].iter().any(|&count| count > 0);
                prop_assert_eq!(counts.any_in(&(start..start + len)), is_any_covered);
                counts.add(start..start + len);
                model[start..start + len].iter_mut().for_each(|count| *count += 1);
            }
            for &(start, len) in &regions {
                let uncovered = Vec::from_iter(counts.remove(start..start + len).into_iter().flatten());
                model[start..start + len].iter_mut().for_each(|count| *count -= 1);
                let expected: Vec<_> = (start..start + len).filter(|&at| model[at] == 0).collect();
                prop_assert_eq!(uncovered, expected);
            }
            prop_assert!(counts.points.is_empty() && counts.covered() == 0);
        }
    }
}
