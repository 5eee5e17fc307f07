//! Witnesses: what reports the end of the memory under a cached region.

mod hooks;
mod log;
#[cfg(all(test, loom))]
mod loom_tests;
mod monitor;
mod ranges;
mod tracker;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

pub(crate) use log::{Log, Lost};
pub(crate) use monitor::Monitor;
pub(crate) use ranges::Seal;
pub(crate) use tracker::Tracker;
pub use tracker::{TrackedRange, TrackingAllocator};

use crate::runtime::background::Doorbell;

/// Rung after an event is added to any log.
pub(crate) static ENDINGS: Doorbell = Doorbell::new();

pub(crate) enum Witness {
    Tracked(Seal),
    Watched(Watch),
}

/// Why memory has no witness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NoWitness {
    NotPrivate,
    NoUserfaultfd,
    WatchRefused,
    Unsettled,
}

pub(crate) struct Watch {
    pub(crate) monitor: &'static Monitor,
    /// The log's head from before the registration. Earlier events were for earlier memory.
    pub(crate) since: u64,
    /// Up to here, the region's cache has closed whatever the log's events touch.
    pub(crate) swept: Arc<AtomicU64>,
}

impl Watch {
    /// Whether no logged event touches `range`, leaving out those that were swept. So the caller
    /// must look afterwards whether the region is still live.
    pub(crate) fn is_intact(&self, range: &Range<usize>) -> bool {
        // Acquire: pairs with the sweep's store, which comes after its closing of regions.
        self.monitor.reports.log.spares(range, self.since.max(self.swept.load(Acquire)))
    }

    /// The same for a region that no sweep can have seen yet.
    pub(crate) fn was_never_touched(&self, range: &Range<usize>) -> bool {
        self.monitor.reports.log.spares(range, self.since)
    }
}

/// The probe of one request, which is made once however many regions are looked at.
#[derive(Default)]
pub(crate) struct Probe(Option<bool>);

impl Probe {
    /// Whether the monitor's log has every change from before the request.
    pub(crate) fn is_clear(&mut self, monitor: &Monitor) -> bool {
        *self.0.get_or_insert_with(|| monitor.settle())
    }
}
