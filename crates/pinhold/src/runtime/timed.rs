//! Waits with a timeout, for locks that are held while the program's code runs. That code may be
//! waiting for the waiter, in a deadlock that the library cannot see.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::sys::sync::lock;

/// One sleep counts for at most this long, so the time that a process was stopped is not counted.
const SLICE: Duration = Duration::from_millis(200);

/// A condition variable whose waits time out, and which makes no system call while nobody waits.
#[derive(Default)]
pub(crate) struct TimedCondvar {
    changed: Condvar,
    /// Relaxed: it is used only under the lock that the waiters hold.
    sleepers: AtomicUsize,
}

impl TimedCondvar {
    /// Waits while `busy`, but for no longer than `patience`. Gives the lock back if `busy` ended.
    pub(crate) fn wait_while<'a, T>(
        &self,
        mut state: MutexGuard<'a, T>,
        mut patience: Duration,
        busy: impl Fn(&T) -> bool,
    ) -> Option<MutexGuard<'a, T>> {
        self.sleepers.fetch_add(1, Relaxed);
        while busy(&state) && !patience.is_zero() {
            let start = Instant::now();
            state =
                self.changed.wait_timeout(state, SLICE).unwrap_or_else(PoisonError::into_inner).0;
            patience = patience.saturating_sub(start.elapsed().min(SLICE));
        }
        self.sleepers.fetch_sub(1, Relaxed);
        (!busy(&state)).then_some(state)
    }

    /// Calls `Condvar::notify_one` or `notify_all` if anyone waits. The caller holds the lock.
    pub(crate) fn wake(&self, notify: fn(&Condvar)) {
        if self.sleepers.load(Relaxed) > 0 {
            notify(&self.changed);
        }
    }
}

/// A lock whose waiters give up on a holder that keeps it too long.
#[derive(Default)]
pub(crate) struct TimedLock {
    /// Counts takings and releases, so it is odd while the lock is held.
    changes: Mutex<u64>,
    released: TimedCondvar,
}

pub(crate) struct TimedGuard<'a>(&'a TimedLock);

impl TimedLock {
    /// Takes the lock, unless one holder keeps it for all of `patience`.
    pub(crate) fn take(&self, patience: Duration) -> Option<TimedGuard<'_>> {
        let mut changes = lock(&self.changes);
        while *changes % 2 == 1 {
            let seen = *changes;
            changes = self.released.wait_while(changes, patience, |&now| now == seen)?;
        }
        *changes += 1;
        Some(TimedGuard(self))
    }
}

impl Drop for TimedGuard<'_> {
    fn drop(&mut self) {
        let mut changes = lock(&self.0.changes);
        *changes += 1;
        self.0.released.wake(Condvar::notify_one);
    }
}
