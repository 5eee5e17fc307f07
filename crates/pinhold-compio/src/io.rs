//! Reads and writes of whole buffers.

use std::io;
use std::os::fd::AsFd;

use compio::BufResult;
use compio::driver::{SharedFd, ToSharedFd};

use crate::buffer::FixedBuffer;
use crate::op::{Direction, FixedOp};

/// I/O with fixed buffers, on any of compio's files, sockets and pipes. Each call gives its buffer
/// back, also with an error.
///
/// If a future is dropped, the operation is cancelled, but it may have transferred some bytes. A
/// write to a socket or a pipe whose reader is gone raises `SIGPIPE`, which Rust programs ignore.
pub trait FixedIo<T: AsFd + 'static>: ToSharedFd<T> {
    /// Appends up to `len` bytes to `buffer`, which must have room for them, and returns how many.
    /// If `len` is not 0, then 0 means the end of the stream.
    fn read_fixed(
        &self,
        buffer: FixedBuffer,
        len: usize,
    ) -> impl Future<Output = BufResult<usize, FixedBuffer>> {
        read(self.to_shared_fd(), buffer, len, None)
    }

    /// The same, from that position in a file.
    fn read_fixed_at(
        &self,
        buffer: FixedBuffer,
        len: usize,
        position: u64,
    ) -> impl Future<Output = BufResult<usize, FixedBuffer>> {
        read(self.to_shared_fd(), buffer, len, Some(position))
    }

    /// Writes all of `buffer`. After an error, some of it may have been written.
    fn write_all_fixed(
        &self,
        buffer: FixedBuffer,
    ) -> impl Future<Output = BufResult<(), FixedBuffer>> {
        write_all(self.to_shared_fd(), buffer, None)
    }

    /// The same, at that position in a file.
    fn write_all_fixed_at(
        &self,
        buffer: FixedBuffer,
        position: u64,
    ) -> impl Future<Output = BufResult<(), FixedBuffer>> {
        write_all(self.to_shared_fd(), buffer, Some(position))
    }
}

impl<T: AsFd + 'static, S: ToSharedFd<T>> FixedIo<T> for S {}

async fn read<T: AsFd + 'static>(
    file: SharedFd<T>,
    buffer: FixedBuffer,
    len: usize,
    position: Option<u64>,
) -> BufResult<usize, FixedBuffer> {
    let (old, room) = (buffer.len(), buffer.capacity() - buffer.len());
    if len > room {
        let message = format!(
            "cannot read {len} bytes into a buffer with room for {room}. Clear it, or get a larger one."
        );
        return BufResult(Err(io::Error::new(io::ErrorKind::InvalidInput, message)), buffer);
    }
    let BufResult(result, mut buffer) =
        FixedOp::run(file, Direction::Read, (buffer, old..old + len), position).await;
    if let Ok(count) = result {
        // SAFETY: the kernel has just written that many bytes behind the old ones.
        unsafe { buffer.bytes.set_len(old + count) }.expect("they were within the capacity");
    }
    BufResult(result, buffer)
}

async fn write_all<T: AsFd + 'static>(
    file: SharedFd<T>,
    mut buffer: FixedBuffer,
    position: Option<u64>,
) -> BufResult<(), FixedBuffer> {
    let mut done = 0;
    while done < buffer.len() {
        let (rest, at) = (done..buffer.len(), position.map(|at| at.saturating_add(done as u64)));
        let result;
        BufResult(result, buffer) =
            FixedOp::run(file.clone(), Direction::Write, (buffer, rest), at).await;
        match result {
            Ok(0) => return BufResult(Err(io::ErrorKind::WriteZero.into()), buffer),
            Ok(count) => done += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return BufResult(Err(error), buffer),
        }
    }
    BufResult(Ok(()), buffer)
}
