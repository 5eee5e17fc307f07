//! A disk's statistics, which are read from the annex with no lock.

use super::catalog::Catalog;
use super::log::STRIDE;
use crate::arena::backing::DiskStats;

impl Catalog<'_> {
    /// The keys and the evictions.
    pub(super) fn counts(&self) -> (usize, u64) {
        let log = &self.annex.header.log;
        (log.keys.get() as usize, log.evictions.get())
    }

    pub(super) fn stats(&self, (uses_io_uring, uses_direct_io): (bool, bool)) -> DiskStats {
        let (log, traffic) = (&self.annex.header.log, &self.annex.header.traffic);
        let active = self.annex.slots.get((log.active.get() as usize).wrapping_sub(1));
        let end = active.map_or(0, |about| about.end.get() as usize);
        let padding = if end < STRIDE { 0 } else { STRIDE - end % STRIDE };
        DiskStats {
            size: self.settings.size,
            capacity: self.settings.capacity(),
            used_bytes: log.used().saturating_add(padding).min(self.settings.size),
            live_bytes: log.live.get() as usize,
            keys: log.keys.get() as usize,
            max_keys: self.max_keys(),
            catalog_bytes: self.bytes(),
            keys_in_memory: self.segment.header().writer.entries.get() as usize,
            reads: traffic.reads.get(),
            written_bytes: log.written.get(),
            damaged: traffic.damaged.get(),
            uses_io_uring,
            uses_direct_io,
        }
    }
}
