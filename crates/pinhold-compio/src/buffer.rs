//! A buffer that is registered with a runtime's ring.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, io, mem};

use pinhold::registrar::Uring;
use pinhold::{Result, VecBuffer};

use crate::stock::Stock;

/// A buffer from a [`FixedPool`](crate::FixedPool), which goes back there when dropped, on any
/// thread. Like a [`VecBuffer`], it derefs to what was written to it, and never shows the bytes of
/// its last user.
pub struct FixedBuffer {
    // Dropped in this order.
    pub(crate) bytes: VecBuffer<Uring>,
    stock: Arc<Stock>,
}

impl FixedBuffer {
    pub(crate) fn new(bytes: impl Into<VecBuffer<Uring>>, stock: &Arc<Stock>) -> Self {
        Self { bytes: bytes.into(), stock: stock.clone() }
    }

    /// Ends a buffer whose pages the kernel may still use.
    pub(crate) fn abandon(self) {
        self.stock.abandon(self.bytes);
    }

    /// Ends a buffer whose address the kernel may still use. Its slab stays mapped for good.
    pub(crate) fn leak(self) {
        mem::forget(self.bytes);
    }

    /// The longest that the buffer can be. It may be more than was asked for.
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Appends `bytes`. If they do not fit, nothing changes.
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes.extend_from_slice(bytes)
    }

    /// Sets the length, up to the capacity, and fills what that adds with `byte`.
    pub fn resize(&mut self, len: usize, byte: u8) -> Result<()> {
        self.bytes.resize(len, byte)
    }

    /// Shortens the buffer to at most `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.bytes.truncate(len);
    }

    /// Sets the length to 0.
    pub fn clear(&mut self) {
        self.bytes.clear();
    }
}

/// Appends as much as fits.
impl io::Write for FixedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Deref for FixedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for FixedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl fmt::Debug for FixedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FixedBuffer").field(&self.bytes).finish()
    }
}
