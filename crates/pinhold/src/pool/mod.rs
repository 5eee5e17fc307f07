//! Pools of registered buffers.
//!
//! A *slab* is whole pages, registered once and cut into buffers of one size *class*. A *bin* is a
//! class on one NUMA node. As in Bonwick's magazines, each thread keeps a *stack* of free buffers
//! for each bin, and trades batches with the bin's *depot*. A thread does both inside its *gate*.
//! To know exactly what is free, a thread locks the pool's *books* and closes all gates.
//!
//! The layers, highest first. No file imports from a file that is named before it.
//! - What callers see: `builder`, `outstanding`, `stash`, `front`, `bytes`, `vec_buffer`, `buffer`,
//!   `stats`.
//! - The slow ways to a buffer: `waiter`, `supply`, `turns`, `backfill`, `gather`, `grow`.
//! - Buffers that are out, and the hot paths: `lookup`, `lease`.
//! - The pool's lock and its data: `books`, `invariants`, `stock`.
//! - Slabs: `plan`, `checked`, `slab`, `taker`. Waiting: `retry`, `wait`.
//! - Parts that need no lock: `stack`, `gate`, `depot`, `classes`, `id`.

mod backfill;
mod books;
mod buffer;
mod builder;
#[cfg(feature = "bytes")]
mod bytes;
mod checked;
mod classes;
mod depot;
mod front;
mod gate;
mod gather;
mod grow;
mod id;
mod invariants;
mod lease;
mod lookup;
#[cfg(all(test, loom))]
mod loom_tests;
mod outstanding;
mod plan;
mod retry;
mod slab;
mod stack;
mod stash;
mod stats;
mod stock;
mod supply;
mod taker;
mod turns;
mod vec_buffer;
mod wait;
mod waiter;

pub use buffer::{Buffer, Slice};
pub use builder::PoolBuilder;
pub use front::Pool;
pub use outstanding::Outstanding;
pub use stash::Stash;
pub use stats::{ClassStats, PoolStats};
pub use vec_buffer::VecBuffer;
