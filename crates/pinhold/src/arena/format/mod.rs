//! The format: what lies where in an arena, and what its words mean. See `docs/arena-format.md`.
//!
//! Nothing here may change without a new format version.

// Layers, lowest first.
mod cell;
mod hash;
mod units;

pub(super) mod directory;
mod state;

mod class;

mod layout;

mod geometry;

#[cfg(all(test, loom))]
pub(super) mod model;

pub(super) use cell::{Half, Word};
pub(super) use class::{CLASSES, Class};
pub(super) use geometry::{
    Geometry, MAX_HAZARDS, MAX_SEATS, MAX_SIZE, MAX_SUB_POOLS, MIN_SIZE, TAG_BITS, Tables,
    Unreadable, boot_mark, flag,
};
pub(super) use hash::hash;
pub(super) use layout::{
    BINS, BUCKET_SLOTS, BUCKETS, Header, KeysWriter, LANE_HAZARDS, LANE_PLEDGES, Lane, NO_NODE,
    Page, Pause, PledgePlace, SETTINGS_LEN, SHELF_DEPTH, Seat, SubPool, Table, Trailer, Waiters,
};
pub(super) use state::{BlockState, ClientId, DETAIL_BITS, Kind, Record, Ticket};
pub(super) use units::{LINE, LINE_BITS, MAX_ALIGN, PAGE};
