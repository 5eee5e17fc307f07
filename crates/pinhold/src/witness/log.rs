//! A ring of the address ranges whose memory has ended.
//!
//! Writers never wait, and each reader keeps its own position. A reader that falls a whole ring
//! behind, or meets an entry that is still being written, is told that it cannot know.

use std::ops::Range;

use super::ranges::ADDRESS_LIMIT;
use crate::memory::overlap;
use crate::runtime::background::Doorbell;
use crate::sys::sync::atomic::AtomicU64;
use crate::sys::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const LEN: u64 = if cfg!(loom) { 2 } else { 4096 };
const GRAIN_BITS: u32 = 12;
const LAP_BITS: u32 = 27;

/// Rung after an event is added to any log.
pub(crate) static ENDINGS: Doorbell = Doorbell::new();

/// All zeroes is an empty log.
#[repr(C)]
pub(crate) struct Log {
    head: AtomicU64,
    /// The start and the end of each range. Relaxed: each word also has the number of its lap,
    /// so a reader can tell a stale word by itself.
    entries: [[AtomicU64; 2]; LEN as usize],
}

fn lap(position: u64) -> u64 {
    (position / LEN + 1) % (1 << LAP_BITS)
}

impl Log {
    pub(super) fn new() -> Self {
        Self { head: AtomicU64::new(0), entries: std::array::from_fn(|_| Default::default()) }
    }

    /// The position of the next event.
    pub(crate) fn head(&self) -> u64 {
        // Acquire: pairs with both ways to push.
        self.head.load(Acquire)
    }

    fn write(&self, position: u64, range: Range<usize>) {
        let grains = [range.start >> GRAIN_BITS, range.end.div_ceil(1 << GRAIN_BITS)];
        for (word, grain) in self.entries[(position % LEN) as usize].iter().zip(grains) {
            let grain = grain.min(ADDRESS_LIMIT >> GRAIN_BITS) as u64;
            word.store(grain << LAP_BITS | lap(position), Relaxed);
        }
    }

    /// Adds an event, from any thread.
    pub(super) fn push(&self, range: Range<usize>) {
        // Release: a reader that sees this position also sees the seal that was broken before.
        self.write(self.head.fetch_add(1, Release), range);
    }

    /// Adds an event to a log that has only one writer. Readers then never meet a half-written one.
    pub(super) fn push_alone(&self, range: Range<usize>) {
        // Relaxed: only this thread changes it.
        let position = self.head.load(Relaxed);
        self.write(position, range);
        // Release: publishes the entry.
        self.head.store(position + 1, Release);
    }

    /// The event at a position below the head, in whole 4 KiB. `None` means that it is lost, so any
    /// memory may have ended.
    pub(crate) fn get(&self, position: u64) -> Option<Range<usize>> {
        let [start, end] = self.entries[(position % LEN) as usize].each_ref().map(|word| {
            let word = word.load(Relaxed);
            (word % (1 << LAP_BITS) == lap(position))
                .then_some((word >> LAP_BITS << GRAIN_BITS) as usize)
        });
        let lapped = self.head() - position > LEN;
        (!lapped).then_some(start?..end?)
    }

    /// Whether it is certain that no event from `position` on touches `range`.
    pub(super) fn spares(&self, range: &Range<usize>, position: u64) -> bool {
        let apart = |event: Range<usize>| !overlap(&event, range);
        (position..self.head()).all(|position| self.get(position).is_some_and(apart))
    }
}

/// How far a reader has swept a log: it has closed each of its regions that earlier events touch.
pub(crate) struct Swept(AtomicU64);

impl Swept {
    pub(crate) fn new(position: u64) -> Self {
        Self(AtomicU64::new(position))
    }

    /// Calls `sweep` with the position, and stores the one that it returns. Callers take turns.
    pub(crate) fn advance(&self, sweep: impl FnOnce(u64) -> u64) {
        // Relaxed: only this changes it. Release: publishes the closing of regions to `spares`.
        self.0.store(sweep(self.0.load(Relaxed)), Release);
    }

    /// Whether every event so far is swept. Then no region that is found open from now on is
    /// touched by one of them.
    pub(crate) fn has_all_of(&self, log: &Log) -> bool {
        self.spares(log, (&(0..usize::MAX), 0), || true)
    }

    /// Whether no event from `since` on touches a region of the reader's. Swept events are skipped,
    /// because `is_open` says what became of the region through them.
    pub(super) fn spares(
        &self,
        log: &Log,
        (range, since): (&Range<usize>, u64),
        is_open: impl FnOnce() -> bool,
    ) -> bool {
        // Acquire: pairs with `advance`.
        log.spares(range, since.max(self.0.load(Acquire))) && is_open()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_was_lapped_knows_it() {
        let log = Log::new();
        log.push(0x5010..0x6001);
        assert_eq!(log.get(0), Some(0x5000..0x7000));
        assert!(log.spares(&(0x7000..0x8000), 0) && !log.spares(&(0x6fff..0x8000), 0));
        (0..LEN).for_each(|_| log.push_alone(0x1000..0x2000));
        assert!(log.get(0).is_none() && !log.spares(&(0x7000..0x8000), 0));
        assert!(log.spares(&(0x7000..0x8000), 1));
    }
}
