//! Fixed-buffer I/O on an io_uring.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{fmt, io};

use io_uring::squeue::{Entry, Flags};
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};
use pinhold::registrar::UringKey;

use crate::pipe::Pipe;
use crate::transfer::{Loopback, pieces, whole};

/// The loopback for [`Uring`](pinhold::registrar::Uring): `WRITE_FIXED` into a pipe, and
/// `READ_FIXED` out of it. It is [`AsFd`], so it can be given to `Uring::new` as the ring.
///
/// A pipe is served on the calling thread, where a write to a file would go to a kernel worker.
pub struct RingLoopback {
    ring: IoUring,
    pipe: Pipe,
}

impl RingLoopback {
    /// Makes a ring that any thread may use.
    pub fn new() -> io::Result<Self> {
        Self::on(IoUring::new(32)?)
    }

    /// Uses `ring`, which has two entries or more and no I/O in flight.
    pub fn on(ring: IoUring) -> io::Result<Self> {
        if ring.params().sq_entries() < 2 {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the ring needs two entries"));
        }
        Ok(Self { ring, pipe: Pipe::new()? })
    }

    /// Moves `len` bytes through the pipe, with the write and the read that `steps` gives for the
    /// pipe's ends and a piece's offset and length.
    ///
    /// # Safety
    ///
    /// The caller may write the memory that the reads name.
    unsafe fn copy(
        &mut self,
        len: usize,
        steps: impl Fn([Fd; 2], usize, u32) -> [Entry; 2],
    ) -> io::Result<()> {
        // Entries cannot be taken back, and any that are left name memory that is no longer
        // borrowed.
        if !self.ring.submission().is_empty() {
            return Err(io::Error::other(
                "the ring refused an earlier submission, and is given up",
            ));
        }
        let ends = [&self.pipe.writer, &self.pipe.reader].map(|end| Fd(end.as_raw_fd()));
        let batch = self.ring.params().sq_entries() as usize / 2 * self.pipe.capacity;
        for (first, len) in pieces(len, batch) {
            let (mut queue, count) = (self.ring.submission(), 2 * len.div_ceil(self.pipe.capacity));
            for (offset, len) in pieces(len, self.pipe.capacity) {
                for step in steps(ends, first + offset, len as u32) {
                    // The steps form one chain, so each finds the pipe as the last one left it. A
                    // chain whose end still asks for a link would go to a kernel worker.
                    let link =
                        if queue.len() + 1 < count { Flags::IO_LINK } else { Flags::empty() };
                    let step = step.flags(link).user_data(len as u64);
                    // SAFETY: the caller may write the memory, and `finish` waits for every step.
                    unsafe { queue.push(&step) }.expect("a batch fits the queue");
                }
            }
            drop(queue);
            self.finish(count).inspect_err(|_| self.pipe.drain())?;
        }
        Ok(())
    }

    /// Submits the queue, waits for all `count` completions, and gives the first failure.
    fn finish(&mut self, mut count: usize) -> io::Result<()> {
        let mut outcome = Ok(());
        while count > 0 {
            if let Err(error) = self.ring.submit_and_wait(count)
                && error.kind() != io::ErrorKind::Interrupted
            {
                return Err(error);
            }
            for completion in self.ring.completion() {
                let result = completion.result();
                let moved = result.try_into().map_err(|_| io::Error::from_raw_os_error(-result));
                outcome = outcome.and(whole(moved, completion.user_data() as usize));
                count -= 1;
            }
        }
        outcome
    }
}

impl Loopback for RingLoopback {
    type Key = UringKey;

    fn read_into(&mut self, start: *const u8, key: &UringKey, bytes: &mut [u8]) -> io::Result<()> {
        let to = bytes.as_mut_ptr();
        let steps = |[writer, reader]: [Fd; 2], offset, len| {
            [
                opcode::WriteFixed::new(writer, start.wrapping_add(offset), len, key.index())
                    .build(),
                opcode::Read::new(reader, to.wrapping_add(offset), len).build(),
            ]
        };
        // SAFETY: `bytes` is borrowed for writing.
        unsafe { self.copy(bytes.len(), steps) }
    }

    unsafe fn write(&mut self, start: *mut u8, key: &UringKey, bytes: &[u8]) -> io::Result<()> {
        let steps = |[writer, reader]: [Fd; 2], offset: usize, len| {
            [
                opcode::Write::new(writer, bytes[offset..].as_ptr(), len).build(),
                opcode::ReadFixed::new(reader, start.wrapping_add(offset), len, key.index())
                    .build(),
            ]
        };
        // SAFETY: the caller may write the range at `start`.
        unsafe { self.copy(bytes.len(), steps) }
    }
}

impl AsFd for RingLoopback {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

impl fmt::Debug for RingLoopback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RingLoopback").field("ring", &self.as_fd()).finish_non_exhaustive()
    }
}
