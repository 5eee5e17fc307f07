//! Reading many pieces of files at once, through io_uring or else on threads.
//!
//! The reads land in private memory, and never in the arena. A direct read goes on after its process
//! is killed, and would write to a block that another client has by then.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use io_uring::{IoUring, opcode, types};

use super::files;
use crate::memory::{limits, placement};
use crate::registrar::Uring;
use crate::runtime::background::with_helpers;
use crate::sys::map::Mapping;
use crate::sys::sync::lock;
use crate::{Buffer, Domain, Pool};

/// The most reads in flight.
const DEPTH: usize = 64;
const STAGING_LEN: usize = 8 << 20;
/// The longest piece.
pub(super) const PIECE_LEN: usize = 256 << 10;
/// The largest alignment that direct reads are used with.
pub(super) const MAX_DIRECT_ALIGN: usize = 4096;
/// The most threads that read at once where there is no io_uring.
const THREADS: usize = 16;
/// Staging is registered only if this much may be locked. A small limit is left to the program.
const AMPLE_MEMLOCK: usize = 1 << 30;

/// Some bytes of a file, which may end before they do.
pub(super) struct Piece {
    pub(super) file: Arc<File>,
    /// The alignment that the file's reads need.
    pub(super) align: usize,
    pub(super) bytes: Range<usize>,
}

impl Piece {
    fn aligned(&self) -> Range<usize> {
        self.bytes.start / self.align * self.align..self.bytes.end.next_multiple_of(self.align)
    }

    fn read(&self, room: &mut [u8]) -> io::Result<usize> {
        let aligned = self.aligned();
        files::read(&self.file, &mut room[..aligned.len()], aligned.start, self.align)
    }

    /// The piece's own bytes, of the `len` that were read into `room`.
    fn within<'a>(&self, room: &'a [u8], len: usize) -> &'a [u8] {
        let start = self.bytes.start % self.align;
        &room[start.min(len)..(start + self.bytes.len()).min(len)]
    }
}

/// The source of the pieces, and where their bytes go. Each has a number that the source gives it.
pub(super) trait Errand {
    /// After `None` it is asked again, if another piece arrives.
    fn next(&mut self) -> Option<(usize, Piece)>;
    fn arrived(&mut self, number: usize, piece: &Piece, bytes: io::Result<&[u8]>);
}

enum Staging {
    Plain(Mapping),
    Registered(Buffer<Uring>),
}

/// What one thread needs to read. The ring is made for its first batch.
pub(super) struct BatchReader {
    staging: Staging,
    ring: Option<IoUring>,
}

pub(super) fn new_ring() -> io::Result<IoUring> {
    let ring = IoUring::builder().dontfork().build(DEPTH as u32)?;
    // A filter may allow the first call and refuse this one.
    ring.submit().map(|_| ring)
}

impl BatchReader {
    pub(super) fn new() -> io::Result<Self> {
        let staging = Mapping::transparent_huge(STAGING_LEN, placement::huge_pages().size)
            .or_else(|_| Mapping::anonymous(STAGING_LEN))?;
        Ok(Self { staging: Staging::Plain(staging), ring: None })
    }

    /// Readies the reader for batches through io_uring.
    pub(super) fn add_ring(&mut self) -> io::Result<()> {
        if self.ring.is_none() {
            let ring = self.ring.insert(new_ring()?);
            let registered = || {
                let domain = Domain::builder(Uring::new(&*ring, 0..1)?).build()?;
                Pool::builder(&domain).class(STAGING_LEN, 1).build()?.get(STAGING_LEN)
            };
            // Reads work without registered buffers too, for more CPU time.
            if limits::memlock().is_none_or(|limit| limit >= AMPLE_MEMLOCK)
                && let Ok(buffer) = registered()
            {
                self.staging = Staging::Registered(buffer);
            }
        }
        Ok(())
    }

    fn start(&mut self) -> NonNull<u8> {
        match &mut self.staging {
            Staging::Plain(mapping) => mapping.start(),
            Staging::Registered(buffer) => NonNull::from(&mut **buffer).cast(),
        }
    }

    /// Reads all the errand's pieces, of which none is longer than `longest`. After an error, the
    /// reader is gone, and some pieces have not arrived.
    pub(super) fn run(
        mut self,
        longest: usize,
        is_batch: bool,
        errand: &mut impl Errand,
    ) -> io::Result<Self> {
        assert!(longest <= PIECE_LEN);
        let room = longest.next_multiple_of(MAX_DIRECT_ALIGN) + MAX_DIRECT_ALIGN;
        // New reads start before the last ones are copied out, which takes twice the rooms.
        let (start, rooms) = (self.start(), (STAGING_LEN / room).min(2 * DEPTH));
        if !is_batch || self.ring.is_none() {
            // SAFETY: the staging is this long and is the reader's alone, and no read is in flight.
            let staging = unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), rooms * room) };
            read_on_threads(staging, room, errand);
            return Ok(self);
        }
        // After an error or a panic, reads may be in flight, so their memory is never freed.
        let mut this = ManuallyDrop::new(self);
        let Self { staging, ring } = &mut *this;
        let fixed = match staging {
            Staging::Registered(buffer) => Some(buffer.key().index()),
            Staging::Plain(_) => None,
        };
        let ring = ring.as_mut().expect("it was checked above");
        // SAFETY: the staging has that many rooms, and is leaked unless the call succeeds.
        unsafe { read_on_ring(ring, fixed, start, room, rooms, errand) }?;
        Ok(ManuallyDrop::into_inner(this))
    }
}

/// # Safety
///
/// The `rooms` rooms of `room` bytes from `start` are for this call alone. Unless it returns `Ok`, they
/// are never used again. If the ring has a `fixed` buffer, they lie in that.
unsafe fn read_on_ring(
    ring: &mut IoUring,
    fixed: Option<u16>,
    start: NonNull<u8>,
    room: usize,
    rooms: usize,
    errand: &mut impl Errand,
) -> io::Result<()> {
    let mut flights = Vec::from_iter((0..rooms).map(|_| None));
    let (mut free, mut ended) = (Vec::from_iter((0..rooms).rev()), Vec::<(usize, i32)>::new());
    let room_at = |index: usize| start.as_ptr().wrapping_add(index * room);
    loop {
        while rooms - free.len() - ended.len() < DEPTH
            && let Some(&index) = free.last()
            && let Some((number, piece)) = errand.next()
        {
            let (fd, bytes) = (types::Fd(piece.file.as_raw_fd()), piece.aligned());
            assert!(bytes.len() <= room);
            let (to, len, at) = (room_at(index), bytes.len() as u32, bytes.start as u64);
            let read = match fixed {
                Some(buffer) => opcode::ReadFixed::new(fd, to, len, buffer).offset(at).build(),
                None => opcode::Read::new(fd, to, len).offset(at).build(),
            };
            // SAFETY: the room is this read's until its completion, and `flights` keeps the file open.
            let pushed = unsafe { ring.submission().push(&read.user_data(index as u64)) };
            pushed.expect("the queue has a place for each read in flight");
            flights[index] = Some((number, piece));
            free.pop();
        }
        if free.len() == rooms {
            return Ok(());
        }
        match ring.submit_and_wait(ended.is_empty().into()) {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN)) => {
                return Err(error);
            }
            _ => {}
        }
        for (index, result) in ended.drain(..) {
            let (number, piece) = flights[index].take().expect("each read completes once");
            // SAFETY: the room's read has ended, so nothing else uses it.
            let room = unsafe { std::slice::from_raw_parts_mut(room_at(index), room) };
            let len = match usize::try_from(result) {
                Ok(len) if piece.within(room, len).len() == piece.bytes.len() => Ok(len),
                // A plain read tells the end of the file from a short read, and gives the true error.
                _ => piece.read(room),
            };
            errand.arrived(number, &piece, len.map(|len| piece.within(room, len)));
            free.push(index);
        }
        ended.extend(ring.completion().map(|it| (it.user_data() as usize, it.result())));
    }
}

/// Reads in rounds that fill the staging. Only the calling thread runs the errand.
fn read_on_threads(staging: &mut [u8], room: usize, errand: &mut impl Errand) {
    loop {
        let job = |room| errand.next().map(|(number, piece)| (number, piece, room, Ok(0)));
        let mut round = Vec::from_iter(staging.chunks_exact_mut(room).map_while(job));
        // Starting a thread takes about as long as a fast read, so each gets a few.
        let Some(helpers) = round.len().checked_sub(1).map(|others| others.div_ceil(4)) else {
            return;
        };
        let jobs = Mutex::new(round.iter_mut());
        let work = || {
            for (_, piece, room, len) in std::iter::from_fn(|| lock(&jobs).next()) {
                *len = piece.read(room);
            }
        };
        with_helpers(c"pinhold-reading", helpers.min(THREADS - 1), &work, work);
        for (number, piece, room, len) in round {
            errand.arrived(number, &piece, len.map(|len| piece.within(room, len)));
        }
    }
}
