//! Leaving the program room under `vm.max_map_count`.
//!
//! Locking part of a mapping cuts it in three, and a watched mapping merges with no neighbour. No
//! call says how many mappings there are, so their list is counted now and then.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicU8};

/// What may add up to two mappings. Each stops at its own sixteenths of the limit: entries first,
/// so that a cache which has stopped growing can still watch what replaces them.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Entry = 6,
    Watch = 7,
}

// Relaxed: both are estimates, and guard no data.
/// How many steps may be asked for before the next count. A small program never needs one.
static CREDIT: AtomicIsize = AtomicIsize::new(64);
/// How many whole sixteenths of the limit were in use at the last count.
static USED: AtomicU8 = AtomicU8::new(0);

/// Whether the process has mappings to spare for `step`. If all steps ask, they stop at half.
pub(crate) fn allows(step: Step) -> bool {
    if CREDIT.fetch_sub(1, Relaxed) <= 0 {
        count();
    }
    USED.load(Relaxed) < step as u8
}

#[cold]
fn count() {
    let limit = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    let sixteenth = (limit.trim().parse::<usize>().unwrap_or(65_530) / 16).max(1);
    // First, so that other threads go on with the last answer.
    CREDIT.store((sixteenth / 2).min(1 << 15) as isize, Relaxed);
    if let Ok(list) = File::open(crate::sys::vma::PATH) {
        let mappings = BufReader::new(list).split(b'\n').map_while(Result::ok).count();
        USED.store((mappings / sixteenth).min(16) as u8, Relaxed);
    }
}
