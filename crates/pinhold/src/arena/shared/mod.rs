//! The mapped arena, and the protocols by which clients know of each other.

// Layers, lowest first.
mod segment;
pub(super) mod shelf;

mod client;
mod groups;
mod pause;
mod wait;

mod reach;

mod hazard;
mod lock;
mod pledge;

mod census;
mod invariants;
mod pace;

mod protect;

#[cfg(all(test, not(loom)))]
pub(super) use {hazard::hazard_word, invariants::at_unlock, pace::between_steps};

pub(super) use census::cannot_join;
pub(super) use client::Client;
pub(super) use hazard::{FROZEN, Protected, Trial, hazard_line, hazard_seat};
pub(super) use invariants::{check_clients, comes_true, ensure, is_issued};
pub(super) use lock::{BRIEF, Guard, Patience, poll, unless_busy};
pub(super) use pace::{Locked, Pace};
pub(super) use pause::with_cost;
pub(super) use pledge::{HEARTBEAT, Pledge, Pledged, Vigil};
pub(super) use protect::SpareCursor;
#[cfg(feature = "disk")]
pub(super) use segment::AnyBits;
pub(super) use segment::{Segment, damaged};
