//! The allocator behind the shelves.
//!
//! The truth is the chain of extents in each sub-pool, which each page's `pages` links, and the
//! state of each block. Every step changes the truth in one write. The free lists, the lists of
//! slabs and their bitmaps are derived, and a client that takes a dead one's lock rebuilds them.

// Layers, lowest first.
mod spot;

mod chain;

mod locked;

mod extent;
mod keep;

mod slab;
mod walk;

mod invariants;
mod repair;
mod take;

mod claim;
mod span;

mod free;

mod area;
mod sweep;

#[cfg(all(test, loom))]
pub(super) use keep::slab_line;

pub(super) use area::Area;
pub(super) use chain::Extent;
pub(super) use extent::{bin_of, filled_bin};
pub(super) use invariants::{Audit, check_lists};
pub(super) use spot::Spot;
pub(super) use take::Shape;
pub(super) use walk::{Stride, Walk};
