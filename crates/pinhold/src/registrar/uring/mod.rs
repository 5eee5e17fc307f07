//! io_uring's fixed buffers.

mod lag;
#[cfg(all(test, loom))]
mod loom_tests;
mod reservation;
mod ring;
mod setup;

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::{fmt, io, mem};

use super::failure::{explain, left_registered, refuse_if_forked};
use super::{access::Access, interface::Registrar, limits::Limits};
use crate::runtime::callback::say;
use crate::runtime::fork::Generation;
use crate::sys::sync::lock;
use crate::sys::{page_span, version};
use crate::{ByteSize, Error, Result};
use reservation::Reservation;
use ring::{EMPTY, Ring};

const MAX_SLOTS: u16 = 1 << 14;
/// Some kernels take more. One limit for all keeps a program's behaviour the same on each.
const MAX_REGION_LEN: usize = 1 << 30;

/// Registers regions as fixed buffers of the caller's io_uring, one slot for each.
///
/// It needs Linux 5.13. The kernel pins pages for writing whatever the [`Access`], so it refuses
/// read-only memory. A `SINGLE_ISSUER` ring is recognised, and reported in the [`Limits`].
///
/// Before Linux 6.4, ended regions count against the memlock limit for another second. A
/// registration that meets the limit then waits for them, for up to two seconds.
///
/// [`Uring::new`] keeps the ring open. For a ring that a runtime owns and closes, use
/// [`Uring::weak`].
///
/// The ring of the `io-uring` crate is [`AsFd`] only with that crate's `io_safety` feature.
///
/// ```no_run
/// use pinhold::registrar::Uring;
///
/// let ring = io_uring::IoUring::new(64)?;
/// let registrar = Uring::new(&ring, 0..1024)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Uring {
    rings: Vec<Ring>,
    reservations: Vec<Reservation>,
    slots: Range<u16>,
    /// Slots are reused oldest first, so that I/O with an ended key meets an empty slot and fails.
    free: Mutex<VecDeque<u16>>,
    limits: Limits,
    kernel_lags: bool,
    made_in: Generation,
}

/// The key of [`Uring`]: a slot in the table of fixed buffers.
#[derive(Debug)]
pub struct UringKey {
    index: u16,
}

impl UringKey {
    /// The key for a slot that the caller has filled itself, to give to
    /// [`Domain::adopt`](crate::Domain::adopt). The slot must lie outside the registrar's range.
    pub fn from_index(index: u16) -> Self {
        Self { index }
    }

    /// The `buf_index` for `READ_FIXED`, `WRITE_FIXED` and the like, on any of the rings.
    #[inline]
    pub fn index(&self) -> u16 {
        self.index
    }
}

impl Uring {
    /// A registrar that may use `slots` of the ring's table of fixed buffers.
    ///
    /// A ring without a table gets one of `slots.end` slots, and keeps it for good. In a table
    /// that is there already, other slots are left alone. The ring stays open until the registrar
    /// is dropped, and so do its requests. If its owner closes it in order to end them, as
    /// runtimes do, use [`Uring::weak`].
    ///
    /// # Errors
    ///
    /// If `slots` is empty, ends past 16,384 or the ring's table, or overlaps another registrar's;
    /// if the ring is still disabled, or is `SINGLE_ISSUER` and another thread's.
    pub fn new(ring: impl AsFd, slots: Range<u16>) -> Result<Self> {
        Self::with_rings([ring], slots)
    }

    /// As [`Uring::new`], for several rings. A region has the same slot in each, so one key serves
    /// them all. The kernel charges its pages once for each ring, and so does the budget.
    pub fn with_rings(
        rings: impl IntoIterator<Item = impl AsFd>,
        slots: Range<u16>,
    ) -> Result<Self> {
        Self::on(rings.into_iter().map(|ring| setup::own(ring.as_fd())), slots)
    }

    /// As [`Uring::new`], but it does not keep the ring open. Once that descriptor is closed,
    /// registering fails and deregistering has nothing to do. A later file with its number is never
    /// taken for the ring. It needs Linux 5.16.
    pub fn weak(ring: impl AsFd, slots: Range<u16>) -> Result<Self> {
        Self::weak_with_rings([ring], slots)
    }

    /// As [`Uring::with_rings`], but weak. It goes on with the rings that are still open.
    pub fn weak_with_rings(
        rings: impl IntoIterator<Item = impl AsFd>,
        slots: Range<u16>,
    ) -> Result<Self> {
        Self::on(rings.into_iter().map(|ring| setup::weak(ring.as_fd())), slots)
    }

    fn on(rings: impl Iterator<Item = Result<Ring>>, slots: Range<u16>) -> Result<Self> {
        if slots.is_empty() || slots.end > MAX_SLOTS {
            return Err(Error::invalid(format!(
                "cannot use slots {slots:?} of a ring: give one or more, within 0..{MAX_SLOTS}."
            )));
        }
        let attached = rings.map(|ring| setup::attach(ring?, &slots));
        let (rings, reservations): (Vec<_>, Vec<_>) = attached.collect::<Result<_>>()?;
        if rings.is_empty() {
            return Err(Error::invalid("cannot register with no ring: give at least one."));
        }
        let mut limits = Limits::default()
            .with_max_region_len(MAX_REGION_LEN)
            .with_max_regions(slots.len())
            .without_splits()
            .without_verbs();
        if setup::any_single_issuer(&rings, slots.start)? {
            limits = limits.on_this_thread_only();
        }
        Ok(Self {
            rings,
            reservations: reservations.into_iter().flatten().collect(),
            free: Mutex::new(slots.clone().collect()),
            slots,
            limits,
            kernel_lags: !version::is_at_least(6, 4),
            made_in: Generation::current(),
        })
    }

    fn take_slot(&self) -> io::Result<u16> {
        let (slot, slots) = (lock(&self.free).pop_front(), &self.slots);
        slot.ok_or_else(|| {
            let message = format!(
                "all {} slots ({slots:?}) of the ring's table are in use. Give `Uring::new` a \
                 wider range of slots (up to {MAX_SLOTS}), or hold fewer regions at once",
                slots.len(),
            );
            io::Error::new(io::ErrorKind::StorageFull, message)
        })
    }

    /// Empties `slot` in each of `rings`, even after one has failed. The slot is free again only if
    /// all succeed.
    fn release_slot(&self, slot: u16, rings: &[Ring]) -> io::Result<()> {
        let mut outcome = Ok(());
        for ring in rings {
            outcome = outcome.and(unless_closed(ring.set(slot, &EMPTY)).map(drop));
            self.kernel_lags.then(lag::note_release);
        }
        outcome.map(|()| lock(&self.free).push_back(slot)).map_err(in_words)
    }
}

impl Registrar for Uring {
    type Key = UringKey;

    unsafe fn register(&self, start: NonNull<u8>, len: usize, _: Access) -> io::Result<UringKey> {
        refuse_if_forked(self.made_in, "ring")?;
        if len > MAX_REGION_LEN {
            let message = format!("a fixed buffer holds at most {}", ByteSize(MAX_REGION_LEN));
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let index = self.take_slot()?;
        let region = libc::iovec { iov_base: start.as_ptr().cast(), iov_len: len };
        let mut any_is_open = false;
        for (done, ring) in self.rings.iter().enumerate() {
            match unless_closed(lag::outwait(|| ring.set(index, &region))).map_err(in_words) {
                Ok(is_open) => any_is_open |= is_open,
                Err(error) => {
                    return Err(match self.release_slot(index, &self.rings[..done]) {
                        Ok(()) => error,
                        Err(undo) => left_registered(&error, &undo),
                    });
                }
            }
        }
        if !any_is_open {
            self.release_slot(index, &[])?;
            let why = "the ring was closed. Make a new registrar for a new ring";
            return Err(explain(io::Error::from_raw_os_error(libc::EBADF), why));
        }
        Ok(UringKey { index })
    }

    unsafe fn deregister(&self, _: NonNull<u8>, _: usize, key: UringKey) -> io::Result<()> {
        refuse_if_forked(self.made_in, "ring")?;
        self.release_slot(key.index, &self.rings)
    }

    fn name(&self) -> &str {
        "io_uring"
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn cost(&self, start: usize, len: usize) -> usize {
        page_span(start, len).len().saturating_mul(self.rings.len())
    }
}

/// Says whether the ring was open. A closed ring has given up its table by itself.
fn unless_closed(outcome: io::Result<()>) -> io::Result<bool> {
    match outcome {
        Err(error) if error.raw_os_error() == Some(libc::EBADF) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

fn in_words(error: io::Error) -> io::Error {
    let why = match error.raw_os_error() {
        Some(libc::EFAULT | libc::EOPNOTSUPP) => {
            "io_uring pins only writable memory that no disk file backs. Copy the data into a \
             pool buffer"
        }
        Some(libc::EEXIST) => "the ring is SINGLE_ISSUER, and another thread's",
        Some(libc::ENXIO | libc::EINVAL) => {
            "the ring's table of fixed buffers was unregistered or replaced. Leave it in place \
             while the registrar lives"
        }
        _ => return error,
    };
    explain(error, why)
}

impl Drop for Uring {
    fn drop(&mut self) {
        if !self.made_in.is_current() {
            // The slots stay the parent's.
            mem::forget(mem::take(&mut self.reservations));
            return;
        }
        // The table itself stays: on older kernels, unregistering it waits for all of the ring's
        // I/O on fixed files, which may never end.
        let mut free = Vec::from(mem::take(&mut *lock(&self.free)));
        free.sort_unstable();
        for slot in self.slots.clone().filter(|slot| free.binary_search(slot).is_err()) {
            if let Err(error) = self.release_slot(slot, &self.rings) {
                say!(Warn, "slot {slot} stays pinned until its ring is closed: {error}");
            }
        }
    }
}

impl fmt::Debug for Uring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Uring")
            .field("rings", &self.rings.len())
            .field("slots", &self.slots)
            .field("single_issuer", &self.limits.is_single_threaded())
            .finish_non_exhaustive()
    }
}
