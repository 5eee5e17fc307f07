//! Memory that processes share, and that survives any of them being killed.
//!
//! An *arena* is one file in memory, cut into *sub-pools* that are each on a NUMA node. Each
//! opening of it is a *client*. A client allocates a [`Block`] and then drops it, exports it as a
//! [`Handle`] for another to claim, freezes it, or publishes it under a key. Frozen blocks and
//! values are read through a [`View`].
//!
//! ```
//! use pinhold::{Arena, Handle};
//!
//! let arena = Arena::anonymous().size(16 << 20).create()?;
//! let other = Arena::from_fd(&arena)?; // Usually in another process.
//!
//! let mut block = arena.alloc(5)?;
//! block.copy_from_slice(b"batch");
//! let wire: [u8; 16] = block.export().to_bytes();
//! assert_eq!(&other.claim(Handle::from_bytes(wire))?[..], b"batch");
//!
//! arena.put("sample/7", b"pixels")?;
//! assert_eq!(other.get("sample/7")?.as_deref(), Some(&b"pixels"[..]));
//! # Ok::<(), pinhold::Error>(())
//! ```

// Layers, lowest first.
mod format;

mod shared;

mod heap;

mod keys;

mod file;
mod reclaim;

mod room;

mod process;

mod handle;

mod view;

mod backing;
mod block;

mod opened;

mod transfer;

mod store;

mod attach;
mod check;
mod counters;
mod map;

#[cfg(feature = "disk")]
mod disk;
#[cfg(not(feature = "disk"))]
#[path = "no_disk.rs"]
mod disk;
mod sparing;
mod stats;

mod observer;

mod batch;
mod builder;
mod maker;

mod once;

#[cfg(all(test, not(loom)))]
mod crash_tests;
#[cfg(all(test, loom))]
mod loom_tests;
#[cfg(all(test, not(loom)))]
mod pause_tests;

pub use attach::{Attachment, DeviceBytes};
pub use backing::DiskStats;
pub use block::Block;
pub use builder::ArenaBuilder;
pub use counters::ArenaCounters;
pub use handle::Handle;
pub use map::Keys;
#[doc(hidden)]
pub use observer::Observer;
#[doc(hidden)]
pub use once::{Vacancy, Waited};
// With a glob, `api/rust.txt` names `Arena` by this module and not by the crate's root.
pub use opened::*;
#[doc(hidden)]
pub use sparing::Sparing;
pub use stats::{ArenaStats, ClientStats, SubPoolStats};
pub use transfer::Request;
pub use view::View;
