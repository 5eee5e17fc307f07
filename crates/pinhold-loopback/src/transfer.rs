//! What every device offers, and the steps that their transfers share.

use std::io;

/// A device whose other end is this process. Each call returns when its I/O is over, and an error
/// leaves the loopback usable.
#[doc(hidden)]
pub trait Loopback: Send {
    /// The key of the registrar that goes with this device.
    type Key;

    /// Fills `bytes` with what the device sees at `start` through `key`.
    fn read_into(&mut self, start: *const u8, key: &Self::Key, bytes: &mut [u8]) -> io::Result<()>;

    /// Makes the device write `bytes` at `start` through `key`.
    ///
    /// # Safety
    ///
    /// The caller may write that range, and the pages that `key` pinned for it.
    unsafe fn write(&mut self, start: *mut u8, key: &Self::Key, bytes: &[u8]) -> io::Result<()>;

    /// The `len` bytes that the device sees at `start` through `key`.
    fn read(&mut self, start: *const u8, len: usize, key: &Self::Key) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_into(start, key, &mut bytes)?;
        Ok(bytes)
    }
}

/// The offset and the length of each piece of `len` bytes, where none is longer than `most`.
pub(crate) fn pieces(len: usize, most: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(most).map(move |offset| (offset, most.min(len - offset)))
}

/// Checks that a read or a write moved all of its `len` bytes.
pub(crate) fn whole(moved: io::Result<usize>, len: usize) -> io::Result<()> {
    match moved? {
        moved if moved == len => Ok(()),
        moved => Err(io::Error::other(format!("the device moved {moved} of {len} bytes"))),
    }
}
