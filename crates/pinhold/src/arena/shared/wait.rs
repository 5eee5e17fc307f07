//! Sleeping on a futex until another client changes a word.
//!
//! That client may die, or be of the first release, which wakes nobody. So one waiter at a time is
//! the *lookout*, and sleeps only briefly. The others sleep for long, and then replace a lookout
//! that has gone. Every sleep has a timeout, so a lost wake-up only costs time.

use std::ptr;
use std::time::Duration;

use crate::arena::format::{Waiters, Word};
use crate::sys::clock::now_ms;
use crate::sys::futex::Scope;

/// How long a lookout keeps its post after its last look, in milliseconds.
const LEASE: u32 = 30;
const SHORTEST: Duration = Duration::from_micros(100);
const LONGEST: Duration = Duration::from_millis(200);

impl Waiters {
    /// Wakes up to `count` of the clients that sleep on `word`, which the caller has just changed.
    ///
    /// There is no fence before the load. A waiter that it misses announced itself within the
    /// moment that the change took to become visible, and the kernel reads the word again later.
    #[inline(always)]
    pub(crate) fn wake(&self, word: &Word, count: i32) {
        #[cold]
        fn wake(waiters: &Waiters, word: &Word, count: i32) {
            // A client that wakes sets the flag again, for those that still sleep.
            waiters.sleepers.set(0);
            Scope::Processes.wake(ptr::from_ref(word).cast(), count);
        }
        if self.sleepers.get() != 0 {
            wake(self, word, count);
        }
    }
}

/// One wait for one word.
pub(crate) struct Sleeper<'a> {
    waiters: &'a Waiters,
    /// The lookout's longest sleep, which is well below the lease.
    period: Duration,
    /// The lease that this waiter wrote last, if it is the lookout.
    lease: Option<u32>,
}

impl<'a> Sleeper<'a> {
    pub(crate) fn new(waiters: &'a Waiters, period: Duration) -> Self {
        Self { waiters, period, lease: None }
    }

    /// Sleeps while `word` is `seen`, for at most `left`. Longer waits take longer sleeps. Says
    /// whether the caller should now look whether the client that it waits for has died.
    pub(crate) fn sleep(
        &mut self,
        word: &Word,
        seen: u64,
        waited: Duration,
        left: Duration,
    ) -> bool {
        let (now, lease) = (now_ms() as u32, self.waiters.lookout.get());
        // A lease from another clock, or a damaged one, has most likely expired by this one.
        let is_vacant = self.lease == Some(lease) || lease == 0 || lease.wrapping_sub(now) > LEASE;
        self.lease = is_vacant.then(|| now.wrapping_add(LEASE).max(1));
        let time = match self.lease {
            Some(lease) => {
                self.waiters.lookout.set(lease);
                (waited / 8).clamp(SHORTEST, self.period)
            }
            None => waited.clamp(Duration::from_millis(LEASE.into()), LONGEST),
        };
        self.waiters.sleepers.set(1);
        // The futex is the word's first four bytes.
        let half = u32::from_ne_bytes(*seen.to_ne_bytes().first_chunk().expect("it has eight"));
        let was_woken = Scope::Processes.wait(ptr::from_ref(word).cast(), half, time.min(left));
        self.waiters.sleepers.set(1);
        is_vacant && !was_woken
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        if self.lease == Some(self.waiters.lookout.get()) {
            self.waiters.lookout.set(0);
        }
    }
}
