//! What a process keeps about an arena that it has open, and for how long.

// Layers, lowest first.
mod fork_count;
mod tally;

mod thread;

mod member;

mod registry;

mod fork;

mod opening;

#[cfg(all(test, loom))]
mod loom_tests;

pub(super) use fork_count::outlast_fork;
pub(super) use member::Member;
pub(super) use opening::Opening;
pub(super) use thread::ClientThread;
