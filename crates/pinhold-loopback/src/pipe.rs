//! Plain system calls on a pipe.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

use pinhold::registrar::MlockKey;

use crate::transfer::{Loopback, pieces, whole};

/// A pipe that never blocks, and is empty between transfers.
#[derive(Debug)]
pub(crate) struct Pipe {
    pub(crate) reader: File,
    pub(crate) writer: File,
    /// A write of up to this many bytes goes in whole.
    pub(crate) capacity: usize,
}

impl Pipe {
    pub(crate) fn new() -> io::Result<Self> {
        let mut ends = [0; 2];
        // SAFETY: `ends` has room for both descriptors, which are new and so ours alone.
        unsafe {
            if libc::pipe2(ends.as_mut_ptr(), libc::O_CLOEXEC | libc::O_NONBLOCK) != 0 {
                return Err(io::Error::last_os_error());
            }
            let [reader, writer] = ends.map(|end| File::from_raw_fd(end));
            let capacity = libc::fcntl(ends[0], libc::F_GETPIPE_SZ);
            let capacity = capacity.try_into().map_err(|_| io::Error::last_os_error())?;
            Ok(Self { reader, writer, capacity })
        }
    }

    /// Throws away what a failed transfer left.
    pub(crate) fn drain(&self) {
        // The read always ends in `WouldBlock`.
        let _ = (&self.reader).read_to_end(&mut Vec::new());
    }
}

/// The loopback for [`Mlock`](pinhold::registrar::Mlock), which has no device: the kernel copies
/// through a pipe, from whatever is mapped now. So it cannot show a stale key.
#[derive(Debug)]
pub struct PipeLoopback(Pipe);

impl PipeLoopback {
    /// Makes the pipe.
    pub fn new() -> io::Result<Self> {
        Pipe::new().map(Self)
    }

    /// # Safety
    ///
    /// The caller may write `len` bytes at `to`. The kernel checks `from`.
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) -> io::Result<()> {
        let (reader, writer) = (self.0.reader.as_raw_fd(), self.0.writer.as_raw_fd());
        let count = |result: isize| result.try_into().map_err(|_| io::Error::last_os_error());
        // SAFETY: the caller may write at `to`, and the kernel checks `from`.
        let copied = pieces(len, self.0.capacity).try_for_each(|(offset, len)| unsafe {
            whole(count(libc::write(writer, from.wrapping_add(offset).cast(), len)), len)?;
            whole(count(libc::read(reader, to.wrapping_add(offset).cast(), len)), len)
        });
        copied.inspect_err(|_| self.0.drain())
    }
}

impl Loopback for PipeLoopback {
    type Key = MlockKey;

    #[expect(clippy::not_unsafe_ptr_arg_deref, reason = "only the kernel follows `start`")]
    fn read_into(&mut self, start: *const u8, _: &MlockKey, bytes: &mut [u8]) -> io::Result<()> {
        // SAFETY: `bytes` is borrowed for writing.
        unsafe { self.copy(start, bytes.as_mut_ptr(), bytes.len()) }
    }

    unsafe fn write(&mut self, start: *mut u8, _: &MlockKey, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: the caller may write the range at `start`.
        unsafe { self.copy(bytes.as_ptr(), start, bytes.len()) }
    }
}
