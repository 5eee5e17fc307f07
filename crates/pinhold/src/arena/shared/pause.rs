//! Limiting the share of time that all clients together spend on some costly work.

use crate::arena::format::Pause;
use crate::sys::clock::{now_ns, thread_time_ns};

/// No pause is longer, in nanoseconds. A longer one is damage, or was left by another boot.
const LONGEST: u64 = 2_000_000_000;

impl Pause {
    pub(crate) fn is_over(&self) -> bool {
        let length = self.length.get();
        length > LONGEST || now_ns().wrapping_sub(self.since.get()) >= length
    }

    /// Starts a pause of `nanoseconds` now.
    pub(crate) fn begin(&self, nanoseconds: u64) {
        self.length.set(nanoseconds.min(LONGEST));
        self.since.set(now_ns());
    }
}

/// Runs `work`, and also returns its CPU time in nanoseconds. Unlike the wall time, that does not
/// grow on a crowded machine.
pub(crate) fn with_cost<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let start = thread_time_ns();
    (work(), thread_time_ns().saturating_sub(start))
}
