//! Taking back what threads that are not running keep in their stacks, before the pool grows.

use super::depot::Shelf;
use super::stack::ThreadStacks;
use super::stock::Stock;
use crate::sys::online_cpus;

/// Stacks may always keep this much. So the gates close at most once for each such amount that
/// threads put back, and never in a pool of small buffers.
const ALWAYS_KEPT: usize = 32 << 20;

impl Stock {
    /// Empties all stacks if they keep much, and more of them have a buffer of the class than there
    /// are CPUs to run their threads.
    pub(super) fn gather(&self, class: usize) {
        let bin = self.near_bin(class);
        let has_one = |&gate: &_| self.stack_in(ThreadStacks(gate), bin).count() > 0;
        let kept = |class: usize| self.in_stacks(class) * self.classes[class].size;
        let is_due = self.account.pinned() > ALWAYS_KEPT
            && self.threads.row(bin.node).iter().filter(has_one).count() > online_cpus()
            && (0..self.classes.len()).map(kept).sum::<usize>() > ALWAYS_KEPT;
        if is_due {
            // Fresh buffers are taken one at a time, so no thread gets another batch to keep.
            self.books().close_gates_onto(Shelf::Fresh);
        }
    }
}
