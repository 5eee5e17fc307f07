//! Waiting for a buffer, on a thread or in a task.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::lease::Lease;
use super::retry;
use super::stock::Stock;
use super::wait::{self, Remedy, Shortage};
use crate::domain::Arrival;
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

/// A request that may wait. It holds nothing but its place, which it gives up when dropped.
pub(super) struct Waiter<'a> {
    stock: &'a Stock,
    len: usize,
    arrival: Option<Arrival>,
    /// Whether the registrar refused the last try, so that room may come with no wake-up.
    must_retry: bool,
}

impl<'a> Waiter<'a> {
    pub(super) fn new(stock: &'a Stock, len: usize) -> Self {
        Self { stock, len, arrival: None, must_retry: false }
    }

    /// Tries for a buffer. `Continue` has the reason why the request must wait for `waker`.
    fn poll(&mut self, waker: &Waker) -> ControlFlow<Result<Lease>, Error> {
        let (stock, len, device) = (self.stock, self.len, self.stock.device());
        if let Err(error) = device.check_process() {
            return Break(Err(error));
        }
        let close_gates = || {
            let mut locked = stock.books();
            locked.books.waiters += 1;
            stock.classes[stock.class_of(len)].waiters.fetch_add(1, Relaxed);
            locked.close_gates();
        };
        let attempt = |arrival| {
            let failures = device.failures();
            let outcome = stock.supply(len, arrival);
            self.must_retry = device.failures() != failures;
            outcome
        };
        let list = (device.budget.queue(), stock.wait_list(stock.class_of(len)));
        match wait::try_or_join(list, &mut self.arrival, waker, close_gates, attempt) {
            Err(Shortage { error, remedy: Remedy::Turn | Remedy::Room(_) }) => Continue(error),
            done => Break(done.map_err(|shortage| stock.fail(len, shortage.error))),
        }
    }

    pub(super) fn poll_task(&mut self, waker: &Waker) -> Poll<Result<Lease>> {
        let outcome = self.poll(waker);
        if outcome.is_continue() && self.must_retry {
            retry::wake_soon(waker.clone());
        }
        outcome.break_value().map_or(Poll::Pending, Poll::Ready)
    }

    pub(super) fn block(mut self, timeout: Duration) -> Result<Lease> {
        let deadline = Instant::now().checked_add(timeout);
        let bell = Arc::new(Bell::default());
        let waker = Waker::from(bell.clone());
        loop {
            let reason = match self.poll(&waker) {
                Break(result) => return result,
                Continue(reason) => reason,
            };
            let left = deadline.map_or(timeout, |at| at.saturating_duration_since(Instant::now()));
            if left.is_zero() {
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
        if let Some(arrival) = self.arrival.filter(|_| stock.device().made_in.is_current()) {
            let list = stock.wait_list(stock.class_of(self.len));
            stock.device().budget.queue().leave(list, arrival);
            stock.books().books.waiters -= 1;
            stock.classes[stock.class_of(self.len)].waiters.fetch_sub(1, Relaxed);
        }
    }
}

/// Wakes a thread. Unlike parking, a bell works inside thread-local destructors, and leaves the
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
