//! The numbers in shared memory. Every write to an arena's metadata goes through this file.
//!
//! Every store is a Release, so a process's writes land in program order, and a process that is
//! killed leaves a prefix of them. All recovery rests on that. Loads and exchanges are SeqCst,
//! because hazard pointers use Dekker's pattern: a reader writes its hazard and then reads the
//! index, and a writer does the reverse. That costs no more than Acquire on x86-64 and aarch64.

use std::sync::atomic::Ordering::{Release, SeqCst};
#[cfg(not(all(test, loom)))]
use std::sync::atomic::{AtomicU32, AtomicU64};

#[cfg(all(test, loom))]
use super::model::{AtomicU32, AtomicU64};

/// A place where the crash tests can kill this process. Other builds have no code here.
#[inline(always)]
fn fail_point() {
    #[cfg(all(test, not(loom)))]
    crate::arena::crash_tests::step();
}

macro_rules! cell {
    ($name:ident, $atomic:ty, $number:ty) => {
        #[repr(transparent)]
        pub(crate) struct $name($atomic);

        impl $name {
            #[inline(always)]
            pub(crate) fn get(&self) -> $number {
                self.0.load(SeqCst)
            }

            #[inline(always)]
            pub(crate) fn set(&self, value: $number) {
                fail_point();
                self.0.store(value, Release);
            }
        }
    };
}

cell!(Word, AtomicU64, u64);
cell!(Half, AtomicU32, u32);

impl Word {
    pub(crate) const fn zero() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Writes `new` if the word is still `old`, and says whether it did.
    #[inline(always)]
    pub(crate) fn replace(&self, old: u64, new: u64) -> bool {
        fail_point();
        self.0.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
    }

    /// Writes `new` if the word is 0, and says whether it did. It tests before it sets, so that
    /// a word that is taken stays in its users' caches.
    #[inline(always)]
    pub(crate) fn fill(&self, new: u64) -> bool {
        self.get() == 0 && self.replace(0, new)
    }

    /// Adds one atomically, and returns the result.
    #[inline]
    pub(crate) fn bump(&self) -> u64 {
        fail_point();
        self.0.fetch_add(1, SeqCst).wrapping_add(1)
    }

    /// Atomically makes the word at least `floor`.
    pub(crate) fn raise(&self, floor: u64) {
        fail_point();
        self.0.fetch_max(floor, SeqCst);
    }

    /// Adds to a word that nobody else writes meanwhile.
    #[inline(always)]
    pub(crate) fn add(&self, amount: i64) {
        self.set(self.get().wrapping_add_signed(amount));
    }
}
