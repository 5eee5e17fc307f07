//! Each thread's slots, which all domains share. They are never freed, so a hold can outlive its
//! thread and its domain.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::state::{Slot, State};
use crate::memory::per_thread::{Current, ThreadTable};
use crate::runtime::barrier;
use crate::runtime::fork::PerProcess;

/// A thread's holds beyond this many are counted in their regions instead.
const SLOTS: usize = 1024;
/// How far a thread looks among the slots that it has used before it takes a new one.
const SEARCH: usize = 16;

#[repr(C, align(128))]
pub(crate) struct Slots {
    /// The slot to try first. Relaxed: only the owner uses it.
    cursor: AtomicUsize,
    /// Slots from here on were never used. Relaxed: it is stored before the slot, and so is covered
    /// by the barriers that make the slot visible.
    used: AtomicUsize,
    slots: [Slot; SLOTS],
    /// A chain from a static, since leak checkers do not look in the mapped table. Relaxed: only
    /// they read it.
    earlier: AtomicPtr<Slots>,
}

static LATEST: AtomicPtr<Slots> = AtomicPtr::new(ptr::null_mut());

struct Threads(Option<ThreadTable<Slots>>);

impl Default for Threads {
    fn default() -> Self {
        // Without `membarrier`, a slot would need a fence that costs what a count does.
        Self(barrier::is_asymmetric().then(ThreadTable::new).and_then(Result::ok))
    }
}

static THREADS: PerProcess<Threads> = PerProcess::new();

impl Slots {
    /// The calling thread's slots, if it can have any.
    pub(crate) fn of_this_thread() -> Option<&'static Self> {
        // Once `membarrier` is refused, each region that a slot finds would be slow to retire.
        let table = THREADS.get().0.as_ref().filter(|_| barrier::is_asymmetric())?;
        let record = table.get(Current::get()).or_else(|| Self::add_to(table))?;
        // SAFETY: records are leaked, and hold only atomics.
        Some(unsafe { record.as_ref() })
    }

    #[cold]
    fn add_to(table: &ThreadTable<Self>) -> Option<NonNull<Self>> {
        let thread = Current::refresh();
        (thread.index() != 0).then(|| {
            table.get(thread).unwrap_or_else(|| {
                let record = &*Box::leak(Box::new(Self {
                    cursor: AtomicUsize::new(0),
                    used: AtomicUsize::new(1),
                    slots: std::array::from_fn(|_| Slot::default()),
                    earlier: AtomicPtr::default(),
                }));
                record
                    .earlier
                    .store(LATEST.swap(ptr::from_ref(record).cast_mut(), Relaxed), Relaxed);
                table.set(thread, record.into());
                record.into()
            })
        })
    }

    /// A free slot. Only the thread that these belong to may ask.
    #[inline(always)]
    pub(crate) fn free(&self) -> Option<&Slot> {
        let slot = &self.slots[self.cursor.load(Relaxed) % SLOTS];
        if slot.target().is_null() { Some(slot) } else { self.advance() }
    }

    #[inline]
    fn advance(&self) -> Option<&Slot> {
        let used = self.used.load(Relaxed);
        let mut cursor = self.cursor.load(Relaxed);
        let mut found = (0..SEARCH.min(used)).any(|_| {
            cursor = if cursor + 1 < used { cursor + 1 } else { 0 };
            self.slots[cursor].target().is_null()
        });
        if !found && used < SLOTS {
            self.used.store(used + 1, Relaxed);
            (cursor, found) = (used, true);
        }
        self.cursor.store(cursor, Relaxed);
        found.then(|| &self.slots[cursor])
    }
}

/// What the slots of all threads point to.
pub(crate) fn targets() -> impl Iterator<Item = *const State> {
    let records = THREADS.get().0.iter().flat_map(ThreadTable::iter);
    // SAFETY: records are leaked, and hold only atomics.
    let records = records.map(|record| unsafe { record.as_ref() });
    let slots = records.flat_map(|record| &record.slots[..record.used.load(Relaxed)]);
    slots.map(Slot::target).filter(|target| !target.is_null())
}

/// One scan of all slots, to be asked about many regions.
pub(crate) struct Scan(Vec<*const State>);

impl Scan {
    pub(crate) fn now() -> Self {
        let mut targets: Vec<_> = targets().collect();
        targets.sort_unstable();
        Self(targets)
    }

    pub(crate) fn saw(&self, state: &State) -> bool {
        self.0.binary_search(&ptr::from_ref(state)).is_ok()
    }
}
