//! The registration cache, through its public API.

mod behaviour;
mod callbacks;
mod descriptor;
mod host;
mod limits;
mod liveness;
mod model;
#[path = "../pool/process.rs"]
mod process;
mod race;
mod remote;
mod stale;
mod support;
mod threads;
mod witnesses;

use std::alloc::System;

use pinhold::TrackingAllocator;

/// So a `Vec` of 4 KiB and more is tracked, and what comes from `malloc` or `mmap` is not.
#[global_allocator]
static HEAP: TrackingAllocator<System> = TrackingAllocator::new(System);
