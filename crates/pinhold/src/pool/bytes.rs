//! Buffers in the `bytes` crate's terms.

use bytes::buf::UninitSlice;
use bytes::{BufMut, Bytes};

use super::buffer::{Buffer, Slice};
use super::vec_buffer::VecBuffer;
use crate::Registrar;

/// Nothing is copied, and [`Domain::lookup`](crate::Domain::lookup) still finds the key.
impl<R: Registrar> From<Buffer<R>> for Bytes {
    fn from(buffer: Buffer<R>) -> Self {
        Self::from_owner(buffer)
    }
}

/// Nothing is copied.
impl<R: Registrar> From<Slice<R>> for Bytes {
    fn from(slice: Slice<R>) -> Self {
        Self::from_owner(slice)
    }
}

/// Writes append, up to the capacity, so [`Buffer::clear`] a new buffer first.
// SAFETY: the chunk is all that remains, and advancing adds exactly those bytes to the buffer.
unsafe impl<R: Registrar> BufMut for Buffer<R> {
    fn remaining_mut(&self) -> usize {
        self.capacity() - self.len()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        // The trait has no way to return an error, and asks for a panic.
        self.set_len(self.len().saturating_add(count)).expect("advanced beyond the capacity");
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        UninitSlice::new(self.spare_capacity_mut())
    }
}

/// Nothing is copied.
impl<R: Registrar> From<VecBuffer<R>> for Bytes {
    fn from(buffer: VecBuffer<R>) -> Self {
        Self::from_owner(buffer)
    }
}

/// Writes append, up to the capacity.
// SAFETY: the chunk is all that remains, and advancing adds exactly those bytes to the buffer.
unsafe impl<R: Registrar> BufMut for VecBuffer<R> {
    fn remaining_mut(&self) -> usize {
        self.capacity() - self.len()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the trait's caller has written those bytes.
        let advanced = unsafe { self.set_len(self.len().saturating_add(count)) };
        advanced.expect("advanced beyond the capacity");
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        let len = self.len();
        // SAFETY: the capacity is this buffer's, and an `UninitSlice` lets nobody read it.
        UninitSlice::new(&mut unsafe { self.as_raw_capacity().as_mut() }[len..])
    }
}
