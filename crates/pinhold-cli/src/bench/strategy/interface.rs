//! What a strategy is given, and what it must do.

use anyhow::{Context, Result};
use pinhold::Registrar;
use pinhold_loopback::Loopback;

/// What a strategy must be ready for.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// The length of every message.
    pub(crate) size: usize,
    /// How many threads will share the strategy, with one message each at a time.
    pub(crate) threads: usize,
}

pub(crate) trait Strategy<R: Registrar>: Sync {
    /// Produces `message` and sends it. `own` is the calling thread's heap buffer of that length,
    /// which is the same for a whole pass.
    fn send(&self, message: Message<'_>, own: &mut [u8], wire: Wire<'_, R>) -> Result<()>;

    /// Says, after a pass, why the strategy took a slower way than it should have.
    fn advice(&self) -> Option<&'static str> {
        None
    }
}

/// Bytes that the application is about to produce.
pub(crate) struct Message<'a>(pub(super) &'a [u8]);

impl<'a> Message<'a> {
    pub(crate) fn new(content: &'a [u8]) -> Self {
        Self(content)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn produce_in(self, buffer: &mut [u8]) {
        buffer.copy_from_slice(self.0);
    }
}

/// A device, and the place where its next message arrives.
pub(crate) struct Wire<'a, R: Registrar> {
    device: &'a mut dyn Loopback<Key = R::Key>,
    arrived: &'a mut [u8],
}

impl<'a, R: Registrar> Wire<'a, R> {
    pub(crate) fn new(device: &'a mut dyn Loopback<Key = R::Key>, arrived: &'a mut [u8]) -> Self {
        Self { device, arrived }
    }

    /// Makes the device read `buffer` through `key`, and waits until it has.
    pub(super) fn send(self, buffer: &[u8], key: &R::Key) -> Result<()> {
        assert_eq!(buffer.len(), self.arrived.len());
        self.device.read_into(buffer.as_ptr(), key, self.arrived).context("cannot send a buffer")
    }
}
