//! What lets another thread take a thread's stacks, at the price of two plain stores to the owner.
//!
//! The owner says that it is inside, then looks whether the gate is open. Whoever closes the gate
//! runs the heavy barrier, then waits until the owner is not inside. One of them must see the other.

use crate::runtime::barrier;
use crate::sys::sync::atomic::AtomicU32;
use crate::sys::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::yield_now;

const CLOSED: u32 = 0;
const OPEN: u32 = 1;
/// Open, but without `membarrier`: the owner needs a real fence.
const FENCED: u32 = 2;

/// All zeroes is a closed gate.
#[derive(Default)]
pub(super) struct Gate {
    inside: AtomicU32,
    mode: AtomicU32,
}

/// The owner is inside while this lives.
pub(super) struct Pass<'a>(&'a AtomicU32);

impl Drop for Pass<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: what the owner did comes before the Acquire in `wait_until_empty`.
        self.0.store(0, Release);
    }
}

impl Gate {
    #[inline(always)]
    fn enter_if(&self, barrier: impl FnOnce(), open: impl FnOnce(u32) -> bool) -> Option<Pass<'_>> {
        // Relaxed: the barrier orders it before the load.
        self.inside.store(1, Relaxed);
        let pass = Pass(&self.inside);
        barrier();
        // Acquire: pairs with `open`, so the owner sees its stacks as the closer left them.
        open(self.mode.load(Acquire)).then_some(pass)
    }

    /// The owner's way in, for hot paths.
    #[inline(always)]
    pub(super) fn try_enter(&self) -> Option<Pass<'_>> {
        self.enter_if(barrier::light, |mode| mode == OPEN)
    }

    /// The owner's way in, which fails only if the gate is closed.
    pub(super) fn enter(&self) -> Option<Pass<'_>> {
        self.try_enter().or_else(|| self.enter_if(barrier::full, |mode| mode != CLOSED))
    }

    /// Closes the gates, and returns once no owner is inside. Closing and opening take turns,
    /// under the pool's lock.
    pub(super) fn close_all<'a>(gates: impl Iterator<Item = &'a Self> + Clone) {
        let mut needs_heavy = false;
        for gate in gates.clone() {
            // Relaxed: the barrier below orders it before the wait.
            needs_heavy |= gate.mode.swap(CLOSED, Relaxed) == OPEN;
        }
        if needs_heavy {
            barrier::heavy();
        } else {
            barrier::full();
        }
        gates.for_each(Self::wait_until_empty);
    }

    fn wait_until_empty(&self) {
        let mut turns = 0u32;
        // Acquire: pairs with `Pass::drop`.
        while self.inside.load(Acquire) != 0 {
            turns += 1;
            if turns < 64 || cfg!(loom) {
                yield_now();
            } else {
                // A yield does not let an owner of lower priority run.
                std::thread::sleep(std::time::Duration::from_micros(50));
            }
        }
    }

    pub(super) fn open(&self, asymmetric: bool) {
        // Release: pairs with `enter_if`.
        self.mode.store(if asymmetric { OPEN } else { FENCED }, Release);
    }
}
