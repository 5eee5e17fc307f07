//! What pinhold knows about memory: placement, limits, mappings, holds and recency.

pub(crate) mod limits;
pub(crate) mod map_count;
pub(crate) mod per_thread;
pub(crate) mod placement;
pub(crate) mod remaps;
