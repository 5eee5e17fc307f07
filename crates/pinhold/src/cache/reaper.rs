//! The thread that deregisters freed memory even if nobody calls a cache again. There is one for
//! each process, started with the first entry or the monitor, and never stopped.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::entries::Entries;
use crate::runtime::callback::{Hush, say};
use crate::runtime::fork::PerProcess;
use crate::runtime::timed::TimedLock;
use crate::runtime::{background, last_thread};
use crate::sys::sync::lock;
use crate::witness::ENDINGS;

/// The pause between sweeps, in which frees pile up into one batch and make no system call.
const REST: Duration = Duration::from_millis(1);

/// A cache that the reaper sweeps.
struct Enrolled {
    cache: Mutex<Option<Arc<Entries>>>,
    /// The reaper holds this lock for as long as it has a reference to the cache.
    sweeping: TimedLock,
}

#[derive(Default)]
struct Reaper {
    /// Relaxed: these guard no data.
    started: AtomicBool,
    has_failed: AtomicBool,
    /// By scope.
    caches: Mutex<BTreeMap<u64, Arc<Enrolled>>>,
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
        let caches: Vec<_> = lock(&self.caches).values().cloned().collect();
        for enrolled in caches {
            let _hush = Hush::new();
            let _sweeping = enrolled.sweeping.take(Duration::MAX);
            let cache = lock(&enrolled.cache).clone();
            cache.inspect(|entries| entries.swept().finish());
        }
    }
}

/// Has the reaper sweep a cache until [`withdraw`].
pub(super) fn enrol(entries: &Arc<Entries>) {
    let (cache, sweeping) = (Mutex::new(Some(entries.clone())), TimedLock::default());
    lock(&REAPER.get().caches).insert(entries.scope, Arc::new(Enrolled { cache, sweeping }));
}

/// When this returns, the reaper has let go of the cache for good. A registrar that drops a cache
/// may not be able to wait for that, since the reaper may be waiting for it.
pub(super) fn withdraw(entries: &Entries) {
    let Some(enrolled) = lock(&REAPER.get().caches).remove(&entries.scope) else { return };
    lock(&enrolled.cache).take();
    if entries.domain.device.may_wait() {
        enrolled.sweeping.take(entries.domain.device.budget.patience());
    }
}
