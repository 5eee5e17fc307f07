//! Keeps forks and registrations apart, with Dekker's store-then-load pattern. A fork goes first.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::Duration;

use crate::runtime::barrier;
use crate::sys::sync::atomic::AtomicUsize;

/// Each side counts itself with Release as it leaves, which the other awaits with Acquire.
#[derive(Default)]
pub(super) struct ForkGate {
    registrations: AtomicUsize,
    forks: AtomicUsize,
}

/// Polls for about ten seconds at most, since the other side may need a lock that this thread has.
fn wait_until(is_clear: impl Fn() -> bool) -> bool {
    let pause = || {
        #[cfg(loom)]
        loom::thread::yield_now();
        thread::sleep(Duration::from_micros(150));
    };
    (0..50_000).any(|_| is_clear() || (pause(), false).1)
}

impl ForkGate {
    /// A registration that `is_nested` in another does not wait, since forks wait for the outer.
    pub(super) fn begin_registration(&self, is_nested: bool) {
        let try_enter = || {
            self.registrations.fetch_add(1, Relaxed);
            // Pairs with the fence in `begin_fork`: at least one side sees the other's count.
            barrier::full();
            let is_clear = self.forks.load(Acquire) == 0;
            self.registrations.fetch_sub(usize::from(!is_clear), Relaxed);
            is_clear
        };
        if is_nested || !wait_until(|| self.forks.load(Relaxed) == 0 && try_enter()) {
            self.registrations.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn end_registration(&self) {
        self.registrations.fetch_sub(1, Release);
    }

    /// Waits for every registration but the `own` ones, inside which this thread is forking.
    pub(super) fn begin_fork(&self, own: usize) {
        self.forks.fetch_add(1, Relaxed);
        barrier::full();
        wait_until(|| self.registrations.load(Acquire) <= own);
    }

    pub(super) fn end_fork(&self) {
        self.forks.fetch_sub(1, Release);
    }

    /// Forgets the parent's other threads. Relaxed: the child has one thread.
    pub(super) fn reset_in_child(&self, own: usize) {
        self.forks.store(0, Relaxed);
        self.registrations.store(own, Relaxed);
    }
}
