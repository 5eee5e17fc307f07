//! A cache's statistics, and what to do about them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::metrics::Figure;
use crate::snapshot::snapshot;
use crate::witness::Uncached;

/// Why an entry leaves.
#[derive(Clone, Copy)]
pub(super) enum Exit {
    Evicted,
    Invalidated,
    /// A larger entry, or one with more rights, takes its place.
    Replaced,
}

/// The statistics of the slow paths. Relaxed: they guard no data.
#[derive(Default)]
pub(super) struct CacheCounts {
    pub(super) misses: AtomicU64,
    /// By `Exit`.
    pub(super) exits: [AtomicU64; 3],
    /// By `Uncached`.
    pub(super) uncached: [AtomicU64; 6],
    pub(super) regions: AtomicUsize,
    pub(super) bytes: AtomicUsize,
}

snapshot! {
    /// A cache's statistics. Each request that succeeds is one hit, one miss or one uncached use.
    pub struct CacheStats {
        /// Hits on memory of a pool, an arena or an explicit registration.
        owned_hits: u64,
        /// Hits on tracked memory, and on a GPU's.
        tracked_hits: u64,
        /// Hits on watched memory, which cost a system call each.
        watched_hits: u64,
        /// Requests that made a new entry.
        misses: u64,
        /// Uncached uses of memory that is shared, from a file, or mapped with `PROT_NONE`.
        uncached_not_private: u64,
        /// Uncached uses because this process has no userfaultfd.
        uncached_no_userfaultfd: u64,
        /// Uncached uses because the kernel would not watch the mapping, or mappings are scarce.
        uncached_watch_refused: u64,
        /// Uncached uses because other threads kept unmapping watched memory.
        uncached_unsettled: u64,
        /// Uncached uses because the limits left no room, a pool was waiting for budget, or the
        /// range was invalidated while it was being registered.
        uncached_full: u64,
        /// Uncached uses because caching was not allowed for CUDA.
        uncached_not_allowed: u64,
        /// Entries that left to make room, or in a flush.
        evictions: u64,
        /// Entries that left because their memory ended, or through `invalidate` or `revoke`.
        invalidations: u64,
        /// Entries that gave way to a larger one, or one with more rights.
        replacements: u64,
        /// The entries now.
        regions: usize,
        /// What they cost against the budget.
        pinned_bytes: usize,
    }
}

const WATCHED: &str = "Hits on untracked memory cost a system call each. Make `TrackingAllocator` \
    the global allocator, or declare the memory with `TrackedRange`; blocks under 4 KiB are best \
    copied into pool buffers.";

impl CacheStats {
    pub(super) fn of(
        counts: &CacheCounts,
        [owned_hits, tracked_hits, watched_hits]: [u64; 3],
    ) -> Self {
        let uncached = |why: Uncached| counts.uncached[why as usize].load(Relaxed);
        let exits = |why: Exit| counts.exits[why as usize].load(Relaxed);
        Self {
            owned_hits,
            tracked_hits,
            watched_hits,
            misses: counts.misses.load(Relaxed),
            uncached_not_private: uncached(Uncached::NotPrivate),
            uncached_no_userfaultfd: uncached(Uncached::NoUserfaultfd),
            uncached_watch_refused: uncached(Uncached::WatchRefused),
            uncached_unsettled: uncached(Uncached::Unsettled),
            uncached_full: uncached(Uncached::Full),
            uncached_not_allowed: uncached(Uncached::NotAllowed),
            evictions: exits(Exit::Evicted),
            invalidations: exits(Exit::Invalidated),
            replacements: exits(Exit::Replaced),
            regions: counts.regions.load(Relaxed),
            pinned_bytes: counts.bytes.load(Relaxed),
        }
    }

    /// What `pinhold top` shows.
    pub(super) fn figures(&self) -> Vec<Figure> {
        vec![
            ("hits", self.hits()),
            ("watched_hits", self.watched_hits),
            ("misses", self.misses),
            ("uncached", self.uncached()),
            ("evictions", self.evictions),
            ("invalidations", self.invalidations),
            ("regions", self.regions as u64),
            ("pinned_bytes", self.pinned_bytes as u64),
        ]
    }

    /// All hits.
    pub fn hits(&self) -> u64 {
        self.owned_hits + self.tracked_hits + self.watched_hits
    }

    fn uncached_by_cause(&self) -> [(u64, &'static str); 6] {
        let counts = [
            (self.uncached_not_private, Uncached::NotPrivate),
            (self.uncached_no_userfaultfd, Uncached::NoUserfaultfd),
            (self.uncached_watch_refused, Uncached::WatchRefused),
            (self.uncached_unsettled, Uncached::Unsettled),
            (self.uncached_full, Uncached::Full),
            (self.uncached_not_allowed, Uncached::NotAllowed),
        ];
        counts.map(|(count, why)| (count, why.advice()))
    }

    /// All requests that were registered for one use.
    pub fn uncached(&self) -> u64 {
        self.uncached_by_cause().iter().map(|(count, _)| count).sum()
    }

    /// How to avoid the slow path that requests have taken most often, if they have taken any.
    pub fn advice(&self) -> Option<&'static str> {
        let slow = self.uncached_by_cause().into_iter().chain([(self.watched_hits, WATCHED)]);
        slow.filter(|&(count, _)| count > 0).max().map(|(_, advice)| advice)
    }
}
