//! Waking tasks whose request the registrar refused. The room that they lack may come back from
//! another budget, the program itself or another process, and none of those tells us.

use std::mem;
use std::sync::Mutex;
use std::task::Waker;
use std::time::Duration;

use crate::runtime::background;
use crate::runtime::callback::{say, when_unlocked};
use crate::runtime::fork::PerProcess;
use crate::sys::sync::lock;

/// How often a request that the registrar refused tries again.
pub(super) const PERIOD: Duration = Duration::from_millis(50);

/// The tasks to wake. It is `Some` while the timer thread runs, which ends once none is left.
static DUE: PerProcess<Mutex<Option<Vec<Waker>>>> = PerProcess::new();

/// Wakes a task within one period. The caller holds no lock.
pub(super) fn wake_soon(waker: Waker) {
    background::stay_loaded();
    let mut due = lock(DUE.get());
    if due.is_none()
        && let Err(error) = background::spawn(background::TIMER, run)
    {
        drop(due);
        return say!(
            Warn,
            "a waiter hears only of its own budget's room: no thread for it: {error}"
        );
    }
    due.get_or_insert_default().push(waker);
}

fn run() {
    loop {
        std::thread::sleep(PERIOD);
        let mut due = lock(DUE.get());
        let wakers = due.as_mut().map(mem::take).unwrap_or_default();
        if wakers.is_empty() {
            *due = None;
            return;
        }
        drop(due);
        background::as_the_program(background::TIMER, || {
            for waker in wakers {
                when_unlocked("wake a request that waits for a buffer", || waker.wake());
            }
        });
    }
}
