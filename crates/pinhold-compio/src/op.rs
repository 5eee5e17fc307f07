//! One `READ_FIXED` or `WRITE_FIXED`, as an operation of compio's driver.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use compio::BufResult;
use compio::driver::{Extra, IourOpCode, OpEntry, SharedFd};
use io_uring::opcode::{ReadFixed, WriteFixed};
use io_uring::types::Fd;

use crate::buffer::FixedBuffer;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// The driver owns it from its submission to its completion, also if its future is dropped.
pub(crate) struct FixedOp<T: AsFd> {
    file: SharedFd<T>,
    direction: Direction,
    /// It is `None` only on the way out.
    buffer: Option<FixedBuffer>,
    /// The part of the buffer's capacity to transfer.
    range: Range<usize>,
    position: u64,
    /// The kernel may have the operation, and no completion has been seen.
    is_in_flight: bool,
}

impl<T: AsFd + 'static> FixedOp<T> {
    /// Transfers at most `range` of the buffer, at `position` or else at the file's own position.
    /// It leaves the buffer's length as it is.
    pub(crate) async fn run(
        file: SharedFd<T>,
        direction: Direction,
        (buffer, range): (FixedBuffer, Range<usize>),
        position: Option<u64>,
    ) -> BufResult<usize, FixedBuffer> {
        assert!(range.start <= range.end && range.end <= buffer.capacity());
        if let Some(position) = position.filter(|&position| i64::try_from(position).is_err()) {
            let message = format!("no file has the position {position}. Give one below 2^63.");
            return BufResult(Err(io::Error::new(io::ErrorKind::InvalidInput, message)), buffer);
        }
        let (buffer, position) = (Some(buffer), position.unwrap_or(u64::MAX));
        let op = Self { file, direction, buffer, range, position, is_in_flight: false };
        let BufResult(result, mut op) = compio::runtime::submit(op).await;
        BufResult(result.map_err(explain), op.buffer.take().expect("the operation has it"))
    }
}

fn explain(error: io::Error) -> io::Error {
    /// It has this number on every architecture.
    const EFAULT: i32 = 14;
    if error.raw_os_error() != Some(EFAULT) {
        return error;
    }
    let message = "the buffer is not registered with this runtime's ring. Take it from a \
                   `FixedPool` that was built for this runtime.";
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

// SAFETY: the operation owns the descriptor and the buffer, whose bytes do not move with it. If it
// is dropped before its completion, the buffer is abandoned or leaked.
unsafe impl<T: AsFd> IourOpCode for FixedOp<T> {
    type Control = ();

    fn create_entry(&mut self, (): &mut ()) -> OpEntry {
        self.is_in_flight = true;
        let bytes = &mut self.buffer.as_mut().expect("the operation has it").bytes;
        let start = bytes.as_raw_capacity().cast::<u8>().as_ptr().wrapping_add(self.range.start);
        let (file, slot) = (Fd(self.file.as_fd().as_raw_fd()), bytes.key().index());
        let len = u32::try_from(self.range.len()).expect("a fixed buffer has at most 1 GiB");
        OpEntry::Submission(match self.direction {
            Direction::Read => ReadFixed::new(file, start, len, slot).offset(self.position).build(),
            Direction::Write => {
                WriteFixed::new(file, start, len, slot).offset(self.position).build()
            }
        })
    }

    fn call_blocking(&mut self, (): &mut ()) -> io::Result<usize> {
        Err(unsupported())
    }

    unsafe fn set_result(&mut self, (): &mut (), _: &io::Result<usize>, _: &Extra) {
        self.is_in_flight = false;
    }
}

fn unsupported() -> io::Error {
    let message = "this runtime has no fixed buffers. Use the runtime that the pool was built for.";
    io::Error::new(io::ErrorKind::Unsupported, message)
}

// SAFETY: it fails at once, and gives nothing to the kernel.
#[cfg(feature = "polling")]
unsafe impl<T: AsFd> compio::driver::PollOpCode for FixedOp<T> {
    type Control = ();

    fn pre_submit(&mut self, (): &mut ()) -> io::Result<compio::driver::Decision> {
        Err(unsupported())
    }

    fn operate(&mut self, (): &mut ()) -> std::task::Poll<io::Result<usize>> {
        Err(unsupported()).into()
    }
}

impl<T: AsFd> Drop for FixedOp<T> {
    fn drop(&mut self) {
        // Only a driver that is shutting down drops an operation without its result.
        match self.buffer.take().filter(|_| self.is_in_flight) {
            Some(buffer) if uses_pinned_pages(self.file.as_fd()) => buffer.abandon(),
            Some(buffer) => buffer.leak(),
            None => {}
        }
    }
}

/// Whether the kernel is known to reach a fixed buffer only through its pinned pages. For a file
/// that lacks `read_iter` or `write_iter`, it uses the buffer's address, whatever is mapped there by
/// then. inotify is one, as are many character devices and files of `/proc`, which have no blocks.
fn uses_pinned_pages(file: BorrowedFd<'_>) -> bool {
    file.try_clone_to_owned().and_then(|file| File::from(file).metadata()).is_ok_and(|facts| {
        let kind = facts.file_type();
        kind.is_socket()
            || kind.is_fifo()
            || kind.is_block_device()
            || kind.is_file() && facts.blocks() > 0
    })
}
