//! A cache's statistics, and what to do about them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::snapshot::snapshot;
use crate::witness::NoWitness;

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
    /// By `NoWitness`.
    pub(super) unwitnessed: [AtomicU64; 4],
    pub(super) full: AtomicU64,
    pub(super) regions: AtomicUsize,
    pub(super) bytes: AtomicUsize,
}

snapshot! {
    /// A cache's statistics. Each request that succeeds is one hit, one miss or one uncached use.
    pub struct CacheStats {
        /// Hits on memory of a pool, an arena or an explicit registration.
        owned_hits: u64,
        /// Hits on tracked memory.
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
const FULL: &str = "The cache had no room, so requests were registered for one use. Raise its \
    limits or the budget, or hold fewer registrations at once.";

pub(super) fn advice_for(why: NoWitness) -> &'static str {
    match why {
        NoWitness::NotPrivate => {
            "Shared, file and PROT_NONE mappings are registered for each use, since nothing \
             reports their end. Declare them with `TrackedRange`, or register them with the domain."
        }
        NoWitness::NoUserfaultfd => {
            "This process has no userfaultfd, so untracked memory is registered for each use. Use \
             `TrackingAllocator` or `TrackedRange`, or allow the call; `pinhold doctor` says how."
        }
        NoWitness::WatchRefused => {
            "A mapping was not watched, because another userfaultfd has it or the process is near \
             half of vm.max_map_count, so it is registered for each use. Use `TrackingAllocator` \
             or `TrackedRange`."
        }
        NoWitness::Unsettled => {
            "Other threads kept unmapping watched memory, so requests were registered for one use. \
             Tracked memory is not affected: use `TrackingAllocator` or `TrackedRange`."
        }
    }
}

impl CacheStats {
    pub(super) fn of(
        counts: &CacheCounts,
        [owned_hits, tracked_hits, watched_hits]: [u64; 3],
    ) -> Self {
        let unwitnessed = |why: NoWitness| counts.unwitnessed[why as usize].load(Relaxed);
        let exits = |why: Exit| counts.exits[why as usize].load(Relaxed);
        Self {
            owned_hits,
            tracked_hits,
            watched_hits,
            misses: counts.misses.load(Relaxed),
            uncached_not_private: unwitnessed(NoWitness::NotPrivate),
            uncached_no_userfaultfd: unwitnessed(NoWitness::NoUserfaultfd),
            uncached_watch_refused: unwitnessed(NoWitness::WatchRefused),
            uncached_unsettled: unwitnessed(NoWitness::Unsettled),
            uncached_full: counts.full.load(Relaxed),
            evictions: exits(Exit::Evicted),
            invalidations: exits(Exit::Invalidated),
            replacements: exits(Exit::Replaced),
            regions: counts.regions.load(Relaxed),
            pinned_bytes: counts.bytes.load(Relaxed),
        }
    }

    /// All hits.
    pub fn hits(&self) -> u64 {
        self.owned_hits + self.tracked_hits + self.watched_hits
    }

    fn uncached_by_cause(&self) -> [(u64, &'static str); 5] {
        [
            (self.uncached_not_private, advice_for(NoWitness::NotPrivate)),
            (self.uncached_no_userfaultfd, advice_for(NoWitness::NoUserfaultfd)),
            (self.uncached_watch_refused, advice_for(NoWitness::WatchRefused)),
            (self.uncached_unsettled, advice_for(NoWitness::Unsettled)),
            (self.uncached_full, FULL),
        ]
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
