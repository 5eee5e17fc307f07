//! A test-and-set lock in shared memory, which a waiter takes over if the holder has died.
//!
//! The word is the holder's id. Waiters poll, so unlocking is one store and never a system call.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::client::Client;
use crate::arena::format::{ClientId, Word};
use crate::{Error, ErrorKind, Result};

/// A holder that is never alive, so that the next client repairs what the lock guards.
const UNSOUND: u64 = 1;
const BRIEF: Duration = Duration::from_millis(2);

/// How long to wait for a holder that is alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    /// A moment, for callers that can do without the lock.
    Brief,
    /// The client's lock timeout.
    Full,
}

pub(crate) struct Guard<'a> {
    word: &'a Word,
    unsound: Cell<bool>,
}

impl Guard<'_> {
    /// Whether the last holder left its work half done.
    #[inline(always)]
    pub(crate) fn needs_repair(&self) -> bool {
        self.unsound.get()
    }

    pub(crate) fn set_needs_repair(&self, needs: bool) {
        self.unsound.set(needs);
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.word.set(if self.unsound.get() { UNSOUND } else { 0 });
    }
}

impl<'a> Client<'a> {
    /// Takes the lock at `word`. This fails only with `TimedOut`.
    #[inline(always)]
    pub(crate) fn lock(self, word: &'a Word, patience: Patience) -> Result<Guard<'a>> {
        let unsound = !word.replace(0, self.id.0) && self.wait_for(word, patience)?;
        Ok(Guard { word, unsound: Cell::new(unsound) })
    }

    /// Takes the lock, and says whether its last holder was dead.
    #[cold]
    fn wait_for(self, word: &Word, patience: Patience) -> Result<bool> {
        for round in 0..24 {
            // Backing off lets the holder keep its cache lines for a few operations.
            (0..4 << round.min(4)).for_each(|_| hint::spin_loop());
            #[cfg(loom)]
            crate::sys::sync::yield_now();
            if word.fill(self.id.0) {
                return Ok(false);
            }
        }
        let limit = if patience == Patience::Brief { BRIEF } else { self.lock_timeout };
        let pause = |waited: Duration| match waited.as_micros() {
            ..50 => thread::yield_now(),
            _ => thread::sleep((waited / 8).min(Duration::from_millis(1))),
        };
        let mut holder = ClientId(0);
        let was_dead = poll(limit, pause, || {
            holder = ClientId(word.get());
            let is_free = holder.0 == 0 || !self.is_alive(holder);
            (is_free && word.replace(holder.0, self.id.0)).then_some(holder.0 != 0)
        });
        was_dead.ok_or_else(|| self.stuck_behind(holder, limit))
    }

    fn stuck_behind(self, holder: ClientId, limit: Duration) -> Error {
        let pid = self.seats().get(holder.seat()).map_or(0, |seat| seat.pid.get());
        let message = format!(
            "gave up after {limit:?} on a lock of the arena that process {pid} holds. If that \
             process is stopped, continue it or kill it; if it is only slow, raise `lock_timeout`."
        );
        Error::new(ErrorKind::TimedOut, message)
    }
}

/// Turns a wait that timed out into `None`.
#[inline(always)]
pub(crate) fn unless_busy<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        Err(error) => Err(error),
    }
}

/// Repeats `attempt`, with a `pause` between tries, until it gives something or `limit` is over.
pub(crate) fn poll<T>(
    limit: Duration,
    pause: impl Fn(Duration),
    mut attempt: impl FnMut() -> Option<T>,
) -> Option<T> {
    let start = Instant::now();
    loop {
        // The time is read first, so that a process that was itself stopped still gets a try.
        let waited = start.elapsed();
        match attempt() {
            None if waited < limit => pause(waited),
            outcome => return outcome,
        }
    }
}
