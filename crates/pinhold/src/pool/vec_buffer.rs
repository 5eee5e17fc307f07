//! A buffer that shows only what its present user has written.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, io};

use super::buffer::{Buffer, Slice};
use crate::{InFlight, Lent, Registrar, Result};

/// A [`Buffer`] that starts empty and grows as it is written, like a `Vec` of fixed capacity. Safe
/// code cannot reach the bytes that its last user left, so it needs no zeroing.
///
/// ```
/// # let domain = pinhold::Domain::builder(pinhold::registrar::Mlock::new()).build()?;
/// # let pool = pinhold::Pool::builder(&domain).build()?;
/// let mut reply = pool.with_capacity(4096)?;
/// reply.extend_from_slice(b"200")?;
/// reply.resize(5, b' ')?;
/// assert_eq!(*reply, *b"200  ");
/// # Ok::<(), pinhold::Error>(())
/// ```
pub struct VecBuffer<R: Registrar>(Buffer<R>);

/// Empties the buffer, so that any kind of get can make a `VecBuffer`.
impl<R: Registrar> From<Buffer<R>> for VecBuffer<R> {
    #[inline]
    fn from(mut buffer: Buffer<R>) -> Self {
        buffer.clear();
        Self(buffer)
    }
}

impl<R: Registrar> VecBuffer<R> {
    /// The key of the region that the buffer lies in.
    #[inline]
    pub fn key(&self) -> &R::Key {
        self.0.key()
    }

    /// The whole region that the key is for.
    pub fn region(&self) -> NonNull<[u8]> {
        self.0.region()
    }

    /// The longest that the buffer can be: its class's size.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// Appends `bytes`. If they do not fit, nothing changes.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        let old = self.len();
        self.0.set_len(old + bytes.len())?;
        self[old..].copy_from_slice(bytes);
        Ok(())
    }

    /// Sets the length, up to the capacity, and fills what that adds with `byte`.
    pub fn resize(&mut self, len: usize, byte: u8) -> Result<()> {
        let kept = self.len().min(len);
        self.0.set_len(len)?;
        self[kept..].fill(byte);
        Ok(())
    }

    /// Shortens the buffer to at most `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.0.set_len(len.min(self.len())).expect("a length is within the capacity");
    }

    /// Sets the length to 0.
    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The buffer's whole capacity, for a device to write. [`VecBuffer::set_len`] follows.
    #[inline]
    pub fn as_raw_capacity(&mut self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.0.start(), self.capacity())
    }

    /// Sets the length, up to the capacity, after a device has written that much.
    ///
    /// # Safety
    ///
    /// The bytes that this adds were written since the buffer left the pool. Others would be those
    /// of its last user.
    #[inline]
    pub unsafe fn set_len(&mut self, len: usize) -> Result<()> {
        self.0.set_len(len)
    }

    /// Makes what was written read-only, so that it can be cloned and cut with no copy.
    pub fn freeze(self) -> Slice<R> {
        self.0.freeze()
    }

    /// Keeps the buffer from reuse until the token is completed, even if its owner is dropped.
    pub fn in_flight(self) -> (Lent<Self>, InFlight) {
        InFlight::new(self)
    }
}

/// Appends as much as fits.
impl<R: Registrar> io::Write for VecBuffer<R> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(self.capacity() - self.len());
        self.extend_from_slice(&bytes[..count])?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<R: Registrar> Deref for VecBuffer<R> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<R: Registrar> DerefMut for VecBuffer<R> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl<R: Registrar> AsRef<[u8]> for VecBuffer<R> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<R: Registrar> AsMut<[u8]> for VecBuffer<R> {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl<R: Registrar> fmt::Debug for VecBuffer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("VecBuffer").field(&self.0).finish()
    }
}
