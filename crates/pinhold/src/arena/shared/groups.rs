//! A bitmap of the groups of spare hazards that are full, so that a search need not read them.
//!
//! A reader that finds a group full marks it. Whoever clears a hazard in a marked group lists it as
//! a *hole*, or removes the mark if that short list is full.
//!
//! All of this is hints. A mark hides a hazard that was cleared without that step, as the first
//! release does it, or in the moment of the marking. So all are removed before a view is refused.

use std::mem;
use std::ops::Range;

use super::segment::Segment;
use crate::arena::format::Word;

/// A group has at least 2 to the power of this many hazards.
const LEAST_BITS: u32 = 5;
const WORD_BITS: usize = u64::BITS as usize;

#[derive(Clone, Copy)]
pub(super) struct FullGroups<'a> {
    marks: &'a [Word],
    holes: &'a [Word],
    /// The binary logarithm of a group's length.
    shift: u32,
    hazards: usize,
}

impl Segment {
    #[inline(always)]
    pub(super) fn full_groups(&self) -> FullGroups<'_> {
        let (marks, hazards) = (&self.header().full_groups, self.geometry.hazards);
        let least_len = (hazards - 1) / (marks.len() * WORD_BITS);
        let shift = (least_len | 1 << (LEAST_BITS - 1)).ilog2() + 1;
        FullGroups { marks, holes: &self.header().holes, shift, hazards }
    }
}

impl<'a> FullGroups<'a> {
    /// The word and the bit of the group that has the hazard at `index`.
    #[inline(always)]
    fn mark_of(self, index: usize) -> (&'a Word, u64) {
        let group = index >> self.shift;
        (&self.marks[group / WORD_BITS % self.marks.len()], 1 << (group % WORD_BITS))
    }

    /// The indexes of the group that has the hazard at `index`.
    pub(super) fn group_of(self, index: usize) -> Range<usize> {
        let start = index >> self.shift << self.shift;
        start..self.hazards.min(start + (1 << self.shift))
    }

    pub(super) fn mark(self, index: usize) {
        let (word, bit) = self.mark_of(index);
        change(word, |marks| marks | bit);
    }

    pub(super) fn unmark(self, index: usize) {
        let (word, bit) = self.mark_of(index);
        change(word, |marks| marks & !bit);
    }

    /// Lets searches find a hazard that was just cleared. This writes only if its group is marked,
    /// so the hints of a table with room stay in the readers' caches.
    #[inline(always)]
    pub(super) fn reveal(self, index: usize) {
        #[inline(never)]
        fn reveal(groups: FullGroups<'_>, index: usize) {
            if !groups.holes.iter().any(|hole| hole.fill(index as u64 + 1)) {
                groups.unmark(index);
            }
        }
        let (word, bit) = self.mark_of(index);
        if word.get() & bit != 0 {
            reveal(self, index);
        }
    }

    /// Takes holes off the list, one by one. Their indexes are not checked.
    pub(super) fn take_holes(self) -> impl Iterator<Item = usize> {
        self.holes.iter().filter_map(|hole| {
            let listed = hole.get();
            (listed != 0 && hole.replace(listed, 0)).then(|| listed as usize - 1)
        })
    }

    pub(super) fn unmark_all(self) {
        let used = &self.marks[..=((self.hazards - 1) >> self.shift) / WORD_BITS];
        used.iter().filter(|word| word.get() != 0).for_each(|word| word.set(0));
    }

    /// The first of `indexes` whose group has no mark.
    pub(super) fn first_unmarked(self, indexes: Range<usize>) -> Option<usize> {
        let [start, end] = [indexes.start, indexes.end.checked_sub(1)?].map(|it| it >> self.shift);
        let mut earlier = !(u64::MAX << (start % WORD_BITS));
        let words = self.marks.get(start / WORD_BITS..=end / WORD_BITS)?;
        let (step, marks) = (words.iter().map(|word| word.get() | mem::take(&mut earlier)))
            .enumerate()
            .find(|&(_, marks)| marks != u64::MAX)?;
        let group = (start / WORD_BITS + step) * WORD_BITS + marks.trailing_ones() as usize;
        Some(indexes.start.max(group << self.shift)).filter(|index| indexes.contains(index))
    }
}

fn change(word: &Word, new: impl Fn(u64) -> u64) {
    let mut seen = word.get();
    while !word.replace(seen, new(seen)) {
        seen = word.get();
    }
}
