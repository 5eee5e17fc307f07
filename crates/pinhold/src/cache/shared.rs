//! A cache without its registrar's type, and its hits.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};

use super::entries::{Entries, Exit};
use crate::domain::{self, Need, RawHold, Region, Scan, Slot, Slots, Tenant};
use crate::memory::per_thread::{Current, RowView, ThreadTable};
use crate::sys::sync::Padded;
use crate::witness::{Monitor, Probe, Tracker, Witness};
use crate::{Access, Error, Result};

pub(super) const OWNED: usize = 0;
pub(super) const TRACKED: usize = 1;
pub(super) const WATCHED: usize = 2;

/// Hits by witness. Relaxed statistics.
pub(super) type Hits = [AtomicU64; 3];

/// All that one thread needs for a hit, in a line of its own.
#[repr(C, align(128))]
struct Local {
    /// The slot that the thread used last, which is most likely free again. Only it uses this.
    slot: Cell<&'static Slot>,
    /// The scopes whose regions serve: the domain's at `OWNED`, and the cache's at `TRACKED`.
    scopes: [u64; 2],
    hits: Hits,
    slots: &'static Slots,
}

impl Local {
    #[inline(always)]
    fn count(&self, witness: usize) {
        // Only this thread writes it, so it needs no atomic addition.
        self.hits[witness].store(self.hits[witness].load(Relaxed) + 1, Relaxed);
    }

    #[inline(always)]
    fn hit(
        &self,
        region: &'static Region,
        range: &Range<usize>,
        access: Access,
    ) -> Attempt<RawHold> {
        let slot = Some(self.slot.get()).filter(|slot| slot.target().is_null()).ok_or(None)?;
        let held = RawHold::hit(region, slot, range, access)?;
        // The highest bit tells a cache's number from a domain's, so neither kind needs a branch.
        let scope = held.scope();
        let witness = (scope >> 63) as usize;
        if scope != self.scopes[witness] {
            return Err(Some(held));
        }
        self.count(witness);
        Ok(held)
    }
}

/// The two tables that a hit starts from. Each handle has a copy, which spares it a load for each.
pub(super) struct Shortcut {
    locals: RowView<Local>,
    table: domain::TableView,
}

impl Shortcut {
    /// The hot path. It writes only the calling thread's slot and counter.
    ///
    /// # Safety
    ///
    /// The [`Shared`] that it came from lives.
    #[inline(always)]
    pub(super) unsafe fn hit(&self, range: &Range<usize>, access: Access) -> Attempt<RawHold> {
        // SAFETY: that keeps both tables, and the records.
        let (local, region) = unsafe {
            (self.locals.get(Current::get()).ok_or(None)?.as_ref(), self.table.only(range))
        };
        local.hit(region.ok_or(None)?, range, access)
    }
}

/// A hit, or else a hold that does not serve, which is only to be dropped.
pub(super) type Attempt<T> = Result<T, Option<T>>;

/// Relaxed statistics of the slow paths.
#[derive(Default)]
pub(super) struct Counts {
    /// Of threads that have no `Local`.
    hits: Hits,
    pub(super) misses: AtomicU64,
    /// By `Exit`.
    pub(super) exits: [AtomicU64; 3],
    /// By `NoWitness`.
    pub(super) unwitnessed: [AtomicU64; 4],
    pub(super) full: AtomicU64,
    pub(super) regions: AtomicUsize,
    pub(super) bytes: AtomicUsize,
}

#[repr(C, align(128))] // The fields that hits read come first, away from the `Arc`'s counts.
pub(super) struct Shared {
    locals: ThreadTable<Local>,
    pub(super) domain: Arc<domain::DomainCore>,
    pub(super) id: u64,
    pub(super) max_regions: usize,
    pub(super) max_bytes: usize,
    /// How far the monitor's log has been swept.
    pub(super) watched_swept: Arc<AtomicU64>,
    pub(super) counts: Padded<Counts>,
    pub(super) entries: Mutex<Entries>,
    /// Signalled when a flight or a batch ends.
    pub(super) changed: Condvar,
}

impl Shared {
    pub(super) fn new(
        domain: &Arc<domain::DomainCore>,
        max_regions: usize,
        max_bytes: usize,
    ) -> Result<Self> {
        // Domains count up from 1, so the two kinds of number never meet.
        static NEXT_ID: AtomicU64 = AtomicU64::new(1 << 63);
        let mut entries = Entries::default();
        entries.tracked_swept = Tracker::get().map_or(0, |tracker| tracker.log.head());
        let watched_swept = Monitor::running().map_or(0, |monitor| monitor.reports.log.head());
        Ok(Self {
            locals: ThreadTable::new().map_err(|error| Error::no_memory("a cache", &error))?,
            domain: domain.clone(),
            // Relaxed: it only has to be unique.
            id: NEXT_ID.fetch_add(1, Relaxed),
            max_regions,
            max_bytes,
            watched_swept: Arc::new(watched_swept.into()),
            counts: Padded::default(),
            entries: Mutex::new(entries),
            changed: Condvar::new(),
        })
    }

    #[inline(always)]
    fn local(&self) -> Option<&Local> {
        // SAFETY: records live until `self` is dropped.
        self.locals.get(Current::get()).map(|local| unsafe { local.as_ref() })
    }

    fn local_or_new(&self) -> Option<&Local> {
        self.local().or_else(|| {
            // A thread that has slots has an index.
            let slots = Slots::of_this_thread()?;
            let scopes = [self.domain.id, self.id];
            let slot = Cell::new(slots.free()?);
            let local = Local { slot, scopes, hits: Hits::default(), slots };
            self.locals.set(Current::get(), NonNull::from(Box::leak(Box::new(local))));
            self.local()
        })
    }

    pub(super) fn shortcut(&self) -> Shortcut {
        Shortcut { locals: self.locals.view(), table: self.domain.table.view() }
    }

    /// All that the hot path leaves, starting with the hits for which it only lacks the room: the
    /// thread's last slot is taken, or the table has a chain to follow.
    ///
    /// # Safety
    ///
    /// As for `get_slow`.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn get_second(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<RawHold> {
        let hit = || {
            let (local, range) = (self.local()?, start.addr()..start.addr().checked_add(len)?);
            local.slot.set(local.slots.free()?);
            local.hit(self.domain.table.first_covering(&range)?, &range, access).ok()
        };
        // SAFETY: the caller keeps the same contract.
        hit().map_or_else(|| unsafe { self.get_slow(start, len, access) }, Ok)
    }

    /// Every other hit: watched and remote ones, and the first after eviction has looked.
    pub(super) fn find(
        &self,
        range: &Range<usize>,
        access: Access,
        probe: &mut Probe,
    ) -> Option<RawHold> {
        let witness = |held: &RawHold| match held.cached().map(|cached| &cached.witness) {
            None => OWNED,
            Some(Witness::Tracked(_)) => TRACKED,
            Some(Witness::Watched(_)) => WATCHED,
        };
        let held = self.domain.find(range, |held| {
            [self.id, self.domain.id].contains(&held.scope())
                // Memory that has become tracked is worth one miss, for fast hits from then on.
                && (witness(held) != WATCHED || Tracker::seal(range).is_none())
                && held.serves(range, access, probe)
        })?;
        match self.local_or_new() {
            Some(local) => local.count(witness(&held)),
            None => drop(self.counts.hits[witness(&held)].fetch_add(1, Relaxed)),
        }
        Some(held)
    }

    pub(super) fn hits(&self, witness: usize) -> u64 {
        // SAFETY: records live until `self` is dropped, and this touches only their atomics.
        let locals = self.locals.iter().map(|local| unsafe { &(*local.as_ptr()).hits });
        locals.chain([&self.counts.hits]).map(|hits| hits[witness].load(Relaxed)).sum()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: each came from a box, and nobody else has the cache any more.
        self.locals.iter().for_each(|local| drop(unsafe { Box::from_raw(local.as_ptr()) }));
    }
}

// What fails to deregister in these is logged and counted by the domain.
impl Tenant for Shared {
    fn give_up(&self, need: &Need<'_>) -> usize {
        let device = &self.domain.device;
        if !device.can_help(need) {
            return 0;
        }
        loop {
            let mut locked = self.lock();
            locked.sweep();
            let short = need.bytes.saturating_sub(locked.leaving_bytes());
            let enough = short == 0 || locked.evict(short);
            let (freed, refunds) = (locked.leaving_bytes(), device.budget.refunds());
            if !enough && device.is_room_awaited() {
                // Letting go of an entry tells nobody. Once it is retired, its last hold ends it.
                locked.remove_all(Exit::Evicted, |_| true);
            }
            let _ = locked.finish_all();
            // If all that left is still held, the caller would take that for the end of the room.
            if freed == 0 || device.budget.refunds() != refunds {
                return freed;
            }
        }
    }

    fn vacate(&self, domain: u64, pages: &Range<usize>) {
        if domain == self.domain.id {
            let (mut locked, scan) = (self.lock(), Scan::now());
            locked.remove_in(pages, Exit::Replaced, |entry| entry.seems_idle(2, &scan));
            let _ = locked.finish_all();
        }
    }

    fn tidy(&self) {
        if let Some(monitor) = Monitor::running() {
            // An `munmap` that has returned may not be in the log yet.
            monitor.settle();
        }
        let mut locked = self.lock();
        locked.sweep();
        let _ = locked.finish_all();
    }
}
