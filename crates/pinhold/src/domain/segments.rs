//! A range as a device takes it: in parts that each have one key.

use std::fmt;
use std::ops::Range;

use super::core::{DomainCore, checked_range};
use super::handle::Domain;
use super::hold::Hold;
use super::share::RawHold;
use crate::witness::Probe;
use crate::{Access, Error, ErrorKind, Registrar, Result};

/// Bytes that lie in one region, with the address, the length and the key for one `ibv_sge` or
/// `iovec`. Like a [`Hold`], it keeps the region registered, but does not keep the memory.
pub struct IoSegment<R: Registrar> {
    hold: Hold<R>,
    addresses: Range<usize>,
}

impl<R: Registrar> IoSegment<R> {
    /// # Safety
    ///
    /// The region belongs to a domain whose registrar is an `R`.
    pub(super) unsafe fn new(held: RawHold, addresses: Range<usize>) -> Self {
        // SAFETY: the caller keeps the same contract.
        Self { hold: unsafe { Hold::new(held) }, addresses }
    }

    /// The address to give to the device. For an arena's view it is the same bytes in the writable
    /// mapping, which the device must only read.
    pub fn as_ptr(&self) -> *mut u8 {
        self.hold.region().cast::<u8>().as_ptr().with_addr(self.addresses.start)
    }

    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    /// Whether it has no bytes, which is so only if none were asked for.
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }

    /// The key for the bytes.
    pub fn key(&self) -> &R::Key {
        self.hold.key()
    }

    /// The hold on the region that the bytes lie in.
    pub fn into_hold(self) -> Hold<R> {
        self.hold
    }
}

impl<R: Registrar> fmt::Debug for IoSegment<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut segment = f.debug_struct("IoSegment");
        segment.field("start", &self.as_ptr()).field("len", &self.len());
        segment.field("hold", &self.hold).finish()
    }
}

/// The segments of a range, in order, from [`Domain::segments`]. It ends after its first error.
#[must_use = "nothing is looked up until the iterator is used"]
pub struct IoSegments<'a, R: Registrar> {
    domain: &'a Domain<R>,
    /// What is left, at the device's addresses.
    rest: Range<usize>,
    access: Access,
    max_len: usize,
}

impl<R: Registrar> Domain<R> {
    /// Like [`Domain::lookup`], but also gives the address that goes with the key. So it finds the
    /// key of an attached arena's view too, which a device reaches through another mapping.
    pub fn locate(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Option<IoSegment<R>>> {
        let range = self.core.as_the_device_has(start, len.max(1), access)?;
        let found = self.core.find_serving(&range, access);
        // SAFETY: the region is this domain's.
        Ok(found.map(|held| unsafe { IoSegment::new(held, range.start..range.start + len) }))
    }

    /// Cuts `len` bytes at `start` at the borders of the regions that they lie in, for a scatter
    /// list. It never registers: bytes that no region gives `access` to are a
    /// [`NotFound`](ErrorKind::NotFound) error.
    ///
    /// ```
    /// # use pinhold::{Access, Domain, registrar::Mlock};
    /// # let domain = Domain::builder(Mlock::new()).build()?;
    /// let area = domain.register(vec![0; 10_000])?;
    /// let segments = domain.segments(area.as_ptr(), area.len(), Access::LOCAL_READ)?;
    /// // Keep these until the I/O has completed.
    /// let segments = segments.max_len(4096).collect::<pinhold::Result<Vec<_>>>()?;
    /// let iovecs: Vec<_> = segments
    ///     .iter()
    ///     .map(|it| libc::iovec { iov_base: it.as_ptr().cast(), iov_len: it.len() })
    ///     .collect();
    /// assert_eq!(Vec::from_iter(iovecs.iter().map(|it| it.iov_len)), [4096, 4096, 1808]);
    /// # Ok::<(), pinhold::Error>(())
    /// ```
    pub fn segments(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<IoSegments<'_, R>> {
        let rest = self.core.as_the_device_has(start, len, access)?;
        Ok(IoSegments { domain: self, rest, access, max_len: usize::MAX })
    }
}

impl DomainCore {
    /// The addresses under which this domain's regions would have those bytes.
    fn as_the_device_has(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Range<usize>> {
        self.device.check_process()?;
        let range = checked_range(start, len)?;
        // A read-only mapping must not become a way to write.
        let mirrored = !access.contains(Access::LOCAL_WRITE);
        Ok(mirrored.then(|| self.mirrors.original(&range)).flatten().unwrap_or(range))
    }

    /// A region that has all of `range`, or else one that has its first byte.
    fn find_first_of(&self, range: &Range<usize>, access: Access) -> Option<RawHold> {
        self.find_serving(range, access).or_else(|| {
            let (first, mut probe) = (range.start..range.start + 1, Probe::default());
            self.find(&first, |held| held.serves(&first, access, &mut probe))
        })
    }
}

impl<R: Registrar> IoSegments<'_, R> {
    /// Also cuts segments that are longer than this, such as the 2 GiB of a verbs message. A limit
    /// of 0 counts as 1.
    pub fn max_len(self, bytes: usize) -> Self {
        Self { max_len: bytes.max(1), ..self }
    }
}

impl<R: Registrar> Iterator for IoSegments<'_, R> {
    type Item = Result<IoSegment<R>>;

    fn next(&mut self) -> Option<Self::Item> {
        let Range { start, end } = Some(self.rest.clone()).filter(|rest| !rest.is_empty())?;
        self.rest.start = end;
        let core = &self.domain.core;
        let wanted = start..end.min(start.saturating_add(self.max_len));
        Some(core.device.check_process().and_then(|()| {
            let held = core.find_first_of(&wanted, self.access).ok_or_else(|| {
                let message = format!(
                    "no region gives {:?} to the bytes from {start:#x}. Register them first, or \
                     use a cache.",
                    self.access
                );
                Error::new(ErrorKind::NotFound, message)
            })?;
            self.rest.start = wanted.end.min(held.range().end);
            // SAFETY: the region is this domain's.
            Ok(unsafe { IoSegment::new(held, start..self.rest.start) })
        }))
    }
}

impl<R: Registrar> fmt::Debug for IoSegments<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IoSegments")
            .field("rest", &self.rest)
            .field("access", &self.access)
            .finish()
    }
}
