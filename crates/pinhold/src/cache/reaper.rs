//! The threads that deregister freed memory even if nobody calls a cache again. The first starts
//! with the process's first entry or the monitor, and one always remains.
//!
//! They follow the leader/followers pattern. One listens for the end of memory, and then sweeps the
//! caches itself. Before it calls a registrar, which may be slow, it has another thread take over
//! the listening and the other caches. So a process with one cache has one thread.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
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
/// With this many inside registrars, other caches wait.
const MOST_THREADS: usize = 16;

/// A cache that the reaper sweeps.
struct Enrolled {
    cache: Mutex<Option<Arc<Entries>>>,
    /// A thread holds this lock for as long as it has a reference to the cache.
    sweeping: TimedLock,
}

/// At most one thread sweeps a cache.
#[derive(Clone, Copy, PartialEq)]
enum SweepState {
    Clean,
    Due,
    Running,
    /// More memory has ended since the running sweep began.
    RunningAndDue,
}

#[derive(Default)]
struct Roster {
    /// By scope.
    caches: BTreeMap<u64, (Arc<Enrolled>, SweepState)>,
    /// The scopes of the caches that are `Due`, and of some that were withdrawn.
    due: VecDeque<u64>,
    threads: usize,
    /// How many of the threads are deregistering, and how many wait for work as followers.
    calling: usize,
    followers: usize,
    has_listener: bool,
}

impl Roster {
    fn mark_all_due(&mut self) {
        for (&scope, (_, state)) in &mut self.caches {
            match state {
                SweepState::Clean => {
                    *state = SweepState::Due;
                    self.due.push_back(scope);
                }
                SweepState::Running => *state = SweepState::RunningAndDue,
                SweepState::Due | SweepState::RunningAndDue => {}
            }
        }
    }

    fn begin_sweep(&mut self) -> Option<(u64, Arc<Enrolled>)> {
        std::iter::from_fn(|| self.due.pop_front()).find_map(|scope| {
            let (enrolled, state) = self.caches.get_mut(&scope)?;
            *state = SweepState::Running;
            Some((scope, enrolled.clone()))
        })
    }

    fn end_sweep(&mut self, scope: u64) {
        if let Some((_, state)) = self.caches.get_mut(&scope) {
            let is_due = *state == SweepState::RunningAndDue;
            *state = if is_due { SweepState::Due } else { SweepState::Clean };
            self.due.extend(is_due.then_some(scope));
        }
    }
}

#[derive(Default)]
struct Reaper {
    /// Relaxed: these guard no data.
    started: AtomicBool,
    has_failed: AtomicBool,
    roster: Mutex<Roster>,
    /// Followers wait on this.
    needed: Condvar,
}

static REAPER: PerProcess<Reaper> = PerProcess::new();

/// If the first thread cannot be started, the next call tries again.
pub(super) fn start() {
    let reaper = REAPER.get();
    if !reaper.started.load(Relaxed)
        && !reaper.started.swap(true, Relaxed)
        && let Err(error) = reaper.add_thread(lock(&reaper.roster))
    {
        reaper.started.store(false, Relaxed);
        if !reaper.has_failed.swap(true, Relaxed) {
            say!(Warn, "freed memory stays pinned until the next miss: no thread for it: {error}");
        }
    }
}

impl Reaper {
    fn add_thread(&'static self, mut roster: MutexGuard<'_, Roster>) -> std::io::Result<()> {
        roster.threads += 1;
        drop(roster);
        let started = background::spawn(background::REAPER, || self.run());
        started.inspect_err(|_| lock(&self.roster).threads -= 1)
    }

    /// Sees to it that the caches which no thread sweeps do not wait for those inside registrars.
    fn relieve(&'static self, roster: MutexGuard<'_, Roster>) {
        let awake = roster.threads - roster.calling - roster.followers;
        // A listener sleeps until more memory ends, so it does not serve caches that are due.
        let is_served = awake > usize::from(roster.has_listener && !roster.due.is_empty());
        let is_waiting = |(_, state): &(_, _)| matches!(state, SweepState::Clean | SweepState::Due);
        if roster.calling == 0 || is_served || !roster.caches.values().any(is_waiting) {
            return;
        }
        if roster.followers > 0 {
            self.needed.notify_one();
        } else if roster.threads < MOST_THREADS {
            // Without another thread, the caches only take turns.
            let _ = self.add_thread(roster);
        }
    }

    fn run(&'static self) {
        let (mut roster, mut has_idled) = (lock(&self.roster), false);
        loop {
            if !roster.due.is_empty() {
                drop(roster);
                background::as_the_program(background::REAPER, || self.sweep_all_due());
                (roster, has_idled) = (lock(&self.roster), false);
            } else if !roster.has_listener {
                roster.has_listener = true;
                drop(roster);
                listen();
                (roster, has_idled) = (lock(&self.roster), false);
                roster.has_listener = false;
                roster.mark_all_due();
            } else if has_idled {
                roster.threads -= 1;
                return;
            } else {
                roster.followers += 1;
                let waited = self.needed.wait_timeout(roster, last_thread::PERIOD);
                let (guard, wait) = waited.unwrap_or_else(PoisonError::into_inner);
                (roster, has_idled) = (guard, wait.timed_out());
                roster.followers -= 1;
            }
        }
    }

    fn sweep_all_due(&'static self) {
        let next = || lock(&self.roster).begin_sweep();
        while let Some((scope, enrolled)) = next() {
            let is_calling = self.sweep(&enrolled);
            let mut roster = lock(&self.roster);
            roster.calling -= usize::from(is_calling);
            roster.end_sweep(scope);
        }
    }

    /// Returns whether it has counted this thread as `calling`.
    fn sweep(&'static self, enrolled: &Enrolled) -> bool {
        let _hush = Hush::new();
        let _sweeping = enrolled.sweeping.take(Duration::MAX);
        let Some(entries) = lock(&enrolled.cache).clone() else { return false };
        entries.swept().finish_after(|| {
            let mut roster = lock(&self.roster);
            roster.calling += 1;
            self.relieve(roster);
        })
    }
}

/// Returns once some memory has ended.
fn listen() {
    std::thread::sleep(REST);
    while !ENDINGS.wait(last_thread::PERIOD) {
        last_thread::exit_if_only_ours_are_left(background::REAPER);
    }
}

/// Has the reaper sweep a cache until [`withdraw`].
pub(super) fn enrol(entries: &Arc<Entries>) {
    let (cache, sweeping) = (Mutex::new(Some(entries.clone())), TimedLock::default());
    let (reaper, enrolled) = (REAPER.get(), Arc::new(Enrolled { cache, sweeping }));
    let mut roster = lock(&reaper.roster);
    roster.caches.insert(entries.scope, (enrolled, SweepState::Clean));
    reaper.relieve(roster);
}

/// When this returns, the reaper has let go of the cache for good. A registrar that drops a cache
/// may not be able to wait for that, since the reaper may be waiting for it.
pub(super) fn withdraw(entries: &Entries) {
    let withdrawn = lock(&REAPER.get().roster).caches.remove(&entries.scope);
    let Some((enrolled, _)) = withdrawn else { return };
    lock(&enrolled.cache).take();
    if entries.domain.device.may_wait() {
        enrolled.sweeping.take(entries.domain.device.budget.patience());
    }
}
