//! What pinhold knows about memory: placement, limits, mappings, coverage, holds and recency.

pub(crate) mod coverage;
pub(crate) mod hazard;
pub(crate) mod intervals;
pub(crate) mod limits;
pub(crate) mod mappings;
pub(crate) mod per_thread;
pub(crate) mod placement;
pub(crate) mod recency;
pub(crate) mod remaps;

use std::ops::Range;

pub(crate) fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}
