//! Witnesses: what reports the end of the memory under a region.

mod hooks;
mod log;
#[cfg(all(test, loom))]
mod loom_tests;
mod monitor;
mod ranges;
mod reports;
mod seal;
mod tracker;
mod uncached;
mod watched;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use log::{ENDINGS, Log, Swept};
pub(crate) use monitor::{Monitor, Probe};
pub(crate) use seal::Seal;
pub(crate) use tracker::Tracker;
pub use tracker::{TrackedRange, TrackingAllocator};
pub use uncached::Uncached;

use crate::registrar::Allocations;

pub(crate) enum Witness {
    Tracked(Seal),
    Watched {
        monitor: &'static Monitor,
        /// The log's head from before the registration. Earlier events were for earlier memory.
        since: u64,
        /// How far the region's owner has swept the monitor's log.
        swept: Arc<Swept>,
    },
    /// Device memory, about which the driver is asked each time.
    Gpu(Allocations),
}

impl Witness {
    /// A seal on a tracked range that has all of `wanted`, and that range.
    pub(crate) fn seal(wanted: &Range<usize>) -> Option<(Range<usize>, Seal)> {
        Tracker::seal(wanted).or_else(|| hooks::seal(wanted))
    }

    /// Whether a region at `range` still has its memory. `is_open` says that no sweep has closed it.
    pub(crate) fn vouches_for(
        &self,
        range: &Range<usize>,
        probe: &mut Probe,
        is_open: impl FnOnce() -> bool,
    ) -> bool {
        match self {
            Self::Tracked(seal) => seal.is_intact(),
            Self::Watched { monitor, since, swept } => {
                probe.is_clear(monitor)
                    && swept.spares(&monitor.reports.log, (range, *since), is_open)
            }
            Self::Gpu(allocations) => allocations.are_intact(),
        }
    }

    /// Whether the end of `range` has been reported, for a region that no sweep has seen yet.
    pub(crate) fn has_seen_end_of(&self, range: &Range<usize>) -> bool {
        match self {
            Self::Tracked(seal) => !seal.is_intact(),
            Self::Watched { monitor, since, .. } => !monitor.reports.log.spares(range, *since),
            Self::Gpu(allocations) => !allocations.are_intact(),
        }
    }

    /// Whether a caller that keeps the memory of `asked` thereby keeps the region usable.
    pub(crate) fn is_kept_by(&self, asked: &Range<usize>) -> bool {
        !matches!(self, Self::Gpu(allocations) if !allocations.are_all_kept_by(asked))
    }
}
