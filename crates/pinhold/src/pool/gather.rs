//! Taking back what idle threads keep in their stacks, before the pool grows.

use std::sync::atomic::Ordering::Relaxed;

use super::depot::Shelf;
use super::stack::ThreadStacks;
use super::stock::Stock;
use crate::sys::online_cpus;

/// Stacks may always keep this much. So the gates close at most once for each such amount that
/// threads put back, and never in a pool of small buffers.
const ALWAYS_KEPT: usize = 32 << 20;

/// The most threads that seem to be busy with a pool that has `out` buffers in use. A busy thread
/// runs, and has a buffer for much of its time. CPUs alone would rule out none on a large machine.
fn most_busy_threads(cpus: usize, out: usize) -> usize {
    cpus.min(4 + 2 * out)
}

impl Stock {
    /// Empties all stacks if they keep much, and more of them have a buffer of the class than there
    /// can be busy threads.
    pub(super) fn gather(&self, class: usize) {
        if self.account.pinned() <= ALWAYS_KEPT {
            return;
        }
        let bin = self.near_bin(class);
        let has_one = |&gate: &_| self.stack_in(ThreadStacks(gate), bin).count() > 0;
        let (keepers, cpus) =
            (self.threads.row(bin.node).iter().filter(has_one).count(), online_cpus());
        if keepers <= most_busy_threads(cpus, 0) {
            return;
        }
        let (mut kept, mut out) = (0, 0);
        for (index, class) in self.classes.iter().enumerate() {
            let in_stacks = self.in_stacks(index);
            kept += in_stacks * class.size;
            // Relaxed: a wrong count only makes the pool grow, or gather, once too often.
            out += class.total.load(Relaxed).saturating_sub(in_stacks + self.in_depots(index));
        }
        if kept > ALWAYS_KEPT && keepers > most_busy_threads(cpus, out) {
            // Fresh buffers are taken one at a time, so no thread gets another batch to keep.
            self.books().close_gates_onto(Shelf::Fresh);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::most_busy_threads;

    #[test]
    fn a_large_machine_has_idle_threads_too() {
        assert_eq!([0, 1, 30, 1000].map(|out| most_busy_threads(128, out)), [4, 6, 64, 128]);
        assert_eq!(most_busy_threads(2, 0), 2);
    }
}
