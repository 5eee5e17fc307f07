//! An asymmetric Dekker lock on one thread's stacks, which costs the owner two plain stores.
//!
//! The owner stores that it is inside, runs the light barrier, and loads whether the gate is open.
//! A closer stores that the gate is closed, runs the heavy barrier, and waits until the owner is
//! outside. One must see the other's store. An owner that finds its gate closed does not wait.

use crate::runtime::barrier;
use crate::sys::sync::atomic::AtomicU32;
use crate::sys::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::yield_now;

const CLOSED: u32 = 0;
const OPEN: u32 = 1;
/// The gate is open, but there is no `membarrier`, so the owner needs a real fence.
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
        debug_assert_eq!(self.inside.load(Relaxed), 0, "a thread is inside this gate already");
        // Relaxed: the barrier orders this store before the load.
        self.inside.store(1, Relaxed);
        let pass = Pass(&self.inside);
        barrier();
        // Acquire: pairs with `open`, so the owner sees its stacks as the closer left them.
        open(self.mode.load(Acquire)).then_some(pass)
    }

    /// Lets the owner in without a real fence, if the gate allows that.
    #[inline(always)]
    pub(super) fn try_enter(&self) -> Option<Pass<'_>> {
        self.enter_if(barrier::light, |mode| mode == OPEN)
    }

    /// Lets the owner in, unless the gate is closed.
    pub(super) fn enter(&self) -> Option<Pass<'_>> {
        self.try_enter().or_else(|| self.enter_if(barrier::full, |mode| mode != CLOSED))
    }

    /// Closes the gates, and returns once no owner is inside. The caller holds a lock that all
    /// closing and opening takes.
    pub(super) fn close_all<'a>(gates: impl Iterator<Item = &'a Self> + Clone) {
        let mut needs_heavy = false;
        for gate in gates.clone() {
            // Relaxed: the barrier below orders this store before the wait.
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
        debug_assert_eq!(self.mode.load(Relaxed), CLOSED, "the gate is open already");
        // Release: pairs with `enter_if`.
        self.mode.store(if asymmetric { OPEN } else { FENCED }, Release);
    }
}

#[cfg(all(test, debug_assertions, not(loom)))]
mod tests {
    use super::Gate;

    #[test]
    #[should_panic = "inside this gate already"]
    fn a_gate_is_not_entered_twice() {
        let gate = Gate::default();
        gate.open(true);
        let _passes = [gate.enter(), gate.enter()];
    }

    #[test]
    #[should_panic = "open already"]
    fn opening_and_closing_take_turns() {
        let gate = Gate::default();
        gate.open(true);
        gate.open(false);
    }
}
