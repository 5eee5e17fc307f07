//! Waiting for a buffer, on a thread or in a task.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::retry;
use super::stock::{Lease, Stock};
use super::supply::{Refusal, Remedy};
use crate::domain::{Arrival, Hunger};
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

/// A request that may wait. It holds nothing but its place, which it gives up when dropped.
pub(super) struct Waiter<'a> {
    stock: &'a Stock,
    len: usize,
    ticket: Option<Arrival>,
    /// Why it is waiting.
    reason: Option<Error>,
    /// Whether the registrar refused its last try, so that room may come with no wake-up.
    must_retry: bool,
}

impl<'a> Waiter<'a> {
    pub(super) fn new(stock: &'a Stock, len: usize) -> Self {
        Self { stock, len, ticket: None, reason: None, must_retry: false }
    }

    /// One try. `Pending` comes with what to wait for.
    fn attempt(&mut self) -> (Poll<Result<Lease>>, Remedy) {
        let failures = self.stock.device().failures();
        let outcome = self.stock.supply(self.len, self.ticket.unwrap_or(Arrival::LAST));
        self.must_retry = self.stock.device().failures() != failures;
        match outcome {
            Ok(lease) => (Poll::Ready(Ok(lease)), Remedy::None),
            Err(Refusal { error, remedy: Remedy::None }) => {
                (Poll::Ready(Err(self.stock.fail(self.len, error))), Remedy::None)
            }
            Err(Refusal { error, remedy }) => {
                self.reason = Some(error);
                (Poll::Pending, remedy)
            }
        }
    }

    /// One try for a task.
    pub(super) fn poll_task(&mut self, waker: &Waker) -> Poll<Result<Lease>> {
        let outcome = self.poll(waker);
        if outcome.is_pending() && self.must_retry {
            retry::wake_soon(waker.clone());
        }
        outcome
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<Lease>> {
        let stock = self.stock;
        stock.device().check_process()?;
        let (queue, lane) = (stock.device().budget.queue(), stock.lane(stock.class_of(self.len)));
        if self.ticket.is_none()
            && let (ready @ Poll::Ready(_), _) = self.attempt()
        {
            return ready;
        }
        // The waker is in place and the gates are closed before the try, so no free goes unheard.
        if self.ticket.replace(queue.wait(lane, self.ticket, waker)).is_none() {
            let mut locked = stock.books();
            locked.books.waiters += 1;
            locked.close();
        }
        loop {
            match self.attempt() {
                // Other pools close their gates when a hungry lane asks them for slabs: ask again.
                (_, Remedy::Budget) if queue.set_hunger(lane, Hunger::Budget) => continue,
                (_, Remedy::Region) if queue.set_hunger(lane, Hunger::Domain(stock.domain.id)) => {
                    // Other domains may have stood back until now.
                    queue.wake();
                    continue;
                }
                (_, Remedy::Buffer) if queue.set_hunger(lane, Hunger::None) => queue.wake(),
                (ready @ Poll::Ready(_), _) => return ready,
                _ => {}
            }
            return Poll::Pending;
        }
    }

    pub(super) fn block(mut self, timeout: Duration) -> Result<Lease> {
        let deadline = Instant::now().checked_add(timeout);
        let bell = Arc::new(Bell::default());
        let waker = Waker::from(bell.clone());
        loop {
            if let Poll::Ready(result) = self.poll(&waker) {
                return result;
            }
            let left = deadline.map_or(timeout, |at| at.saturating_duration_since(Instant::now()));
            if left.is_zero() {
                let reason = self.reason.as_ref().expect("a refusal came before the wait");
                let message = format!("no buffer came free within {timeout:?}: {reason}");
                return Err(self.stock.fail(self.len, Error::new(ErrorKind::TimedOut, message)));
            }
            bell.wait(if self.must_retry { left.min(retry::PERIOD) } else { left });
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let stock = self.stock;
        if let Some(ticket) = self.ticket.filter(|_| stock.device().made_in.is_current()) {
            stock.device().budget.queue().leave(stock.lane(stock.class_of(self.len)), ticket);
            stock.books().books.waiters -= 1;
        }
    }
}

/// Wakes a thread. Unlike parking, it works inside thread-local destructors, and leaves the
/// caller's own use of parking alone.
#[derive(Default)]
struct Bell {
    rung: Mutex<bool>,
    ringing: Condvar,
}

impl Bell {
    fn wait(&self, timeout: Duration) {
        let waited = self.ringing.wait_timeout_while(lock(&self.rung), timeout, |rung| !*rung);
        *waited.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        if !std::mem::replace(&mut *lock(&self.rung), true) {
            self.ringing.notify_one();
        }
    }
}
