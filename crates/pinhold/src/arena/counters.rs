//! The counts that an arena keeps as it goes, which a monitor can read as often as it likes.

use super::opened::Arena;
use super::shared::Segment;
use crate::snapshot::snapshot;

snapshot! {
    /// The running counts of an arena, over all processes.
    pub struct ArenaCounters {
        /// How many keys have a value.
        keys: usize,
        /// How many times `get` has found a value.
        hits: u64,
        /// How many times `get` has found none.
        misses: u64,
        /// How many values were evicted. In an arena with a disk, that is from the disk.
        evictions: u64,
    }
}

impl Arena {
    /// Reads the running counts, with no lock and no system call. Its time does not depend on the
    /// keys or the size: it reads one cache line for each thread cache that was ever used, and an
    /// arena has at most 4,096 of those.
    ///
    /// Each count includes every call that has returned. If a writer is stopped or killed in the
    /// middle of a change, `keys` and `evictions` may lack that change.
    pub fn counters(&self) -> ArenaCounters {
        ArenaCounters::of(&self.member().segment, self.disk.as_ref().map(|disk| disk.counts()))
    }
}

impl ArenaCounters {
    /// `on_disk` has the keys and the evictions of the arena's disk.
    pub(super) fn of(segment: &Segment, on_disk: Option<(usize, u64)>) -> Self {
        let (header, lanes) = (segment.header(), segment.used_lanes());
        let (mut hits, mut misses) = (0u64, 0u64);
        for lookups in lanes.iter().map(|lane| &lane.lookups).chain([&header.lookups]) {
            hits = hits.wrapping_add(lookups.hits.get());
            misses = misses.wrapping_add(lookups.misses.get());
        }
        let in_memory = || (header.writer.entries.get() as usize, header.writer.evictions.get());
        let (keys, evictions) = on_disk.unwrap_or_else(in_memory);
        Self { keys, hits, misses, evictions }
    }
}
