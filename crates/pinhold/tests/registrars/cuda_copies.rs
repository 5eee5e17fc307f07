//! The simulated GPU as a device that takes CUDA's keys.

use std::io;

use pinhold::registrar::CudaKey;
use pinhold_loopback::Loopback;
use pinhold_testkit::FakeCuda;

/// The other side of each copy is a buffer of its own, where no registration ever was.
pub struct Copies(FakeCuda, Vec<u8>);

impl Copies {
    pub fn new(fake: FakeCuda) -> Self {
        Self(fake, vec![0; 1 << 20])
    }

    /// The driver copies any memory, so this fails unless it has found one side pinned.
    ///
    /// # Safety
    ///
    /// As for [`FakeCuda::relay`].
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) -> io::Result<()> {
        let before = self.0.get(c"PINNED_BYTES_COPIED");
        // SAFETY: the caller's word.
        unsafe { self.0.relay(from, to, len) }?;
        let was_pinned = self.0.get(c"PINNED_BYTES_COPIED") == before + len;
        was_pinned.then_some(()).ok_or_else(|| io::Error::other("the memory is not pinned"))
    }
}

impl Loopback for Copies {
    type Key = CudaKey;

    fn read_into(&mut self, start: *const u8, _: &CudaKey, bytes: &mut [u8]) -> io::Result<()> {
        let other = self.1[..bytes.len()].as_mut_ptr();
        // SAFETY: the tests read only memory that is mapped.
        unsafe { self.copy(start, other, bytes.len()) }?;
        bytes.copy_from_slice(&self.1[..bytes.len()]);
        Ok(())
    }

    unsafe fn write(&mut self, start: *mut u8, _: &CudaKey, bytes: &[u8]) -> io::Result<()> {
        self.1[..bytes.len()].copy_from_slice(bytes);
        // SAFETY: the caller's word.
        unsafe { self.copy(self.1.as_ptr(), start, bytes.len()) }
    }
}
