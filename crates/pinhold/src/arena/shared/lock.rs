//! A test-and-set lock in shared memory, which a waiter takes over if the holder has died.
//!
//! The word is the holder's id. Waiters spin briefly and then sleep on it as a futex. Unlocking makes a
//! system call only if a waiter may be asleep.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::client::Client;
use super::wait::Sleeper;
use crate::arena::format::{ClientId, Waiters, Word};
use crate::{Error, ErrorKind, Result};

/// A holder that is never alive, so that the next client repairs what the lock guards.
const UNSOUND: u64 = 1;
/// How long a wait of [`Patience::Brief`] lasts.
pub(crate) const BRIEF: Duration = Duration::from_millis(2);
/// How often the lookout asks whether the holder has died.
const LOOKOUT_PERIOD: Duration = Duration::from_millis(2);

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
    waiters: &'a Waiters,
    unsound: Cell<bool>,
}

impl Guard<'_> {
    /// Whether the last holder left its work half done.
    #[inline(always)]
    pub(crate) fn needs_repair(&self) -> bool {
        self.unsound.get()
    }

    /// Whether another client sleeps until this lock is free. Long work then calls [`give_way`].
    pub(crate) fn is_awaited(&self) -> bool {
        self.waiters.sleepers.get() != 0
    }

    pub(crate) fn set_needs_repair(&self, needs: bool) {
        self.unsound.set(needs);
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.word.set(if self.unsound.get() { UNSOUND } else { 0 });
        self.waiters.wake(self.word, 1);
    }
}

impl<'a> Client<'a> {
    /// Takes the lock at `word`. This fails only with `TimedOut`.
    #[inline(always)]
    pub(crate) fn lock(
        self,
        word: &'a Word,
        waiters: &'a Waiters,
        patience: Patience,
    ) -> Result<Guard<'a>> {
        let unsound = !word.replace(0, self.id.0) && self.wait_for(word, waiters, patience)?;
        Ok(Guard { word, waiters, unsound: Cell::new(unsound) })
    }

    /// Takes the lock, and says whether its last holder was dead.
    #[cold]
    fn wait_for(self, word: &Word, waiters: &Waiters, patience: Patience) -> Result<bool> {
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
        let (start, mut sleeper) = (Instant::now(), Sleeper::new(waiters, LOOKOUT_PERIOD));
        let mut suspect = None;
        loop {
            // The time is read first, so that a process that was itself stopped still gets a try.
            let (waited, holder) = (start.elapsed(), ClientId(word.get()));
            let is_last_try = waited >= limit;
            // Asking the kernel is dear, so that waits until one holder has outlasted a sleep.
            let asks = is_last_try || suspect == Some(holder) || holder.serial() == 0;
            if holder.0 == 0 || asks && !self.is_alive(holder) {
                if word.replace(holder.0, self.id.0) {
                    return Ok(holder.0 != 0);
                }
            } else if !is_last_try {
                suspect = sleeper.sleep(word, holder.0, waited, limit - waited).then_some(holder);
            }
            if is_last_try {
                return Err(self.stuck_behind(holder, limit));
            }
        }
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

/// Lets the waiters for a lock that was just released take it first. Waking takes them longer than
/// the caller would need to take it again.
pub(crate) fn give_way() {
    thread::sleep(Duration::from_micros(200));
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
