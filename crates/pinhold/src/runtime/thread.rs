//! Small numbers for threads.
//!
//! A hot path finds its thread's record with two loads: the thread's index, then the table's
//! entry. Records belong to the table, not to the thread, so a thread that ends has nothing to
//! clean up: the next thread to get its index takes its records over.
//!
//! Index 0 means "none", and its entry is always empty. A forked child hands out only indexes that
//! the parent never used, so every inherited table misses, and the slow path can see the fork.

#[cfg(all(initial_exec, target_arch = "x86_64", target_env = "gnu"))]
mod initial_exec;
#[cfg(not(all(initial_exec, target_arch = "x86_64", target_env = "gnu")))]
mod local;

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

#[cfg(all(initial_exec, target_arch = "x86_64", target_env = "gnu"))]
use initial_exec::{load, store};
#[cfg(not(all(initial_exec, target_arch = "x86_64", target_env = "gnu")))]
use local::{load, store};

/// Living threads beyond this many have no index, and take slow paths.
pub(crate) const MAX_THREADS: usize = 1 << 14;

static TAKEN: [AtomicU64; MAX_THREADS / 64] = [const { AtomicU64::new(0) }; MAX_THREADS / 64];
/// The lowest index that this process may hand out.
static FLOOR: AtomicUsize = AtomicUsize::new(1);
/// One more than the highest index that was ever handed out.
static CEILING: AtomicUsize = AtomicUsize::new(1);

/// All that hot paths need to know about their thread.
#[derive(Clone, Copy)]
pub(crate) struct Current {
    index: u32,
    /// The offset of its row in bytes, in tables that have one for each NUMA node.
    row: u32,
}

thread_local! {
    static LEASE: IndexLease = const { IndexLease };
}

impl Current {
    #[inline(always)]
    pub(crate) fn get() -> Self {
        // Two loads take fewer instructions than splitting one word.
        Self { index: load::<0>(), row: load::<1>() }
    }

    /// The thread's index, or 0.
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        // SAFETY: only `take_index` makes indexes.
        unsafe { std::hint::assert_unchecked((self.index as usize) < MAX_THREADS) };
        self.index as usize
    }

    #[inline(always)]
    pub(crate) fn row(self) -> u32 {
        self.row
    }

    /// Sets the thread's row, and gives it an index if it has none and can have one. The caller
    /// has made sure that a fork calls [`forget_after_fork`].
    pub(crate) fn renew(row: u32) -> Self {
        let mut current = Self::get();
        // A thread that is already running its destructors could not give an index back.
        if current.index == 0 && LEASE.try_with(|_| ()).is_ok() {
            current.index = take_index().unwrap_or(0) as u32;
        }
        current.row = row;
        store([current.index, row]);
        current
    }
}

pub(crate) fn take_index() -> Option<usize> {
    // Relaxed: the floor changes only in a child that has a single thread.
    let floor = FLOOR.load(Relaxed);
    // Relaxed: only a hint.
    let words = (floor / 64..TAKEN.len()).filter(|&word| TAKEN[word].load(Relaxed) != u64::MAX);
    let index = words.flat_map(|word| floor.max(word * 64)..(word + 1) * 64).find(|index| {
        let (word, bit) = (&TAKEN[index / 64], 1 << (index % 64));
        // Relaxed: only a hint. Acquire: takes over the records that `IndexLease::drop` released.
        word.load(Relaxed) & bit == 0 && word.fetch_or(bit, Acquire) & bit == 0
    })?;
    // SeqCst: a scan that follows a fence sees every index whose thread came before that fence.
    CEILING.fetch_max(index + 1, SeqCst);
    Some(index)
}

/// Gives the index back when its thread ends.
struct IndexLease;

impl Drop for IndexLease {
    fn drop(&mut self) {
        let index = Current::get().index();
        store([0; 2]);
        // Release: hands this thread's records to the next one that takes the index.
        TAKEN[index / 64].fetch_and(!(1 << (index % 64)), Release);
    }
}

pub(super) fn forget_after_fork() {
    store([0; 2]);
    // Relaxed: the child has one thread.
    FLOOR.store(CEILING.load(Relaxed), Relaxed);
}

/// Every index that a thread of this process may have had.
pub(crate) fn indexes() -> std::ops::Range<usize> {
    // Relaxed and SeqCst: see `take_index`.
    FLOOR.load(Relaxed)..CEILING.load(SeqCst)
}

/// A number that no other thread of this process ever has. Unlike `std::thread::current`, it
/// works inside thread-local destructors.
pub(crate) fn serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local! {
        static SERIAL: Cell<u64> = const { Cell::new(0) };
    }
    if SERIAL.get() == 0 {
        // Relaxed: it only has to be unique.
        SERIAL.set(NEXT.fetch_add(1, Relaxed));
    }
    SERIAL.get()
}
