//! Hits, which take no lock and never call the registrar.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::domain::{AddressTableView, DomainCore, ExactView, RawHold, Region};
use crate::memory::hazard::{HazardPointer, HazardRecord};
use crate::memory::per_thread::{Current, Row, ThreadTable};
use crate::sys::out_of_line;
use crate::sys::sync::Padded;
use crate::witness::{Probe, Witness};
use crate::{Access, Error, Result};

const OWNED: usize = 0;
const TRACKED: usize = 1;
const WATCHED: usize = 2;

#[inline]
fn witness(held: &RawHold) -> usize {
    match held.witness() {
        None => OWNED,
        Some(Witness::Tracked(_) | Witness::Gpu(_)) => TRACKED,
        Some(Witness::Watched { .. }) => WATCHED,
    }
}

/// Hits by witness. Relaxed: they are statistics.
type HitCounts = [AtomicU64; 3];

/// All that one thread needs for a hit, in a line of its own.
#[repr(C, align(128))]
struct HitRecord {
    /// The hazard pointer that the thread used last, which is most likely free again.
    hazard: Cell<&'static HazardPointer>,
    /// The scopes whose regions serve: the domain's at `OWNED`, and the cache's at `TRACKED`.
    scopes: [u64; 2],
    hits: HitCounts,
    /// The domain's exact regions, as of the thread's last remote request that left the hot path.
    exact: Cell<ExactView>,
    hazards: &'static HazardRecord,
}

impl HitRecord {
    #[inline(always)]
    fn count(&self, witness: usize) {
        // Only this thread writes the counter, so it needs no atomic addition.
        self.hits[witness].store(self.hits[witness].load(Relaxed) + 1, Relaxed);
    }

    /// The exact region that seems to be for a remote request.
    #[inline(always)]
    fn exact(&self, range: &Range<usize>, access: Access) -> Option<&'static Region> {
        // SAFETY: the record's `HitPath` keeps the domain.
        access.is_remote().then(|| unsafe { self.exact.get().first(range, access) })?
    }

    /// Serves a hit, if `hold` keeps a region through the hazard pointer that it is given.
    #[inline(always)]
    fn hit(
        &self,
        hold: impl FnOnce(&'static HazardPointer) -> Result<RawHold, RawHold>,
    ) -> Attempt<RawHold> {
        let hazard =
            Some(self.hazard.get()).filter(|hazard| hazard.target().is_null()).ok_or(None)?;
        let held = hold(hazard)?;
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
#[derive(Clone, Copy)]
pub(super) struct Shortcut {
    records: NonNull<Row<HitRecord>>,
    table: AddressTableView,
}

// SAFETY: it stands for shared references to atomics.
unsafe impl Send for Shortcut {}
// SAFETY: as above.
unsafe impl Sync for Shortcut {}

impl Shortcut {
    /// The hot path. It writes only the calling thread's hazard pointer and counter.
    ///
    /// # Safety
    ///
    /// The [`HitPath`] that it came from lives.
    #[inline(always)]
    pub(super) unsafe fn hit(&self, range: &Range<usize>, access: Access) -> Attempt<RawHold> {
        // SAFETY: the `HitPath` keeps the records and their table.
        let record = unsafe { self.records.as_ref().get(Current::get()).ok_or(None)?.as_ref() };
        if let Some(region) = record.exact(range, access) {
            return record.hit(|hazard| RawHold::hit_exact(region, hazard, range, access));
        }
        if access.is_remote() {
            out_of_line();
        }
        // SAFETY: the `HitPath` keeps the table.
        let region = unsafe { self.table.only(range) }.ok_or(None)?;
        record.hit(|hazard| RawHold::hit(region, hazard, range, access))
    }
}

/// A hit, or else a hold that does not serve, which is only to be dropped.
pub(super) type Attempt<T> = Result<T, Option<T>>;

/// What a cache's hits need.
#[repr(align(128))] // Hits read it, so it must not share a line with an `Arc`'s counts.
pub(super) struct HitPath {
    records: ThreadTable<HitRecord>,
    domain: Arc<DomainCore>,
    /// The scope of the cache's entries.
    scope: u64,
    /// The hits of threads that have no record.
    other_hits: Padded<HitCounts>,
}

impl HitPath {
    pub(super) fn new(domain: &Arc<DomainCore>, scope: u64) -> Result<Self> {
        let records = ThreadTable::new().map_err(|error| Error::no_memory("a cache", &error))?;
        Ok(Self { records, domain: domain.clone(), scope, other_hits: Padded::default() })
    }

    #[inline(always)]
    fn record(&self) -> Option<&HitRecord> {
        // SAFETY: records live until `self` is dropped.
        self.records.get(Current::get()).map(|record| unsafe { record.as_ref() })
    }

    fn record_or_new(&self) -> Option<&HitRecord> {
        self.record().or_else(|| {
            // A thread that has hazard pointers has an index.
            let hazards = HazardRecord::of_this_thread()?;
            let scopes = [self.domain.id, self.scope];
            let hazard = Cell::new(hazards.free()?);
            let exact = Cell::new(self.domain.exact.view());
            let record = HitRecord { hazard, scopes, hits: HitCounts::default(), exact, hazards };
            self.records.set(Current::get(), NonNull::from(Box::leak(Box::new(record))));
            self.record()
        })
    }

    pub(super) fn shortcut(&self) -> Shortcut {
        Shortcut { records: NonNull::from(&*self.records), table: self.domain.table.view() }
    }

    /// The hits that the hot path leaves only because the thread's last hazard pointer is taken, a
    /// table has grown or has a chain to follow, or the region's reference bit must be set. They
    /// do not read the region's body, which would cost two more waits for main memory.
    pub(super) fn try_again(&self, range: &Range<usize>, access: Access) -> Option<RawHold> {
        let record = self.record()?;
        record.hazard.set(record.hazards.free()?);
        if access.is_remote() {
            record.exact.set(self.domain.exact.view());
        }
        if let Some(region) = record.exact(range, access) {
            RawHold::mark(region, record.hazards);
            return record.hit(|hazard| RawHold::hit_exact(region, hazard, range, access)).ok();
        }
        let region = self.domain.table.first_covering(range)?;
        RawHold::mark(region, record.hazards);
        record.hit(|hazard| RawHold::hit(region, hazard, range, access)).ok()
    }

    /// A local hit of any kind, for a call whose probe was clear, and that has since seen every
    /// event in the monitor's log swept. So a watched entry that is still live has its memory.
    #[inline(always)]
    pub(super) fn hit_after_sweep(&self, range: &Range<usize>, access: Access) -> Option<RawHold> {
        let record = self.record()?;
        // SAFETY: `self` keeps the table.
        let only = unsafe { self.domain.table.view().only(range) };
        let region = only.or_else(|| self.domain.table.first_covering(range))?;
        let held = RawHold::hit_watched(region, record.hazards.free()?, range, access).ok()?;
        let witness = (held.scope() >> 63) as usize;
        (held.scope() == record.scopes[witness]).then(|| {
            record.count(if held.is_slow() { WATCHED } else { witness });
            held
        })
    }

    /// Every other hit, such as a watched one. That counts only if `may_be_watched` agrees.
    pub(super) fn find(
        &self,
        range: &Range<usize>,
        access: Access,
        probe: &mut Probe,
        may_be_watched: fn(&Range<usize>) -> bool,
    ) -> Option<RawHold> {
        let held = self.domain.find_for(range, access, |held| {
            [self.scope, self.domain.id].contains(&held.scope())
                && (witness(held) != WATCHED || may_be_watched(range))
                && held.serves(range, access, probe)
        })?;
        match self.record_or_new() {
            Some(record) => record.count(witness(&held)),
            None => drop(self.other_hits[witness(&held)].fetch_add(1, Relaxed)),
        }
        Some(held)
    }

    /// All hits so far: on owned, tracked and watched memory.
    pub(super) fn hits(&self) -> [u64; 3] {
        // SAFETY: records live until `self` is dropped, and this touches only their atomics.
        let all = || self.records.iter().map(|record| unsafe { &(*record.as_ptr()).hits });
        let total =
            |kind: usize| all().chain([&self.other_hits.0]).map(|it| it[kind].load(Relaxed)).sum();
        [OWNED, TRACKED, WATCHED].map(total)
    }
}

impl Drop for HitPath {
    fn drop(&mut self) {
        // SAFETY: each came from a box, and nobody else has the cache any more.
        self.records.iter().for_each(|record| drop(unsafe { Box::from_raw(record.as_ptr()) }));
    }
}
