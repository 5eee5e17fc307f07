//! Waits with a timeout, for locks that are held while the program's code runs. That code may be
//! waiting for the waiter, in a deadlock that the library cannot see.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::sys::sync::lock;

/// One sleep counts for at most this long, so the time that a process was stopped is not counted.
const SLICE: Duration = Duration::from_millis(200);

/// Waits on `changed` while `busy`, but for no longer than `patience`. Says whether `busy` ended.
pub(crate) fn wait_while<'a, T>(
    changed: &Condvar,
    mut state: MutexGuard<'a, T>,
    mut patience: Duration,
    busy: impl Fn(&T) -> bool,
) -> (MutexGuard<'a, T>, bool) {
    while busy(&state) {
        if patience.is_zero() {
            return (state, false);
        }
        let start = Instant::now();
        state = changed.wait_timeout(state, SLICE).unwrap_or_else(PoisonError::into_inner).0;
        patience = patience.saturating_sub(start.elapsed().min(SLICE));
    }
    (state, true)
}

/// A lock whose waiters give up on a holder that keeps it too long.
#[derive(Default)]
pub(crate) struct TimedLock {
    state: Mutex<Holders>,
    released: Condvar,
}

#[derive(Default)]
struct Holders {
    /// Counts takings and releases, so it is odd while the lock is held.
    changes: u64,
    waiters: usize,
}

pub(crate) struct TimedGuard<'a>(&'a TimedLock);

impl TimedLock {
    /// Takes the lock, unless one holder keeps it for all of `patience`.
    pub(crate) fn take(&self, patience: Duration) -> Option<TimedGuard<'_>> {
        let mut state = lock(&self.state);
        while state.changes % 2 == 1 {
            let (seen, moved_on);
            seen = state.changes;
            state.waiters += 1;
            (state, moved_on) =
                wait_while(&self.released, state, patience, |now| now.changes == seen);
            state.waiters -= 1;
            if !moved_on {
                return None;
            }
        }
        state.changes += 1;
        Some(TimedGuard(self))
    }
}

impl Drop for TimedGuard<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.changes += 1;
        if state.waiters > 0 {
            self.0.released.notify_one();
        }
    }
}
