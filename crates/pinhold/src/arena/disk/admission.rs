//! Which values of the disk get a copy in memory.
//!
//! A shuffled epoch reads each value once, so admitting every miss would evict values just before
//! their use. A value is admitted only if its *reuse distance* is short enough for memory to have
//! kept it, or while memory seems to have room. All of this is hints, which races cannot harm.

use super::annex::Traffic;
use super::catalog::CatalogRow;
use super::tier::Tier;

/// So many ticks pass during as many lookups as memory has values.
const TICKS: u64 = 8;
/// A value that was used at most this many ticks ago is admitted.
const RECENT: u64 = 5;
/// After an eviction, the first credit is this share of the arena.
const FIRST_PROBE: usize = 256;

impl Tier {
    fn traffic(&self) -> &Traffic {
        &self.catalog().annex.header.traffic
    }

    /// Readies a new arena, whose memory takes every value until it is full.
    pub(super) fn open_credit(&self) {
        self.traffic().credit.set(u64::MAX);
        // Rows that were never stamped then count as old.
        self.traffic().tick.set(RECENT + 1);
    }

    /// Counts a read or a put of `len` bytes, and says whether memory should take the value.
    pub(super) fn admits(&self, row: CatalogRow<'_>, len: usize, is_read: bool) -> bool {
        let (traffic, segment) = (self.traffic(), &self.memory.member().segment);
        let count = if is_read { &traffic.reads } else { &traffic.puts }.bump();
        // The lookups are counted in the lanes, so this reads one lane for each use on average.
        if count.is_multiple_of(segment.used_lanes().len().max(1) as u64) {
            self.keep_time();
        }
        let now = traffic.tick.get();
        let is_recent = row.stamp(now, is_read) <= RECENT && is_read;
        self.spends_credit(len as u64, now) || is_recent
    }

    fn keep_time(&self) {
        let (traffic, counters) = (self.traffic(), self.memory.counters());
        let uses = counters.hits().wrapping_add(counters.misses()).wrapping_add(traffic.puts.get());
        let (last, period) = (traffic.ticked_at.get(), (counters.keys() as u64 / TICKS).max(1));
        // Another client may have counted later than this one, and ticked sooner.
        let ticks = uses.saturating_sub(last) / period;
        if ticks > 0 && traffic.ticked_at.replace(last, last + ticks * period) {
            traffic.tick.add(ticks.min(TICKS) as i64);
            // Memory's own clock moves only with what it stores, which may be nothing.
            self.memory.member().segment.header().reader.clock.bump();
        }
    }

    /// Memory does not count its free bytes, so this probes for them as TCP's slow start does. An
    /// eviction cancels the credit, and each period without one gives twice the last credit.
    fn spends_credit(&self, len: u64, now: u64) -> bool {
        let (traffic, segment) = (self.traffic(), &self.memory.member().segment);
        let evictions = segment.header().writer.evictions.get();
        if traffic.evictions.get() != evictions {
            traffic.evictions.set(evictions);
            traffic.credit.set(0);
            traffic.probe.set((segment.geometry.size / FIRST_PROBE) as u64);
            traffic.credited_at.set(now);
        } else if now.wrapping_sub(traffic.credited_at.get()) >= TICKS {
            traffic.credit.raise(traffic.probe.get());
            traffic.probe.set(traffic.probe.get().saturating_mul(2));
            traffic.credited_at.set(now);
        }
        traffic.credit.get().checked_sub(len).map(|left| traffic.credit.set(left)).is_some()
    }

    /// Notes that a removal has freed memory.
    pub(super) fn refund(&self, len: usize) {
        let credit = &self.traffic().credit;
        credit.set(credit.get().saturating_add(len as u64));
    }
}
