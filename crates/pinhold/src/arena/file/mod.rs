//! An arena's file: finding, checking, creating and removing it.

// Layers, lowest first.
mod open;
mod pages;
mod reserve;

mod name;

mod attendance;
mod create;

pub(super) use attendance::{Attendance, attend, remove_if_last};
pub(super) use create::{Draft, Placement};
pub(super) use name::{Name, list};
pub(super) use open::{failed, is_of_an_earlier_boot, read_geometry};
