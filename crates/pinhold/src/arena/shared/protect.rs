//! Finding a free word for a hazard, at a cost that does not grow with the number of views.
//!
//! A thread tries its lane, the spare hazards that it cleared last, and the listed holes. Then it
//! searches by next fit among the groups that are not marked as full.

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::client::Client;
use super::hazard::hazard_word;
use super::lock::Patience;
use super::segment::Segment;
use crate::arena::format::{Lane, Word};
use crate::{Error, ErrorKind, Result};

/// How many of the spare hazards that it cleared a thread remembers. That is a usual batch.
const REMEMBERED: usize = 256;
/// After a thorough search in vain, a thread makes no other for this long for each spare hazard and
/// each other client. That is a few times what reading the one and asking about the other take.
const PAUSE_PER_HAZARD: Duration = Duration::from_nanos(8);
const PAUSE_PER_CLIENT: Duration = Duration::from_micros(20);

/// Where one thread expects free spare hazards. Others may have taken them.
pub(crate) struct SpareCursor {
    /// The index of the one that it took last.
    last: Cell<usize>,
    /// A stack of the indexes of those that it has cleared.
    cleared: [Cell<u32>; REMEMBERED],
    depth: Cell<usize>,
    /// Until then, the thread takes the marks' word for it that the table is full.
    pause_ends: Cell<Option<Instant>>,
}

impl SpareCursor {
    pub(crate) fn at(index: usize) -> Self {
        let cleared = [const { Cell::new(0) }; REMEMBERED];
        Self { last: Cell::new(index), cleared, depth: Cell::new(0), pause_ends: Cell::new(None) }
    }

    #[inline(always)]
    pub(crate) fn remember(&self, index: usize) {
        if let Some(place) = self.cleared.get(self.depth.get()) {
            place.set(index as u32);
            self.depth.set(self.depth.get() + 1);
        }
    }

    /// Writes `word` into a free one of `granted` that is at hand, and returns its index.
    #[inline(always)]
    fn fill_at_hand(&self, granted: &[Word], word: u64) -> Option<usize> {
        let fills = |index: &usize| granted.get(*index).is_some_and(|hazard| hazard.fill(word));
        while let Some(top) = self.depth.get().checked_sub(1) {
            self.depth.set(top);
            if let found @ Some(_) =
                Some(self.cleared[top % REMEMBERED].get() as usize).filter(fills)
            {
                return found;
            }
        }
        // A lookup that gave no view has cleared the last one again.
        [self.last.get(), self.last.get() + 1].into_iter().find(fills)
    }
}

impl Segment {
    /// Writes `word` into a free spare hazard.
    fn take_spare(&self, word: u64, cursor: &SpareCursor) -> Option<&Word> {
        // Scans must cover a hazard before it is taken, or its reader's burial could miss it.
        let granted = &self.spare_hazards()[..self.granted()];
        let index = cursor.fill_at_hand(granted, word).or_else(|| self.search(word, cursor))?;
        // The reach may have been shortened meanwhile.
        self.extend_reach(index + 1);
        cursor.last.set(index);
        Some(&self.spare_hazards()[index])
    }

    /// Fills a hole, or else a hazard by next fit. It extends the reach if that has none free.
    #[inline(never)]
    fn search(&self, word: u64, cursor: &SpareCursor) -> Option<usize> {
        let mut holes = self.full_groups().take_holes();
        let fills =
            |&index: &usize| index < self.granted() && self.spare_hazards()[index].fill(word);
        holes.find(fills).or_else(|| self.next_fit(word, cursor))
    }

    fn next_fit(&self, word: u64, cursor: &SpareCursor) -> Option<usize> {
        let mut start = cursor.last.get();
        loop {
            let granted = self.granted();
            start %= granted.max(1);
            let found = [start..granted, 0..start]
                .into_iter()
                .find_map(|indexes| self.fill_among(indexes, granted, word));
            if found.is_some() || granted == self.spare_hazards().len() {
                return found;
            }
            self.grant_more(granted);
            start = granted;
        }
    }

    /// Fills a hazard in a group that has one of `indexes`, and marks the groups that are full.
    fn fill_among(&self, mut indexes: Range<usize>, granted: usize, word: u64) -> Option<usize> {
        let groups = self.full_groups();
        let fill = |part: Range<usize>| {
            let hazards = &self.spare_hazards()[part.start..part.end.min(granted)];
            hazards.iter().position(|hazard| hazard.fill(word)).map(|step| part.start + step)
        };
        loop {
            let start = groups.first_unmarked(indexes.clone())?;
            let group = groups.group_of(start);
            if let found @ Some(_) = fill(start..group.end) {
                return found;
            }
            // The group is read after it is marked, since a hazard that was cleared before that
            // found no mark to remove.
            if group.end <= granted {
                groups.mark(start);
                if let found @ Some(_) = fill(group.clone()) {
                    groups.unmark(start);
                    return found;
                }
            }
            indexes.start = group.end;
        }
    }
}

impl<'a> Client<'a> {
    /// Publishes a hazard on `line`, in `lane` if that has room and else in the spare table.
    #[inline(always)]
    pub(crate) fn protect(
        self,
        line: u64,
        lane: Option<&'a Lane>,
        cursor: &SpareCursor,
    ) -> Result<&'a Word> {
        let word = hazard_word(self.id, line);
        let own = lane.and_then(|lane| lane.hazards.iter().find(|hazard| hazard.fill(word)));
        let hazard = own.or_else(|| self.segment.take_spare(word, cursor));
        hazard.map_or_else(|| self.protect_thoroughly(word, cursor), Ok)
    }

    /// Buries the dead to get their hazards, and then searches the whole table.
    #[cold]
    fn protect_thoroughly(self, word: u64, cursor: &SpareCursor) -> Result<&'a Word> {
        if cursor.pause_ends.get().is_none_or(|end| Instant::now() >= end) {
            // If the census is busy, the search may still find a hazard under a wrong mark.
            _ = self.bury_dead(Patience::Brief);
            self.full_groups().unmark_all();
            if let Some(hazard) = self.segment.take_spare(word, cursor) {
                return Ok(hazard);
            }
            let others = self.used_seats().len().saturating_sub(1) as u32;
            let pause = PAUSE_PER_HAZARD * self.geometry.hazards as u32 + PAUSE_PER_CLIENT * others;
            cursor.pause_ends.set(Some(Instant::now() + pause));
        }
        let message = format!(
            "cannot read from the arena: its clients have all the {} views that it takes. Drop \
             some, or create the arena with a larger `max_views`.",
            self.geometry.hazards
        );
        Err(Error::new(ErrorKind::Exhausted, message))
    }
}
