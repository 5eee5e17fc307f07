//! Moves bytes through a real device with a pinhold key, for benchmarks, examples and tests.
//!
//! **This crate promises no API.** It is published only because `pinhold-cli` needs it, and any
//! release may change all of it.
//!
//! A device reaches the pages that were pinned when a key was made, whatever is mapped at their
//! address now. So a `Loopback` shows whether a key is right in a way that no load or store can.
//!
//! ```no_run
//! use pinhold::{Access, Registrar, registrar::Uring};
//! use pinhold_loopback::{Loopback, RingLoopback};
//!
//! let mut device = RingLoopback::new()?;
//! let registrar = Uring::new(&device, 0..16)?;
//! let mut memory = *b"hello";
//! let start = std::ptr::NonNull::from(&mut memory).cast();
//! // SAFETY: `memory` outlives the I/O, and nothing refers to it meanwhile.
//! unsafe {
//!     let key = registrar.register(start, 5, Access::LOCAL_WRITE)?;
//!     device.write(start.as_ptr(), &key, b"j")?;
//!     assert_eq!(device.read(start.as_ptr(), 5, &key)?, b"jello");
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod pipe;
mod ring;
#[cfg(test)]
mod testkit;
mod transfer;
mod verbs;

#[doc(hidden)]
pub use pipe::PipeLoopback;
#[doc(hidden)]
pub use ring::RingLoopback;
#[doc(hidden)]
pub use transfer::Loopback;
#[doc(hidden)]
pub use verbs::{Address, Completion, Local, QueuePair, Remote, VerbsLoopback};
