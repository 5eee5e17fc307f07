//! The records of regions that have ended, by address.
//!
//! A request that follows an outdated link holds whatever region has that record now, for an
//! instant, and may be its last holder. So a record stays with its domain for as long as that lives.
//! Otherwise a request in one domain could delay a deregistration in another, and then make it.
//! Only a hold whose drop outlasts its whole domain can still do that, which is safe.

use std::sync::Mutex;

use crate::runtime::fork::{Generation, PerProcess};
use crate::sys::sync::lock;

/// The records that no living domain has used.
static UNCLAIMED: PerProcess<Mutex<Vec<usize>>> = PerProcess::new();

/// One domain's spare records.
pub(super) struct Spares {
    own: Mutex<Vec<usize>>,
    made_in: Generation,
}

impl Spares {
    pub(super) fn new() -> Self {
        Self { own: Mutex::default(), made_in: Generation::current() }
    }

    /// A spare record. If the process has none, `make` adds some.
    pub(super) fn take(&self, make: fn(&mut Vec<usize>)) -> usize {
        let own = lock(&self.own).pop();
        own.unwrap_or_else(|| {
            let mut unclaimed = lock(UNCLAIMED.get());
            if unclaimed.is_empty() {
                make(&mut unclaimed);
            }
            unclaimed.pop().expect("it was just filled")
        })
    }

    pub(super) fn give(&self, record: usize) {
        lock(&self.own).push(record);
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        if self.made_in.is_current() {
            lock(UNCLAIMED.get()).append(&mut lock(&self.own));
        } else {
            // A fork may have caught another thread in the middle of a change.
            std::mem::forget(std::mem::take(&mut self.own));
        }
    }
}
