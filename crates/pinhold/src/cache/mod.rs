//! The registration cache.
//!
//! An *entry* is a region of the caller's memory in the domain's table, with a *witness* that will
//! report the end of that memory. A hit reads the table, holds the region through a hazard pointer,
//! and asks the witness. Everything else, from misses to eviction, happens beside it.

mod booking;
mod entries;
mod flight;
mod front;
mod guards;
mod hit;
mod many;
mod miss;
mod naming;
mod pieces;
mod plan;
mod reaper;
mod stats;
#[cfg(all(test, not(loom)))]
mod tests;

pub use front::{Cache, CacheBuilder};
pub use guards::{Owned, OwnedBytes, Sink, Source};
pub use stats::CacheStats;
