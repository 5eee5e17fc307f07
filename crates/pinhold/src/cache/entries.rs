//! A cache's entries under its lock: their order, eviction, and sweeping out the dead.
//!
//! Hits never come here. The lock is never held across a call to the registrar: entries that leave
//! are collected in a batch, which deregisters them after the lock is released.

use std::mem;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use super::flight::Flight;
use super::pieces::Pieces;
use super::stats::{CacheCounts, Exit};
use crate::Result;
use crate::domain::{DomainCore, Need, Region, Share, Tenant};
use crate::memory::hazard::Scan;
use crate::memory::recency::Clock;
use crate::runtime::callback::Hush;
use crate::runtime::timed::TimedCondvar;
use crate::sys::sync::lock;
use crate::witness::{Log, Monitor, Swept, Tracker, Witness};

/// After a search through all n entries, the next n / 256 requests that lack room go uncached. So a
/// cache that is full of held regions costs a request this many steps on average, at any size.
const STEPS_PER_REQUEST: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) struct CacheSettings {
    pub(super) max_regions: usize,
    pub(super) max_bytes: usize,
    pub(super) whole_blocks: bool,
    pub(super) whole_blocks_remote: bool,
}

impl Default for CacheSettings {
    fn default() -> Self {
        let (max_regions, max_bytes) = (usize::MAX, usize::MAX);
        Self { max_regions, max_bytes, whole_blocks: false, whole_blocks_remote: false }
    }
}

pub(super) struct Entries {
    pub(super) domain: Arc<DomainCore>,
    /// The scope of the entries' regions, which no other cache or domain has.
    pub(super) scope: u64,
    pub(super) settings: CacheSettings,
    /// How far the monitor's log has been swept.
    pub(super) watched_swept: Arc<Swept>,
    pub(super) counts: CacheCounts,
    list: Mutex<EntryList>,
    /// Signalled when a flight or a batch ends.
    pub(super) changed: TimedCondvar,
}

#[derive(Default)]
pub(super) struct EntryList {
    pub(super) clock: Clock<Share>,
    pub(super) pieces: Pieces,
    next_serial: u64,
    pub(super) flights: Vec<Flight>,
    /// While the process is short of mappings, the number of entries when that began.
    pub(super) stopped_at: Option<usize>,
    /// The batches that are being deregistered, by serial.
    batches: Vec<u64>,
    /// How many more requests that lack room go uncached before the next search for room.
    rest: usize,
    /// How far the tracker's log has been swept.
    tracked_swept: u64,
}

pub(super) struct LockedEntries<'a> {
    pub(super) entries: &'a Entries,
    pub(super) list: MutexGuard<'a, EntryList>,
    leaving: Vec<Share>,
}

impl Entries {
    pub(super) fn new(domain: &Arc<DomainCore>, settings: CacheSettings) -> Self {
        // Domains count up from 1, so the two kinds of scope never meet. Relaxed: it is only unique.
        static NEXT_SCOPE: AtomicU64 = AtomicU64::new(1 << 63);
        let tracked_swept = Tracker::get().map_or(0, |tracker| tracker.log.head());
        let watched_swept = Monitor::running().map_or(0, |monitor| monitor.reports.log.head());
        Self {
            domain: domain.clone(),
            scope: NEXT_SCOPE.fetch_add(1, Relaxed),
            settings,
            watched_swept: Arc::new(Swept::new(watched_swept)),
            counts: CacheCounts::default(),
            list: Mutex::new(EntryList { tracked_swept, ..EntryList::default() }),
            changed: TimedCondvar::default(),
        }
    }

    /// Whether a region that is listed is one of these entries.
    fn owns(&self, region: &Region) -> bool {
        region.scope() == self.scope
    }

    /// The lock must be released with [`LockedEntries::finish`] or [`LockedEntries::sleep`].
    pub(super) fn lock(&self) -> LockedEntries<'_> {
        LockedEntries { entries: self, list: lock(&self.list), leaving: Vec::new() }
    }

    /// Takes the lock, and removes the entries whose memory has ended.
    pub(super) fn swept(&self) -> LockedEntries<'_> {
        let mut locked = self.lock();
        locked.sweep();
        locked
    }

    pub(super) fn flush(&self) {
        let mut locked = self.swept();
        locked.spoil_flights_in(&(0..usize::MAX));
        locked.remove_all(Exit::Evicted, |_| true);
        locked.finish_all();
    }
}

/// No log has the ends of device memory, so a sweep does not find such an entry.
pub(super) fn is_freed_on_gpu(entry: &Share) -> bool {
    matches!(entry.witness(), Some(Witness::Gpu(allocations)) if !allocations.are_intact())
}

impl Tenant for Entries {
    fn give_up(&self, need: &Need<'_>) -> usize {
        self.domain.device.give_up_by(need, || {
            let mut locked = self.swept();
            let short = need.bytes.saturating_sub(locked.leaving_bytes());
            let scan = Scan::now();
            let any_idle = || locked.list.clock.iter().any(|share| share.seems_idle(1, &scan));
            let enough = short == 0 || any_idle() && locked.evict(0, short, &scan);
            let freed = locked.leaving_bytes();
            if !enough && self.domain.device.is_room_awaited() {
                // Dropping a hold wakes no waiter, but a retired region ends with its last hold.
                locked.remove_all(Exit::Evicted, |_| true);
            }
            locked.finish_all();
            freed
        })
    }

    fn vacate(&self, domain: u64, pages: &Range<usize>) {
        if domain == self.domain.id {
            let (mut locked, scan) = (self.lock(), Scan::now());
            locked.remove_in(pages, Exit::Replaced, |entry| entry.seems_idle(2, &scan));
            locked.finish_all();
        }
    }

    fn tidy(&self) {
        // An `munmap` that has returned may not be in the log yet.
        Monitor::running().map(Monitor::settle);
        let mut locked = self.swept();
        if self.domain.device.limits.gpu.is_some() {
            locked.remove_all(Exit::Invalidated, is_freed_on_gpu);
        }
        locked.finish_all();
    }
}

impl LockedEntries<'_> {
    pub(super) fn len(&self) -> usize {
        self.list.clock.len()
    }

    pub(super) fn serial(&mut self) -> u64 {
        self.list.next_serial += 1;
        self.list.next_serial
    }

    fn publish_totals(&self) {
        self.entries.counts.regions.store(self.len(), Relaxed);
        self.entries.counts.bytes.store(self.list.clock.bytes(), Relaxed);
    }

    pub(super) fn insert(&mut self, share: Share) {
        self.entries.domain.list(&share);
        self.list.pieces.add(&share);
        self.list.clock.push(share);
        self.publish_totals();
    }

    /// Takes entries that have left the clock out of the table.
    fn retire(&mut self, shares: impl IntoIterator<Item = Share>, why: Exit) {
        let before = self.leaving.len();
        for share in shares {
            self.entries.domain.unlist(&share);
            self.list.pieces.remove(&share);
            self.leaving.push(share);
        }
        let left = self.leaving.len() - before;
        self.entries.counts.exits[why as usize].fetch_add(left as u64, Relaxed);
        self.publish_totals();
    }

    pub(super) fn spoil_flights_in(&mut self, range: &Range<usize>) {
        self.list.flights.iter_mut().for_each(|flight| flight.spoil_if_in(range));
    }

    /// This cache's entries that overlap `range`, but for the exact ones. The lock keeps them, so
    /// dropping these shares ends nothing.
    pub(super) fn overlapping(&self, range: &Range<usize>) -> Vec<Share> {
        if self.len() == 0 {
            return Vec::new();
        }
        let table = self.entries.domain.table.lock();
        let own = table.overlapping(range).into_iter().filter(|it| self.entries.owns(it));
        own.filter_map(Share::try_new).collect()
    }

    /// Removes the entries that overlap `range`, and that `pick` picks.
    pub(super) fn remove_in(
        &mut self,
        range: &Range<usize>,
        why: Exit,
        pick: impl Fn(&Share) -> bool,
    ) {
        let exact = self.entries.domain.exact.overlapping(range, |it| self.entries.owns(it));
        let found = exact.into_iter().filter_map(Share::try_new).chain(self.overlapping(range));
        self.remove(found.filter(pick), why);
    }

    /// Removes the entries that `pick` picks among those that `new` may make needless. Any number of
    /// exact entries may overlap it, so they are searched only where one could be picked.
    pub(super) fn replace(&mut self, new: &Share, pick: impl Fn(&Share) -> bool) {
        let (entries, range) = (self.entries, new.range());
        if new.is_exact() {
            let same = entries.domain.exact.at(&range, new.access(), |it| entries.owns(it));
            self.remove(same.into_iter().filter_map(Share::try_new).filter(pick), Exit::Replaced);
        } else if new.access().is_remote() {
            self.remove_in(&range, Exit::Replaced, pick);
        } else {
            self.remove(self.overlapping(&range).into_iter().filter(pick), Exit::Replaced);
        }
    }

    fn remove(&mut self, found: impl Iterator<Item = Share>, why: Exit) {
        for found in found {
            let share = self.list.clock.remove(&found).expect("a listed entry is in the clock");
            self.retire([share], why);
        }
    }

    fn remove_all(&mut self, why: Exit, pick: impl Fn(&Share) -> bool) {
        let picked = self.list.clock.remove_if(pick);
        self.retire(picked, why);
    }

    /// Evicts as [`Self::evict`] does, but nothing unless that frees all that is asked.
    pub(super) fn make_room(&mut self, regions: usize, bytes: usize) -> bool {
        if (regions, bytes) == (0, 0) {
            return true;
        }
        if regions > self.len() || bytes > self.list.clock.bytes() {
            return false;
        }
        if self.list.rest > 0 {
            self.list.rest -= 1;
            return false;
        }
        let (scan, mut steps, mut idle, mut idle_bytes) = (Scan::now(), 0, 0, 0);
        let enough = self.list.clock.iter().any(|share| {
            steps += 1;
            if share.seems_idle(1, &scan) {
                (idle, idle_bytes) = (idle + 1, idle_bytes + share.cost());
            }
            idle >= regions && idle_bytes >= bytes
        });
        // The next search would be as long, whether or not this one found room at the very end.
        if steps == self.len() {
            self.list.rest = self.len() / STEPS_PER_REQUEST;
        }
        enough && self.evict(regions, bytes, &scan)
    }

    /// Evicts idle entries, least recently used first, and returns whether that freed all that is
    /// asked. If `scan` has missed a hold, only the entry is lost: a held region stays valid.
    fn evict(&mut self, regions: usize, bytes: usize, scan: &Scan) -> bool {
        let (len, total) = (self.len(), self.list.clock.bytes());
        // Retiring takes a barrier, which a large cache shares among several entries.
        let batch = (len / 64).min(32);
        let evicted = self.list.clock.evict((regions, bytes), batch, |it| it.seems_idle(1, scan));
        self.retire(evicted, Exit::Evicted);
        len - self.len() >= regions && total - self.list.clock.bytes() >= bytes
    }

    /// Removes the entries that an event from `from` on touches and that `is_dead` picks. That gets
    /// the event's position, or `None` if events were lost. Returns the log's head.
    fn sweep_log(
        &mut self,
        log: &Log,
        from: u64,
        is_dead: impl Fn(&Witness, Option<u64>) -> bool,
    ) -> u64 {
        let head = log.head();
        let dead = |share: &Share, at| share.witness().is_some_and(|it| is_dead(it, at));
        for position in from..head {
            if self.len() == 0 {
                break;
            }
            let Some(range) = log.get(position) else {
                self.remove_all(Exit::Invalidated, |it| dead(it, None));
                break;
            };
            self.remove_in(&range, Exit::Invalidated, |it| dead(it, Some(position)));
        }
        head
    }

    /// Removes the entries whose memory has ended. Hits have refused them since it did.
    pub(super) fn sweep(&mut self) {
        if let Some(tracker) = Tracker::get() {
            let broken =
                |it: &Witness, _| matches!(it, Witness::Tracked(seal) if !seal.is_intact());
            self.list.tracked_swept = self.sweep_log(&tracker.log, self.list.tracked_swept, broken);
        }
        if let Some(monitor) = Monitor::running() {
            let older = |witness: &Witness, position: Option<u64>| match witness {
                Witness::Watched { since, .. } => position.is_none_or(|at| *since <= at),
                Witness::Tracked(_) | Witness::Gpu(_) => false,
            };
            let swept = &self.entries.watched_swept;
            swept.advance(|from| self.sweep_log(&monitor.reports.log, from, older));
        }
    }

    /// The cost of the entries that have left under this lock.
    fn leaving_bytes(&self) -> usize {
        self.leaving.iter().map(|share| share.cost()).sum()
    }

    /// Releases the lock, and waits while `busy`. No entry may have left under it. It fails if the
    /// other thread's call to the registrar does not end.
    pub(super) fn sleep(self, busy: impl Fn(&EntryList) -> bool) -> Result<()> {
        debug_assert!(self.leaving.is_empty(), "entries that left are deregistered first");
        let Entries { changed, domain, .. } = self.entries;
        let ended = changed.wait_while(self.list, domain.device.budget.patience(), busy);
        ended.map(drop).ok_or_else(|| domain.device.stuck())
    }

    /// Releases the lock, and deregisters the entries that have left. Those that are held end with
    /// their last hold. The domain logs and counts a failure, which is no fault of the caller.
    pub(super) fn finish(self) {
        self.finish_after(|| ());
    }

    /// The same. If any entry has left, it first calls `prepare` outside the lock, and returns true.
    pub(super) fn finish_after(mut self, prepare: impl FnOnce()) -> bool {
        let (entries, leaving) = (self.entries, mem::take(&mut self.leaving));
        let any = !leaving.is_empty();
        if any {
            let batch = self.serial();
            self.list.batches.push(batch);
            drop(self);
            prepare();
            let _hush = Hush::new();
            let _ = Share::retire(leaving);
            let mut list = lock(&entries.list);
            list.batches.retain(|&other| other != batch);
            entries.changed.wake(Condvar::notify_all);
        }
        any
    }

    /// The same, and also waits for the batches that other threads began earlier, unless the
    /// caller is a registrar that those may be waiting for.
    pub(super) fn finish_all(self) {
        let (entries, serial) = (self.entries, self.list.next_serial);
        let wait = !self.list.batches.is_empty() && entries.domain.device.may_wait();
        self.finish();
        if wait {
            let _ = entries.lock().sleep(|list| list.batches.iter().any(|&batch| batch <= serial));
        }
    }
}
