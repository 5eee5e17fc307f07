//! The registration cache, through its public API.

mod behaviour;
mod blocks;
mod callbacks;
#[cfg(feature = "cuda")]
#[path = "../registrars/cuda_copies.rs"]
mod cuda_copies;
mod descriptor;
mod host;
mod limits;
mod liveness;
mod many;
mod model;
mod race;
mod remote;
mod rewatch;
mod stale;
mod support;
mod threads;
mod witnesses;

use std::alloc::System;

use pinhold::TrackingAllocator;

/// Tracks every `Vec` of 4 KiB or more. Memory from `malloc` or `mmap` stays untracked.
#[global_allocator]
static HEAP: TrackingAllocator<System> = TrackingAllocator::new(System);
