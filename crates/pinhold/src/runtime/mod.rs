//! Living in another program's process: its threads and forks, its callbacks, and our own threads.

pub(crate) mod background;
pub(crate) mod barrier;
pub(crate) mod callback;
pub(crate) mod fork;
pub(crate) mod last_thread;
mod launch;
#[cfg(loom)]
pub(crate) mod model;
pub(crate) mod reentry;
pub(crate) mod thread;
pub(crate) mod timed;
