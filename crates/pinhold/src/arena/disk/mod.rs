//! The disk tier: a log-structured store, of which the arena's memory is a cache. See
//! `docs/disk-format.md`.
//!
//! Each put or removal appends a record to the newest *segment* before it returns. The *catalog*, in
//! the arena, says where each key's record is. Readers take no lock of the disk. Writers take the log's
//! lock, and whoever syncs or compacts takes the keeper's lock before that. Both come before the keys'
//! lock.

// Layers, lowest first.
mod files;
mod record;

mod folder;
mod scan;

mod annex;

mod catalog;
mod reader;

mod tier;

mod admission;
mod log;

mod counts;
mod keeper;

mod compact;

mod write;

mod fetch;
mod listing;
mod observe;
mod recover;
mod syncer;
mod verify;

mod service;

mod open;

#[cfg(all(test, not(loom)))]
mod tests;

pub(super) use observe::DiskObserver;
pub(super) use open::{DiskOptions, attach};
