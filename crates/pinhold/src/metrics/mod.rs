//! Names for pools and caches, and showing their statistics to `pinhold top`.
//!
//! A process that opts in has one small file, into which a thread writes the statistics twice a
//! second. So hot paths do nothing for it, and a reader never waits for the process.

// Layers, lowest first.
mod format;

mod file;

mod publisher;

mod label;

pub use file::read_all;
pub(crate) use format::Figure;
pub use format::{ProcessMetrics, SubjectMetrics};
pub(crate) use label::{Label, Naming};
