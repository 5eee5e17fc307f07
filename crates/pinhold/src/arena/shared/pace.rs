//! Long work under a lock, done in stretches between which other clients get the lock.

use std::time::{Duration, Instant};

use super::lock::give_way;
use crate::Result;

/// A stretch lasts this long even if a client waits, so that the work ends on a busy arena.
const SHORTEST: Duration = Duration::from_micros(250);
/// A stretch ends after this long in any case, because clients of the first release poll a lock
/// and never say that they wait.
const LONGEST: Duration = Duration::from_millis(1);
/// The clock is read after about this many records.
const RECORDS_PER_LOOK: usize = 64;

/// One or more locks that are held.
pub(crate) trait Locked {
    /// Whether another client sleeps until one of them is free.
    fn is_awaited(&self) -> bool;
}

impl<A: Locked, B: Locked> Locked for (A, B) {
    fn is_awaited(&self) -> bool {
        self.0.is_awaited() || self.1.is_awaited()
    }
}

/// How long one piece of work has held locks since its last pause.
#[derive(Default)]
pub(crate) struct Pace(Duration);

impl Pace {
    /// Calls `step` under the locks that `lock` takes, until it gives `None`. Each step says about
    /// how many records it read. The locks may have been released between any two steps.
    pub(crate) fn run<L: Locked>(
        &mut self,
        lock: impl Fn() -> Result<L>,
        mut step: impl FnMut(&L) -> Result<Option<usize>>,
    ) -> Result<()> {
        loop {
            let locked = lock()?;
            let (start, mut records) = (Instant::now(), 0);
            loop {
                let Some(read) = step(&locked)? else {
                    self.0 += start.elapsed();
                    return Ok(());
                };
                #[cfg(all(test, not(loom)))]
                if between_steps::is_set() {
                    break;
                }
                records += read.max(1);
                if records >= RECORDS_PER_LOOK {
                    records = 0;
                    let held = self.0 + start.elapsed();
                    if held >= LONGEST || held >= SHORTEST && locked.is_awaited() {
                        break;
                    }
                }
            }
            drop(locked);
            self.0 = Duration::ZERO;
            #[cfg(all(test, not(loom)))]
            if between_steps::run() {
                continue;
            }
            give_way();
        }
    }
}

/// Lets a unit test end a stretch after every step, and act in the pause.
#[cfg(all(test, not(loom)))]
pub(crate) mod between_steps {
    use std::cell::RefCell;

    thread_local! {
        static ACTION: RefCell<Option<Box<dyn FnMut()>>> = const { RefCell::new(None) };
    }

    pub(super) fn is_set() -> bool {
        ACTION.with_borrow(Option::is_some)
    }

    pub(super) fn run() -> bool {
        ACTION.with_borrow_mut(|action| action.as_mut().map(|action| action()).is_some())
    }

    /// Runs `work`, with `action` in each of its pauses.
    pub(crate) fn with<T>(action: impl FnMut() + 'static, work: impl FnOnce() -> T) -> T {
        ACTION.set(Some(Box::new(action)));
        let outcome = work();
        ACTION.take();
        outcome
    }
}
