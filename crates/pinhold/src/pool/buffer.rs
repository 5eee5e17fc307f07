//! Buffers and frozen buffers, as callers see them.

use std::marker::PhantomData;
use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, mem, slice};

use super::lease::Lease;
use crate::registrar::Typed;
use crate::{Error, InFlight, Lent, Registrar, Result};

/// Registered memory from a [`Pool`](super::Pool), which goes back there when dropped, on any
/// thread. It derefs to its first [`len`](slice::len) bytes, and its address never changes.
///
/// It holds what its last user left there, unless the pool zeroes buffers. It must outlive any I/O
/// that uses it, and stays valid if the pool and the domain are dropped first.
pub struct Buffer<R: Registrar> {
    start: NonNull<u8>,
    len: usize,
    lease: Lease,
    _registrar: Typed<R>,
}

// SAFETY: a buffer owns its bytes like a `Box<[u8]>`, its key is `Sync`, and any thread may put it.
unsafe impl<R: Registrar> Send for Buffer<R> {}
// SAFETY: a shared reference only reads.
unsafe impl<R: Registrar> Sync for Buffer<R> {}

impl<R: Registrar> Buffer<R> {
    /// # Safety
    ///
    /// The lease is the caller's, from a pool whose registrar is an `R`, with room for `len`.
    #[inline(always)]
    pub(super) unsafe fn new(lease: Lease, len: usize) -> Self {
        // SAFETY: the caller keeps the same contract.
        unsafe { Self::at(lease.id.start(), lease, len) }
    }

    /// # Safety
    ///
    /// As for `new`, and the lease's buffer begins at `start`.
    #[inline(always)]
    pub(super) unsafe fn at(start: NonNull<u8>, lease: Lease, len: usize) -> Self {
        Self { start, len, lease, _registrar: PhantomData }
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    pub(super) fn lease(&self) -> Lease {
        self.lease
    }

    /// The key of the region that the buffer lies in.
    #[inline]
    pub fn key(&self) -> &R::Key {
        // SAFETY: the pool keeps a slab's region while any of its buffers is out, and `new`'s
        // caller vouched for the type.
        unsafe { self.lease.id.region().key() }
    }

    /// The whole region that the key is for.
    pub fn region(&self) -> NonNull<[u8]> {
        // SAFETY: the region starts that far before the buffer, in the same mapping.
        let start = unsafe { self.start.sub(self.lease.id.offset()) };
        NonNull::slice_from_raw_parts(start, self.lease.id.region().range().len())
    }

    /// The longest that the buffer can be: its class's size.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.lease.capacity()
    }

    /// Sets the length, up to the capacity. No byte changes.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(too_long(len, self.capacity()));
        }
        self.len = len;
        Ok(())
    }

    /// Sets the length to 0.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// The bytes from the length up to the capacity.
    #[inline]
    pub fn spare_capacity_mut(&mut self) -> &mut [u8] {
        // SAFETY: the whole capacity is this buffer's, and mapped memory is always initialised.
        unsafe {
            slice::from_raw_parts_mut(self.start.add(self.len).as_ptr(), self.capacity() - self.len)
        }
    }

    /// Makes the buffer read-only, so that it can be cloned and cut with no copy.
    pub fn freeze(self) -> Slice<R> {
        Slice { range: 0..self.len, buffer: Arc::new(self) }
    }

    /// Keeps the buffer from reuse until the token is completed, even if its owner is dropped.
    pub fn in_flight(self) -> (Lent<Self>, InFlight) {
        InFlight::new(self)
    }

    /// Gives up ownership for an address, which [`Pool::from_raw`](super::Pool::from_raw) or
    /// [`Pool::free_raw`](super::Pool::free_raw) takes back.
    #[must_use = "the buffer stays out of the pool until its address is given back"]
    pub fn into_raw(self) -> NonNull<u8> {
        mem::ManuallyDrop::new(self).start
    }
}

#[cold]
fn too_long(len: usize, capacity: usize) -> Error {
    Error::invalid(format!(
        "cannot make a buffer {len} bytes long: its capacity is {capacity}. Get a larger one."
    ))
}

impl<R: Registrar> Drop for Buffer<R> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the lease is this buffer's, and this is its last use.
        unsafe { self.lease.put() }
    }
}

impl<R: Registrar> Deref for Buffer<R> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the slab outlives its buffers, and these bytes are leased to `self` alone.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<R: Registrar> DerefMut for Buffer<R> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<R: Registrar> AsRef<[u8]> for Buffer<R> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<R: Registrar> AsMut<[u8]> for Buffer<R> {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl<R: Registrar> fmt::Debug for Buffer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut buffer = f.debug_struct("Buffer");
        buffer.field("start", &self.start).field("len", &self.len);
        buffer.field("capacity", &self.capacity()).finish()
    }
}

/// A read-only part of a frozen [`Buffer`], with its key. Clones share the buffer, which goes back
/// to its pool with the last of them.
pub struct Slice<R: Registrar> {
    buffer: Arc<Buffer<R>>,
    range: Range<usize>,
}

impl<R: Registrar> Slice<R> {
    /// The key of the region that the slice lies in.
    #[inline]
    pub fn key(&self) -> &R::Key {
        self.buffer.key()
    }

    /// Keeps the buffer from reuse until the token is completed, even if its owner is dropped.
    pub fn in_flight(self) -> (Lent<Self>, InFlight) {
        InFlight::new(self)
    }

    /// A part of the slice, with no copy.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        if start > end || end > self.len() {
            let len = self.len();
            return Err(Error::invalid(format!(
                "cannot cut {start}..{end} from a slice of {len} bytes. Stay within 0..{len}."
            )));
        }
        let base = self.range.start;
        Ok(Self { buffer: self.buffer.clone(), range: base + start..base + end })
    }
}

impl<R: Registrar> Clone for Slice<R> {
    fn clone(&self) -> Self {
        Self { buffer: self.buffer.clone(), range: self.range.clone() }
    }
}

impl<R: Registrar> Deref for Slice<R> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

impl<R: Registrar> AsRef<[u8]> for Slice<R> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<R: Registrar> fmt::Debug for Slice<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slice").field("start", &self.as_ptr()).field("len", &self.len()).finish()
    }
}
