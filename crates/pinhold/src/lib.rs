//! Memory for zero-copy I/O on Linux.
//!
//! A [`Domain`] joins a [`Registrar`] (io_uring, RDMA verbs, `mlock` or your own), a [`Budget`] of
//! pinned bytes, and a table from any address to its device key. Three parts stand on it:
//!
//! | Part | For |
//! |---|---|
//! | [`Pool`] | buffers that are registered already |
//! | [`Cache`] | registrations of memory that you own, which are never stale |
//! | [`Arena`] | blocks and values that processes share, and that survive any of them being killed |
//!
//! # Words
//!
//! | Word | Meaning |
//! |---|---|
//! | region | a range that a registrar has pinned, with one *key* |
//! | hold | what keeps a region registered while you use its key |
//! | slab | a region of a pool, cut into *buffers* |
//! | witness | what reports the end of the memory under a cache's region |
//! | block | a range of an arena, which one *client* owns, and passes on as a *handle* |
//! | view | read access to a frozen block or a value |

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("pinhold needs 64-bit Linux");

// Layers, lowest first. Each imports only from earlier ones, which `cargo xtask test layers` checks.
mod error;
mod size;
mod snapshot;
#[cfg(test)]
mod testkit;

mod sys;

mod runtime;

mod memory;

mod settings;

// For the `pinhold` command, and not a part of the API.
#[doc(hidden)]
pub mod metrics;
pub mod registrar;

mod witness;

mod domain;

mod cache;
mod pool;

pub mod arena;

#[cfg(all(test, not(loom)))]
mod thread_limit_tests;

pub use arena::{Arena, Block, Handle, View};
pub use cache::{Cache, CacheBuilder, CacheStats, Owned, OwnedBytes, Sink, Source};
pub use domain::{
    Budget, Domain, DomainBuilder, DomainStats, Hold, InFlight, IoSegment, IoSegments, Lent,
    Registered, Registration,
};
pub use error::{Error, ErrorKind, Rejected, Result};
pub use memory::placement::HugePages;
pub use pool::{
    Buffer, ClassStats, Outstanding, Pool, PoolBuilder, PoolStats, Slice, Stash, VecBuffer,
};
pub use registrar::{Access, Registrar};
pub use settings::Setting;
pub use size::ByteSize;
pub use witness::{TrackedRange, TrackingAllocator, Uncached};
