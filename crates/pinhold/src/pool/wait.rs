//! How a request waits without losing a wake-up.
//!
//! The request joins a wait list, closes its pool's gates, and only then tries. A buffer that was
//! freed inside a gate is in a depot by then. Every later free takes the pool's lock and then calls
//! [`Queue::wake`]. So either the try finds the buffer, or the free finds the request.

use std::task::Waker;

use crate::Error;
use crate::domain::{Arrival, Hunger, Queue, WaitListId};

/// Why a request got no buffer, and what it would have to wait for.
pub(super) struct Shortage {
    pub(super) error: Error,
    pub(super) remedy: Remedy,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Remedy {
    /// Waiting cannot help.
    None,
    /// Earlier waiters must be served first.
    Turn,
    /// A buffer of the class must come back, or one of the regions that the hunger names must end.
    Room(Hunger),
}

impl From<Error> for Shortage {
    fn from(error: Error) -> Self {
        Self { error, remedy: Remedy::None }
    }
}

/// Tries a request, which must then wait for `waker` if the shortage has a remedy. Before its first
/// wait, the request gets its `arrival` in `list`, and calls `close_gates`.
pub(super) fn try_or_join<T>(
    (queue, list): (&Queue, WaitListId),
    arrival: &mut Option<Arrival>,
    waker: &Waker,
    close_gates: impl FnOnce(),
    mut attempt: impl FnMut(Arrival) -> Result<T, Shortage>,
) -> Result<T, Shortage> {
    if arrival.is_none()
        && let done @ (Ok(_) | Err(Shortage { remedy: Remedy::None, .. })) = attempt(Arrival::LAST)
    {
        return done;
    }
    let place = queue.wait(list, *arrival, waker);
    if arrival.replace(place).is_none() {
        close_gates();
    }
    loop {
        let outcome = attempt(place);
        let Err(Shortage { remedy: Remedy::Room(hunger), .. }) = outcome else { return outcome };
        let is_news = queue.set_hunger(list, hunger);
        if is_news && hunger != Hunger::Budget {
            // Requests that stood back for a wider hunger may go on.
            queue.wake();
        }
        // Other pools close their gates only when a hungry request asks for slabs, so ask again.
        if !is_news || hunger == Hunger::None {
            return outcome;
        }
    }
}
