//! A pool's statistics. They are added up when asked for, so the hot path counts nothing.

use std::sync::atomic::Ordering::Relaxed;

use super::stock::Stock;
use crate::metrics::Figure;
use crate::snapshot::snapshot;

snapshot! {
    /// The statistics of one size class, over all NUMA nodes.
    pub struct ClassStats {
        /// The capacity of its buffers.
        size: usize,
        /// Buffers of its slabs that are out.
        used: usize,
        /// Buffers that are registered and free, in threads' stacks or shared.
        free: usize,
        /// The most that were out at once. With several threads it is an upper bound, which
        /// includes what was idle in other threads' stacks at the time.
        peak: usize,
        /// Requests so far that got a temporary registration.
        temporary: u64,
        /// Temporary buffers that are out.
        temporary_used: usize,
        /// Requests so far that ended without a buffer.
        failures: u64,
        /// The capacity of all its buffers that are out, the temporary ones included.
        used_bytes: usize,
        /// Requests that are waiting now, on threads and in tasks.
        waiters: usize,
    }
}

snapshot! {
    /// A pool's statistics. They are exact while no thread gets or puts, and close otherwise.
    pub struct PoolStats {
        // The last class is for oversize requests.
        [classes: Vec<ClassStats>,]
        /// The pool's slabs, with one for each temporary buffer.
        slabs: usize,
        /// What the slabs cost against the budget.
        pinned_bytes: usize,
        /// The bytes that are mapped for huge pages. The kernel grants transparent ones if it can.
        huge_bytes: usize,
        /// The bytes that should be on a NUMA node, but which the kernel refused to bind.
        unbound_bytes: usize,
    }
}

impl PoolStats {
    // Relaxed: the counts are only statistics.
    pub(super) fn of(stock: &Stock) -> Self {
        let classes = stock.classes.iter().enumerate().map(|(index, class)| {
            let total = class.total.load(Relaxed);
            let free = total.min(stock.in_depots(index) + stock.in_stacks(index));
            ClassStats {
                size: class.size,
                used: total - free,
                free,
                peak: class.peak.load(Relaxed),
                temporary: class.temporary.load(Relaxed),
                temporary_used: class.temporary_used.load(Relaxed),
                failures: class.failures.load(Relaxed),
                used_bytes: (total - free) * class.size + class.temporary_bytes.load(Relaxed),
                waiters: class.waiters.load(Relaxed),
            }
        });
        Self {
            classes: classes.collect(),
            slabs: stock.totals.count.load(Relaxed),
            pinned_bytes: stock.account.pinned(),
            huge_bytes: stock.totals.huge_bytes.load(Relaxed),
            unbound_bytes: stock.totals.unbound_bytes.load(Relaxed),
        }
    }

    /// What `pinhold top` shows.
    pub(super) fn figures_of(stock: &Stock) -> Vec<Figure> {
        let now = Self::of(stock);
        let sum = |field: fn(&ClassStats) -> u64| now.classes.iter().map(field).sum();
        vec![
            ("used_buffers", sum(|class| (class.used + class.temporary_used) as u64)),
            ("used_bytes", now.used_bytes() as u64),
            ("free_buffers", sum(|class| class.free as u64)),
            ("pinned_bytes", now.pinned_bytes as u64),
            ("budget_bytes", stock.device().budget.limit() as u64),
            ("slabs", now.slabs as u64),
            ("waiters", now.waiters() as u64),
            ("temporary", sum(ClassStats::temporary)),
            ("failures", sum(ClassStats::failures)),
        ]
    }

    /// The capacity of all buffers that are out, the temporary and oversize ones included.
    pub fn used_bytes(&self) -> usize {
        self.classes.iter().map(ClassStats::used_bytes).sum()
    }

    /// The requests that are waiting now, the oversize ones included.
    pub fn waiters(&self) -> usize {
        self.classes.iter().map(ClassStats::waiters).sum()
    }

    /// The size classes, smallest first.
    pub fn classes(&self) -> &[ClassStats] {
        &self.classes[..self.classes.len() - 1]
    }

    /// The class that serves `len` bytes. Above the largest class, it is one of size 0 that counts
    /// the temporary buffers, the waiters and the failures of all such requests.
    pub fn class_for(&self, len: usize) -> &ClassStats {
        &self.classes[self.classes().partition_point(|class| class.size < len)]
    }
}
