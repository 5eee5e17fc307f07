//! The thread that deregisters freed memory even if nobody calls a cache again. There is one for
//! each process, started with the first entry or the monitor, and never stopped.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::shared::Shared;
use crate::runtime::callback::{Hush, say};
use crate::runtime::fork::PerProcess;
use crate::runtime::timed::TimedLock;
use crate::runtime::{background, last_thread};
use crate::sys::sync::lock;
use crate::witness::ENDINGS;

/// The rest between sweeps, in which frees pile up into one batch and make no system call.
const REST: Duration = Duration::from_millis(1);

/// A cache, as the reaper has it.
struct Seat {
    cache: Mutex<Option<Arc<Shared>>>,
    /// The reaper holds it for as long as it has a count of the cache.
    sweeping: TimedLock,
}

#[derive(Default)]
struct Reaper {
    /// Relaxed: these guard no data.
    started: AtomicBool,
    has_failed: AtomicBool,
    /// By the number of the cache.
    seats: Mutex<BTreeMap<u64, Arc<Seat>>>,
}

static REAPER: PerProcess<Reaper> = PerProcess::new();

/// If the thread cannot be started, the next call tries again.
pub(super) fn start() {
    let reaper = REAPER.get();
    if !reaper.started.load(Relaxed)
        && !reaper.started.swap(true, Relaxed)
        && let Err(error) = background::spawn(background::REAPER, || reaper.run())
    {
        reaper.started.store(false, Relaxed);
        if !reaper.has_failed.swap(true, Relaxed) {
            say!(Warn, "freed memory stays pinned until the next miss: no thread for it: {error}");
        }
    }
}

impl Reaper {
    fn run(&self) {
        loop {
            while !ENDINGS.wait(last_thread::PERIOD) {
                last_thread::exit_if_only_ours_are_left(background::REAPER);
            }
            background::as_the_program(background::REAPER, || self.sweep());
            std::thread::sleep(REST);
        }
    }

    fn sweep(&self) {
        let seats: Vec<_> = lock(&self.seats).values().cloned().collect();
        for seat in seats {
            let _hush = Hush::new();
            let _sweeping = seat.sweeping.take(Duration::MAX);
            let cache = lock(&seat.cache).clone();
            if let Some(shared) = cache {
                let mut locked = shared.lock();
                locked.sweep();
                // A failure is logged and counted, and there is no caller to tell.
                let _ = locked.finish();
            }
        }
    }
}

/// A cache's place with the reaper.
pub(super) struct Enrolment(u64);

impl Enrolment {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        let seat = Seat { cache: Mutex::new(Some(shared.clone())), sweeping: TimedLock::default() };
        lock(&REAPER.get().seats).insert(shared.id, Arc::new(seat));
        Self(shared.id)
    }

    /// When this returns, the reaper has let go of the cache for good. A registrar that drops a
    /// cache may not be able to wait for that, since the reaper may be waiting for it.
    pub(super) fn end(&self) {
        let Some(seat) = lock(&REAPER.get().seats).remove(&self.0) else { return };
        let cache = lock(&seat.cache).take();
        if let Some(device) = cache.as_ref().map(|it| &it.domain.device).filter(|it| it.may_wait())
        {
            seat.sweeping.take(device.budget.patience());
        }
    }
}
