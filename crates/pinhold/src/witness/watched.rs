//! The mappings that were watched last, so that a further miss in one need not watch it again.
//!
//! Each was watched as a whole at some position in the monitor's log, so every later change to it
//! is logged from there on. A change that is not in the log yet may be overlooked here. That is
//! safe: it will be logged after the new entry's own position, and so end the entry.

use std::ops::Range;
use std::sync::Mutex;

use super::log::Log;
use crate::memory::overlap;
use crate::sys::sync::lock;

const REMEMBERED: usize = 32;

#[derive(Default)]
struct WatchedMapping {
    range: Range<usize>,
    /// No event before this position has touched the mapping since it was watched.
    intact_until: u64,
}

/// Most recently used first. Nothing is allocated under the lock.
#[derive(Default)]
pub(super) struct WatchedMappings(Mutex<[WatchedMapping; REMEMBERED]>);

impl WatchedMappings {
    /// Notes that all of `range` was watched at a moment after the log's head was `head`.
    pub(super) fn remember(&self, range: Range<usize>, head: u64) {
        let mut all = lock(&self.0);
        let same = all.iter().position(|it| overlap(&it.range, &range));
        let unused = || all.iter().position(|it| it.range.is_empty());
        let place = same.or_else(unused).unwrap_or(REMEMBERED - 1);
        all[place] = WatchedMapping { range, intact_until: head };
        all[..=place].rotate_right(1);
    }

    /// A mapping that has all of `wanted`, and that no event before the position `head` has touched.
    pub(super) fn around(
        &self,
        wanted: &Range<usize>,
        log: &Log,
        head: u64,
    ) -> Option<Range<usize>> {
        let mut all = lock(&self.0);
        let covers =
            |it: &WatchedMapping| it.range.start <= wanted.start && wanted.end <= it.range.end;
        let place = all.iter().position(covers)?;
        let mapping = &mut all[place];
        if !log.spares(&mapping.range, mapping.intact_until) {
            *mapping = WatchedMapping::default();
            return None;
        }
        mapping.intact_until = mapping.intact_until.max(head);
        all[..=place].rotate_right(1);
        Some(all[0].range.clone())
    }

    /// Forgets the mappings that overlap `range`, which may have changed with no event.
    pub(super) fn forget(&self, range: &Range<usize>) {
        let mut all = lock(&self.0);
        all.iter_mut().filter(|it| overlap(&it.range, range)).for_each(|it| it.range = 0..0);
    }
}
