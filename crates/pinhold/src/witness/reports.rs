//! The protocol by which a request knows that the monitor has logged every earlier unmap.
//!
//! The monitor's *round* is a sequence counter, as in a seqlock. A request first *probes* the kernel
//! for unread events, and then waits for the end of a round that is under way.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use super::log::Log;
use crate::runtime::barrier;
use crate::sys::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::atomic::{AtomicU64, fence};
use crate::sys::sync::yield_now;

/// How often to probe. The answer covers all watched memory, so others' unmaps can keep it unclear.
const PROBES: u32 = 8;
/// How long a hit waits for the monitor to note events that it has read.
const PATIENCE: Duration = Duration::from_millis(50);

/// The events that the monitor has read.
pub(crate) struct Reports {
    /// Odd from before the monitor reads events until it has logged them.
    round: AtomicU64,
    pub(crate) log: Log,
}

impl Reports {
    pub(super) fn new() -> Self {
        Self { round: AtomicU64::new(0), log: Log::new() }
    }

    /// The monitor's side. Reading an event lets its thread go on, and makes the probe clear.
    pub(super) fn note<I: Iterator<Item = Range<usize>>>(&self, read: impl FnOnce() -> I) {
        // Relaxed, with the fence: a thread that finds the event read also sees the odd round.
        self.round.fetch_add(1, Relaxed);
        barrier::full();
        read().for_each(|range| self.log.push_alone(range));
        // Release: publishes the log to `settle`.
        self.round.fetch_add(1, Release);
    }

    /// Whether every change that was made before this call is in the log by its end.
    pub(super) fn settle(&self, nothing_unreported: impl Fn() -> bool) -> bool {
        let probe_again = |_| {
            yield_now();
            nothing_unreported()
        };
        if !nothing_unreported() && !(1..PROBES).any(probe_again) {
            return false;
        }
        // Pairs with the fence in `note`. The kernel reads its count with no ordering of its own.
        fence(Acquire);
        // Acquire: pairs with `note`. Later rounds are for later changes, so we wait for this one.
        let round = self.round.load(Acquire);
        let mut since = None;
        while round % 2 == 1 && self.round.load(Acquire) == round {
            match since.get_or_insert_with(Instant::now).elapsed() {
                waited if cfg!(loom) || waited < PATIENCE / 500 => yield_now(),
                waited if waited < PATIENCE => thread::sleep(PATIENCE / 1000),
                _ => return false,
            }
        }
        true
    }
}
