//! Values that are found by key.
//!
//! Readers take no lock. Writers take one, and each of their changes is one write to the index. A
//! block is marked keyed before it enters the index and stays so until it is freed. So a client
//! that takes a dead writer's lock finds the unfinished work by comparing the index and the marks.

// Layers, lowest first.
mod entry;

mod index;

mod glance;
mod staged;
mod write;

mod collect;
mod repair;
mod survey;

mod evict;
mod invariants;

#[cfg(all(test, not(loom)))]
pub(super) use index::Hash;

pub(super) use entry::{Entry, MAX_KEY_LEN, check_key};
pub(super) use evict::{Eviction, Purpose};
pub(super) use index::Found;
pub(super) use invariants::Inventory;
pub(super) use staged::GROUP_OF_KEYS;
pub(super) use survey::Survey;
pub(super) use write::{Insertion, LockedKeys};
