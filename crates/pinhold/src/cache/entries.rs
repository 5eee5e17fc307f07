//! A cache's entries under its lock: their order, eviction, and sweeping out the dead.
//!
//! Hits never come here. The lock is never held across a call to the registrar: entries that leave
//! are collected in a [`Batch`], which deregisters them after the lock is released.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::flight::Flight;
use super::shared::Shared;
use crate::Result;
use crate::domain::{Cached, Scan, Share};
use crate::runtime::callback::Hush;
use crate::runtime::timed;
use crate::sys::sync::lock;
use crate::witness::{Log, Lost, Monitor, Tracker, Witness};

/// After a search through all entries, one request goes uncached for each this many. So a cache
/// that is full of held regions costs a request no more steps than this, however large it is.
const STEPS_PER_REQUEST: usize = 256;

#[derive(Default)]
pub(super) struct Entries {
    /// Oldest first. One that has had a hit goes to the back when eviction reaches it.
    order: BTreeMap<u64, Share>,
    pub(super) next_serial: u64,
    pub(super) bytes: usize,
    pub(super) flights: Vec<Flight>,
    /// How many there were when the process ran short of mappings, for as long as it is.
    pub(super) stopped_at: Option<usize>,
    /// The batches that are being deregistered, by serial.
    batches: Vec<u64>,
    /// How many requests that lack room are still to go without a search for it.
    rest: usize,
    /// How far the tracker's log has been swept.
    pub(super) tracked_swept: u64,
    /// Threads that wait for a flight or a batch to end.
    sleepers: usize,
}

/// Why an entry leaves.
#[derive(Clone, Copy)]
pub(super) enum Exit {
    Evicted,
    Invalidated,
    /// A larger one, or one with more rights, takes its place.
    Replaced,
}

pub(super) struct Locked<'a> {
    pub(super) shared: &'a Shared,
    pub(super) entries: MutexGuard<'a, Entries>,
    leaving: Vec<Share>,
}

pub(super) fn entry(share: &Share) -> &Cached {
    share.cached().expect("a cache lists only its own regions")
}

impl Shared {
    /// The lock must be released with [`Locked::finish`] or [`Locked::sleep`].
    pub(super) fn lock(&self) -> Locked<'_> {
        Locked { shared: self, entries: lock(&self.entries), leaving: Vec::new() }
    }
}

impl Locked<'_> {
    pub(super) fn len(&self) -> usize {
        self.entries.order.len()
    }

    pub(super) fn serial(&mut self) -> u64 {
        self.entries.next_serial += 1;
        self.entries.next_serial
    }

    fn move_to_back(&mut self, share: Share) {
        let place = self.serial();
        entry(&share).place.store(place, Relaxed);
        self.entries.order.insert(place, share);
    }

    fn publish_totals(&self) {
        self.shared.counts.regions.store(self.len(), Relaxed);
        self.shared.counts.bytes.store(self.entries.bytes, Relaxed);
    }

    pub(super) fn insert(&mut self, share: Share) {
        self.shared.domain.list(&share);
        self.entries.bytes += share.cost();
        self.move_to_back(share);
        self.publish_totals();
    }

    /// For an entry that is out of the order already.
    fn retire(&mut self, share: Share, why: Exit) {
        self.shared.domain.unlist(&share);
        self.entries.bytes -= share.cost();
        self.shared.counts.exits[why as usize].fetch_add(1, Relaxed);
        self.leaving.push(share);
        self.publish_totals();
    }

    /// This cache's entries that overlap `range`. The lock keeps them, so dropping these shares
    /// ends nothing.
    pub(super) fn overlapping(&self, range: &Range<usize>) -> Vec<Share> {
        if self.len() == 0 {
            return Vec::new();
        }
        let table = self.shared.domain.table.lock();
        let own = table.overlapping(range).into_iter().filter(|r| r.scope() == self.shared.id);
        own.filter_map(Share::try_new).collect()
    }

    /// Removes the entries that overlap `range`, and that `pick` picks.
    pub(super) fn remove_in(
        &mut self,
        range: &Range<usize>,
        why: Exit,
        pick: impl Fn(&Share) -> bool,
    ) {
        for found in self.overlapping(range).iter().filter(|found| pick(found)) {
            let share = self.entries.order.remove(&entry(found).place.load(Relaxed));
            self.retire(share.expect("an entry in the table is in the order"), why);
        }
    }

    pub(super) fn remove_all(&mut self, why: Exit, pick: impl Fn(&Share) -> bool) {
        let picked = self.entries.order.iter().filter(|(_, share)| pick(share));
        for place in picked.map(|(&place, _)| place).collect::<Vec<_>>() {
            let share = self.entries.order.remove(&place).expect("it was just seen");
            self.retire(share, why);
        }
    }

    /// Evicts as [`Locked::evict`] does, but nothing unless that frees all that is asked.
    pub(super) fn make_room(&mut self, regions: usize, bytes: usize) -> bool {
        if (regions, bytes) == (0, 0) {
            return true;
        }
        if regions > self.len() || bytes > self.entries.bytes {
            return false;
        }
        if self.entries.rest > 0 {
            self.entries.rest -= 1;
            return false;
        }
        let (scan, mut steps, mut idle, mut idle_bytes) = (Scan::now(), 0, 0, 0);
        let enough = self.entries.order.values().any(|share| {
            steps += 1;
            if share.seems_idle(1, &scan) {
                (idle, idle_bytes) = (idle + 1, idle_bytes + share.cost());
            }
            idle >= regions && idle_bytes >= bytes
        });
        // A search that fails, or that finds its room only at the very end, would repeat itself.
        if steps == self.len() {
            self.entries.rest = self.len() / STEPS_PER_REQUEST;
        }
        enough && self.evict_idle(regions, bytes, &scan)
    }

    /// Evicts idle entries, least recently used first, until `bytes` are freed. Returns whether
    /// they were.
    pub(super) fn evict(&mut self, bytes: usize) -> bool {
        let scan = Scan::now();
        self.entries.order.values().any(|share| share.seems_idle(1, &scan))
            && self.evict_idle(0, bytes, &scan)
    }

    /// A hold that `scan` has missed costs nothing but the entry: a held region stays valid.
    fn evict_idle(&mut self, regions: usize, bytes: usize, scan: &Scan) -> bool {
        let (len, total) = (self.len(), self.entries.bytes);
        let freed = |this: &Self, more| {
            len - this.len() >= regions.max(more) && total - this.entries.bytes >= bytes
        };
        // Retiring takes a barrier, which a large cache shares among several entries.
        let batch = (len / 64).min(32);
        // The second lap ignores the marks, which hits may be setting as fast as we clear them.
        for step in 0..2 * len {
            if freed(self, if step < len { batch } else { 0 }) {
                break;
            }
            let Some((_, share)) = self.entries.order.pop_first() else { break };
            if share.state.take_recent() && step < len || !share.seems_idle(1, scan) {
                self.move_to_back(share);
            } else {
                self.retire(share, Exit::Evicted);
            }
        }
        freed(self, 0)
    }

    /// Removes the entries that `is_dead` for an event of the log from `from` on, and returns the
    /// head. It gets the event's position, or `None` if events were lost.
    fn sweep_log(
        &mut self,
        log: &Log,
        from: u64,
        is_dead: impl Fn(&Witness, Option<u64>) -> bool,
    ) -> u64 {
        let head = log.head();
        for position in from..head {
            let dead_at = |position| {
                let is_dead = &is_dead;
                move |share: &Share| is_dead(&entry(share).witness, position)
            };
            match log.get(position) {
                _ if self.len() == 0 => break,
                Ok(range) => self.remove_in(&range, Exit::Invalidated, dead_at(Some(position))),
                Err(Lost) => {
                    self.remove_all(Exit::Invalidated, dead_at(None));
                    break;
                }
            }
        }
        head
    }

    /// Removes the entries whose memory has ended. Hits have refused them since it did.
    pub(super) fn sweep(&mut self) {
        if let Some(tracker) = Tracker::get() {
            let broken = |witness: &Witness, _| match witness {
                Witness::Tracked(seal) => !seal.is_intact(),
                Witness::Watched(_) => false,
            };
            self.entries.tracked_swept =
                self.sweep_log(&tracker.log, self.entries.tracked_swept, broken);
        }
        if let Some(monitor) = Monitor::running() {
            let older = |witness: &Witness, position: Option<u64>| match witness {
                Witness::Watched(watch) => position.is_none_or(|at| watch.since <= at),
                Witness::Tracked(_) => false,
            };
            let swept = &self.shared.watched_swept;
            // Relaxed: it changes only under this lock. Release: see `Watch::is_intact`.
            let head = self.sweep_log(&monitor.reports.log, swept.load(Relaxed), older);
            swept.store(head, Release);
        }
    }

    /// The cost of the entries that have left under this lock.
    pub(super) fn leaving_bytes(&self) -> usize {
        self.leaving.iter().map(|share| share.cost()).sum()
    }

    pub(super) fn wake_sleepers(&self) {
        if self.entries.sleepers > 0 {
            self.shared.changed.notify_all();
        }
    }

    /// Releases the lock, and waits while `busy`. No entry may have left under it. It fails if the
    /// other thread's call to the registrar does not end.
    pub(super) fn sleep(mut self, busy: impl Fn(&Entries) -> bool) -> Result<()> {
        debug_assert!(self.leaving.is_empty());
        let Shared { changed, domain, .. } = self.shared;
        self.entries.sleepers += 1;
        let patience = domain.device.budget.patience();
        let (mut entries, has_ended) = timed::wait_while(changed, self.entries, patience, busy);
        entries.sleepers -= 1;
        if has_ended { Ok(()) } else { Err(domain.device.stuck()) }
    }

    /// Releases the lock, and deregisters the entries that have left. Those that are held follow
    /// with their last hold. The error is the first reason why one is still registered.
    pub(super) fn finish(mut self) -> Result<()> {
        let (shared, leaving) = (self.shared, mem::take(&mut self.leaving));
        if leaving.is_empty() {
            return Ok(());
        }
        let batch = self.serial();
        self.entries.batches.push(batch);
        drop(self);
        let _hush = Hush::new();
        let _batch = Batch(shared, batch);
        Share::retire(leaving)
    }

    /// The same, and also waits for the batches that other threads began earlier, unless the
    /// caller is a registrar that those may be waiting for.
    pub(super) fn finish_all(self) -> Result<()> {
        let (shared, serial) = (self.shared, self.entries.next_serial);
        let wait = !self.entries.batches.is_empty() && shared.domain.device.may_wait();
        let result = self.finish();
        if wait {
            shared.lock().sleep(|entries| entries.batches.iter().any(|&batch| batch <= serial))?;
        }
        result
    }
}

/// Entries that are being deregistered.
struct Batch<'a>(&'a Shared, u64);

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let mut locked = self.0.lock();
        locked.entries.batches.retain(|&batch| batch != self.1);
        locked.wake_sleepers();
    }
}
