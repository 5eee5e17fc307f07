//! Hazard pointers. A *hazard* is a word for each view, which names the reader and the line that it
//! reads. Unlike the usual ones, hazards lie in shared memory, and a burial clears a dead reader's.
//!
//! A reader publishes a hazard and then checks that its target is still reachable. Whoever frees
//! makes the target unreachable, passes a fence, and then scans the hazards. So one sees the other.

use super::segment::{Segment, first};
use crate::arena::format::{ClientId, LANE_HAZARDS, LINE, LINE_BITS, Word};
use crate::runtime::barrier;

/// Added to the line of a frozen block. A lookup may briefly protect a line that has stopped being
/// an entry, and that hazard must not keep the block's last view from freeing it.
pub(crate) const FROZEN: u64 = 1 << LINE_BITS;

/// The word of a hazard. It is never 0, because line 0 is the header.
#[inline(always)]
pub(crate) fn hazard_word(reader: ClientId, line: u64) -> u64 {
    line << ClientId::SEAT_BITS | reader.seat() as u64
}

pub(crate) fn hazard_line(word: u64) -> u64 {
    word >> ClientId::SEAT_BITS
}

/// The reader's seat.
pub(crate) fn hazard_seat(word: u64) -> usize {
    ClientId(word).seat()
}

/// A hazard that is cleared on drop, unless a view takes it over.
pub(crate) struct Trial<'a>(pub(crate) &'a Word);

impl Drop for Trial<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.set(0);
    }
}

/// The result of a scan: the lines that had a hazard at some moment during it.
pub(crate) enum Protected {
    /// The lines, sorted.
    Lines(Vec<u64>),
    /// Two bits for each line of the arena, where the lines are too many to sort.
    Bitmap(Vec<u64>),
    /// Some client protects everything, until its burial.
    Everything,
    /// Forks kept spoiling the scan.
    Unknown,
}

/// The word and the mask of a line in [`Protected::Bitmap`].
fn bit_of(line: u64) -> (usize, u64) {
    let bit = (line & !FROZEN) << 1 | u64::from(line & FROZEN != 0);
    (bit as usize / 64, 1 << (bit % 64))
}

impl Protected {
    /// The result for some `lines` of an arena of `size` bytes.
    fn of(mut lines: Vec<u64>, size: usize) -> Self {
        let words = size / LINE / 32;
        if lines.len() < words / 8 {
            lines.sort_unstable();
            return Self::Lines(lines);
        }
        let mut bitmap = vec![0; words];
        // A line beyond the arena comes from a damaged hazard, and protects nothing.
        for (word, mask) in lines.into_iter().map(bit_of).filter(|&(word, _)| word < words) {
            bitmap[word] |= mask;
        }
        Self::Bitmap(bitmap)
    }

    pub(crate) fn contains(&self, line: u64) -> bool {
        match self {
            Self::Lines(lines) => lines.binary_search(&line).is_ok(),
            Self::Bitmap(bitmap) => {
                let (word, mask) = bit_of(line);
                bitmap.get(word).is_some_and(|word| word & mask != 0)
            }
            Self::Everything | Self::Unknown => true,
        }
    }

    /// Whether any of the lines is an entry's, and not a frozen block's.
    pub(crate) fn has_entries(&self) -> bool {
        match self {
            Self::Lines(lines) => lines.iter().any(|line| line & FROZEN == 0),
            // The even bits are the entries'.
            Self::Bitmap(bitmap) => bitmap.iter().any(|word| word & 0x5555_5555_5555_5555 != 0),
            Self::Everything | Self::Unknown => true,
        }
    }
}

impl Segment {
    /// Every hazard that is set, with its word.
    pub(crate) fn hazards(&self) -> impl Iterator<Item = (&Word, u64)> {
        self.hazards_within(self.reach())
    }

    fn hazards_within(&self, reach: u64) -> impl Iterator<Item = (&Word, u64)> {
        let spare = first(self.spare_hazards(), reach);
        let all = self.used_lanes().iter().flat_map(|lane| &lane.hazards).chain(spare);
        all.map(|hazard| (hazard, hazard.get())).filter(|&(_, word)| word != 0)
    }

    pub(crate) fn hazards_of(&self, id: ClientId) -> impl Iterator<Item = (&Word, u64)> {
        self.hazards().filter(move |&(_, word)| hazard_seat(word) == id.seat())
    }

    /// Clears a hazard. If it is in the spare table, this returns its index there.
    #[inline(always)]
    pub(crate) fn clear_hazard(&self, hazard: &Word) -> Option<usize> {
        hazard.set(0);
        // The lanes lie before the spare table.
        let start = self.address(self.tables.hazards).addr();
        let index = std::ptr::from_ref(hazard).addr().checked_sub(start)? / size_of::<Word>();
        self.full_groups().reveal(index);
        Some(index)
    }

    pub(crate) fn clear_hazards_of(&self, seat: usize) {
        let hazards = self.hazards_within(self.furthest_reach());
        hazards
            .filter(|&(_, word)| hazard_seat(word) == seat)
            .for_each(|(hazard, _)| _ = self.clear_hazard(hazard));
    }

    /// Roughly how many words a scan reads.
    pub(crate) fn scan_len(&self) -> usize {
        self.used_lanes().len() * LANE_HAZARDS + self.used_seats().len() + self.reach() as usize
    }

    /// Scans the hazards. The result is valid for whatever was unreachable before this call.
    pub(crate) fn protected(&self) -> Protected {
        self.protected_among(|_| true)
    }

    /// Scans the hazards for some `lines`. Other hazards cost it little more than empty words do.
    pub(crate) fn protected_of(&self, lines: impl IntoIterator<Item = u64>) -> Protected {
        let mut lines = Vec::from_iter(lines);
        lines.sort_unstable();
        // A Bloom filter with one hash, in which at most one bit in 64 is set.
        let mut filter = vec![0u64; lines.len().next_power_of_two()];
        let shift = u64::BITS - (64 * filter.len()).ilog2();
        let bit = |line: u64| (line.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> shift) as usize;
        lines.iter().for_each(|&line| filter[bit(line) / 64] |= 1 << (bit(line) % 64));
        self.protected_among(|&line| {
            filter[bit(line) / 64] >> (bit(line) % 64) & 1 != 0
                && lines.binary_search(&line).is_ok()
        })
    }

    /// Scans the hazards, and keeps only the lines that are `wanted`.
    pub(crate) fn protected_among(&self, wanted: impl Fn(&u64) -> bool) -> Protected {
        // The fence orders the caller's unlinking, which is a plain store, before the scan.
        barrier::full();
        let copies = &self.header().hazards.copies;
        // A scan could pass the place of a forked child's copy before that is made, and reach the
        // parent's hazard after it is cleared. `copies` changes between the two, as in a seqlock.
        for _ in 0..64 {
            let before = copies.get();
            let mut lines = Vec::new();
            // `for_each` makes a tight loop of each part of the chain, which `collect` does not.
            let all = self.hazards().map(|(_, word)| hazard_line(word));
            all.filter(&wanted).for_each(|line| lines.push(line));
            if self.used_seats().iter().any(|seat| seat.protects_all.get() != 0) {
                return Protected::Everything;
            }
            if copies.get() == before {
                return Protected::of(lines, self.geometry.size);
            }
        }
        Protected::Unknown
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_bitmap_has_the_same_lines_as_a_list() {
        let lines = Vec::from_iter((1..100).map(|it| it * 163 + it % 2 * FROZEN));
        let [bitmap, list] = [1 << 20, 1 << 30].map(|size| Protected::of(lines.clone(), size));
        assert!(matches!((&bitmap, &list), (Protected::Bitmap(_), Protected::Lines(_))));
        for line in (0..20_000).flat_map(|line| [line, line | FROZEN]) {
            assert_eq!([bitmap.contains(line), list.contains(line)], [lines.contains(&line); 2]);
        }
        assert!(bitmap.has_entries() && list.has_entries());
        let frozen = Vec::from_iter(lines.iter().map(|line| line | FROZEN));
        for size in [1 << 20, 1 << 30] {
            assert!(!Protected::of(frozen.clone(), size).has_entries());
        }
    }
}
