//! Each thread's record of hazard pointers. Records are never freed, so a hold can outlive its
//! thread.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::protocol::{HazardPointer, Life};
use crate::memory::per_thread::{Current, ThreadTable};
use crate::runtime::barrier;
use crate::runtime::fork::PerProcess;

/// A thread's holds beyond this many are counted in their objects instead.
const PER_THREAD: usize = 1024;
/// How many used pointers a thread tries before it brings a new one into use.
const SEARCH: usize = 16;

#[repr(C, align(128))]
pub(crate) struct HazardRecord {
    /// The pointer to try first. Relaxed: only the owner uses it.
    cursor: AtomicUsize,
    /// Pointers from here on were never used. Relaxed: it is stored before the pointer is set, so
    /// the barriers that make the pointer visible cover it too.
    used: AtomicUsize,
    pointers: [HazardPointer; PER_THREAD],
    /// A chain from a static, since leak checkers do not look in the mapped table. Relaxed: only
    /// they read it.
    earlier: AtomicPtr<HazardRecord>,
}

static LATEST: AtomicPtr<HazardRecord> = AtomicPtr::new(ptr::null_mut());

/// Without `membarrier` there are none, since the fence would cost as much as a count.
static RECORDS: PerProcess<Option<ThreadTable<HazardRecord>>> =
    PerProcess::with(|| barrier::is_asymmetric().then(ThreadTable::new)?.ok());

impl HazardRecord {
    /// The calling thread's record, if it can have one.
    pub(crate) fn of_this_thread() -> Option<&'static Self> {
        // Once `membarrier` is refused, each object with a hazard pointer would be slow to retire.
        let table = RECORDS.get().as_ref().filter(|_| barrier::is_asymmetric())?;
        let record = table.get(Current::get()).or_else(|| Self::add_to(table))?;
        // SAFETY: records are leaked, and hold only atomics.
        Some(unsafe { record.as_ref() })
    }

    #[cold]
    fn add_to(table: &ThreadTable<Self>) -> Option<NonNull<Self>> {
        let thread = Current::refresh();
        if thread.index() != 0 && table.get(thread).is_none() {
            let record = &*Box::leak(Box::new(Self {
                cursor: AtomicUsize::new(0),
                used: AtomicUsize::new(1),
                pointers: std::array::from_fn(|_| HazardPointer::default()),
                earlier: AtomicPtr::default(),
            }));
            record.earlier.store(LATEST.swap(ptr::from_ref(record).cast_mut(), Relaxed), Relaxed);
            table.set(thread, record.into());
        }
        table.get(thread)
    }

    /// A free hazard pointer. Only the record's own thread may ask.
    #[inline(always)]
    pub(crate) fn free(&self) -> Option<&HazardPointer> {
        let pointer = &self.pointers[self.cursor.load(Relaxed) % PER_THREAD];
        if pointer.target().is_null() { Some(pointer) } else { self.advance() }
    }

    #[inline]
    fn advance(&self) -> Option<&HazardPointer> {
        let used = self.used.load(Relaxed);
        let mut cursor = self.cursor.load(Relaxed);
        let mut found = (0..SEARCH.min(used)).any(|_| {
            cursor = if cursor + 1 < used { cursor + 1 } else { 0 };
            self.pointers[cursor].target().is_null()
        });
        if !found && used < PER_THREAD {
            self.used.store(used + 1, Relaxed);
            (cursor, found) = (used, true);
        }
        self.cursor.store(cursor, Relaxed);
        found.then(|| &self.pointers[cursor])
    }
}

/// What the hazard pointers of all threads point to.
fn targets() -> impl Iterator<Item = *const Life> {
    let records = RECORDS.get().iter().flat_map(|table| table.iter());
    // SAFETY: records are leaked, and hold only atomics.
    let records = records.map(|record| unsafe { record.as_ref() });
    let pointers = records.flat_map(|record| &record.pointers[..record.used.load(Relaxed)]);
    pointers.map(HazardPointer::target).filter(|target| !target.is_null())
}

/// One scan of all hazard pointers, which can be asked about many objects.
pub(crate) struct Scan(Vec<*const Life>);

impl Scan {
    pub(crate) fn now() -> Self {
        let mut targets: Vec<_> = targets().collect();
        targets.sort_unstable();
        Self(targets)
    }

    /// Scans for one object alone, without allocating.
    pub(crate) fn finds(life: &Life) -> bool {
        targets().any(|target| ptr::eq(target, life))
    }

    pub(crate) fn saw(&self, life: &Life) -> bool {
        self.0.binary_search(&ptr::from_ref(life)).is_ok()
    }
}
