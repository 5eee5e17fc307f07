//! Copies a file with io_uring and a pool's fixed buffers, and can be cancelled.
//!
//! ```text
//! cargo run --example uring_copy -- SOURCE NEW_FILE [SECONDS]
//! ```
//!
//! The kernel uses a buffer until its request completes, and to cancel a request does not end
//! that. A buffer that went back to the pool any sooner could be overwritten under its next user.
//! So [`InFlight`] owns each buffer until its completion, and its `drop` cancels and then waits.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{env, io, mem};

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode};
use pinhold::registrar::Uring;
use pinhold::{Buffer, Domain, Pool};

const CHUNK: usize = 64 << 10;
const DEPTH: usize = 8;
/// The `user_data` of cancellations. A read or a write uses its chunk's offset instead.
const CANCEL: u64 = u64::MAX;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let (source, target, seconds) = match &arguments[..] {
        [source, target] => (source, target, 86_400.0),
        [source, target, seconds] => (source, target, seconds.to_string_lossy().parse()?),
        _ => return Err("usage: uring_copy SOURCE NEW_FILE [SECONDS]".into()),
    };
    let time_limit = Duration::try_from_secs_f64(seconds)?;
    let (mut ring, pool) = ring_and_pool()?;
    let bytes =
        copy(&mut ring, &pool, &File::open(source)?, &File::create_new(target)?, time_limit)?;
    println!("copied {bytes} bytes");
    Ok(())
}

pub(crate) fn ring_and_pool() -> io::Result<(IoUring, Pool<Uring>)> {
    // Room for every request, and for the cancellation of each.
    let ring = IoUring::new(2 * DEPTH as u32)?;
    let domain = Domain::builder(Uring::new(&ring, 0..16)?).build()?;
    Ok((ring, Pool::builder(&domain).build()?))
}

/// Copies until `source` ends. Any early return, the time limit's too, cancels what is in flight.
pub(crate) fn copy(
    ring: &mut IoUring,
    pool: &Pool<Uring>,
    source: &File,
    target: &File,
    time_limit: Duration,
) -> io::Result<u64> {
    let began = Instant::now();
    // A pipe ignores offsets, so it can have only one read at a time.
    let depth = if source.metadata()?.is_file() { DEPTH } else { 1 };
    let mut in_flight = InFlight { ring, chunks: HashMap::new(), source, target };
    let (mut next_offset, mut copied, mut ended) = (0, 0, false);
    loop {
        while !ended && in_flight.chunks.len() < depth {
            in_flight.push(Chunk {
                buffer: pool.get(CHUNK)?,
                offset: next_offset,
                done: 0,
                writing: false,
            });
            next_offset += CHUNK as u64;
        }
        if in_flight.chunks.is_empty() {
            return Ok(copied);
        }
        let (mut chunk, moved) = in_flight.next(time_limit.saturating_sub(began.elapsed()))?;
        chunk.done += moved;
        if moved == 0 {
            if chunk.writing {
                return Err(io::ErrorKind::WriteZero.into());
            }
            ended = true;
            chunk.buffer.set_len(chunk.done)?;
        }
        if chunk.done < chunk.buffer.len() {
            in_flight.push(chunk);
        } else if !chunk.writing && chunk.done > 0 {
            in_flight.push(Chunk { done: 0, writing: true, ..chunk });
        } else {
            copied += chunk.done as u64;
        }
    }
}

/// A piece of the file, which is first read and then written, in as many requests as that takes.
struct Chunk {
    buffer: Buffer<Uring>,
    offset: u64,
    done: usize,
    writing: bool,
}

/// The requests that the kernel has, with their buffers.
struct InFlight<'a> {
    ring: &'a mut IoUring,
    chunks: HashMap<u64, Chunk>,
    source: &'a File,
    target: &'a File,
}

impl InFlight<'_> {
    /// Queues the chunk's next request.
    fn push(&mut self, mut chunk: Chunk) {
        let (slot, position) = (chunk.buffer.key().index(), chunk.offset + chunk.done as u64);
        let rest = &mut chunk.buffer[chunk.done..];
        let (start, len) = (rest.as_mut_ptr(), rest.len() as u32);
        let request = if chunk.writing {
            opcode::WriteFixed::new(Fd(self.target.as_raw_fd()), start, len, slot)
                .offset(position)
                .build()
        } else {
            opcode::ReadFixed::new(Fd(self.source.as_raw_fd()), start, len, slot)
                .offset(position)
                .build()
        };
        // SAFETY: a buffer's bytes never move, and `chunks` keeps it until the request completes.
        unsafe { self.ring.submission().push(&request.user_data(chunk.offset)) }
            .expect("there is room");
        self.chunks.insert(chunk.offset, chunk);
    }

    /// Waits for a request to complete, and gives its chunk and how many bytes it moved.
    fn next(&mut self, time_left: Duration) -> io::Result<(Chunk, usize)> {
        let began = Instant::now();
        while let Some(left) = time_left.checked_sub(began.elapsed()) {
            if let Some(completion) = self.ring.completion().next() {
                let chunk = self.chunks.remove(&completion.user_data()).expect("it is one of ours");
                let result = completion.result();
                return Ok((
                    chunk,
                    result.try_into().map_err(|_| io::Error::from_raw_os_error(-result))?,
                ));
            }
            let timeout = Timespec::from(left);
            if let Err(error) =
                self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&timeout))
                && !matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR))
            {
                return Err(error);
            }
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, "the time limit cancelled the copy"))
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        for &offset in self.chunks.keys() {
            let cancel = opcode::AsyncCancel::new(offset).build().user_data(CANCEL);
            // SAFETY: a cancellation names no memory.
            unsafe { self.ring.submission().push(&cancel) }.expect("there is room");
        }
        // Each request completes, cancelled or not, and so does its cancellation.
        let mut awaited = 2 * self.chunks.len();
        while awaited > 0 {
            if self
                .ring
                .submit_and_wait(1)
                .is_err_and(|error| error.kind() != io::ErrorKind::Interrupted)
            {
                // The kernel may use the buffers at any later time, so they are never reused.
                return mem::forget(mem::take(&mut self.chunks));
            }
            for completion in self.ring.completion() {
                self.chunks.remove(&completion.user_data());
                awaited -= 1;
            }
        }
    }
}
