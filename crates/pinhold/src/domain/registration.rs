//! Memory that the caller registers explicitly, or has registered without us.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem};

use super::core::checked_range;
use super::device::{PinRequest, Pinned};
use super::handle::Domain;
use super::hold::Hold;
use super::segments::IoSegment;
use super::share::Share;
use crate::sys::page_size;
use crate::{Access, Error, Registrar, Rejected, Result};

/// The caller's memory in a domain's table. It is never evicted, and ends when this is dropped.
///
/// Memory that is larger than the registrar's largest region is made of several regions. With CUDA,
/// which cannot copy across the end of a region, it is refused.
pub struct Registration<R: Registrar> {
    domain: Domain<R>,
    /// In order, with no gaps.
    regions: Vec<Hold<R>>,
    shares: Vec<Share>,
}

impl<R: Registrar> Domain<R> {
    /// Registers memory for local reads and writes, and owns it meanwhile: a `Vec<u8>`, a
    /// `Box<[u8]>`, a mapped file. On failure the error gives it back.
    pub fn register<T>(&self, memory: T) -> Result<Registered<T, R>, Rejected<T>>
    where
        T: AsMut<[u8]> + 'static,
    {
        let mut owner = Anchored(NonNull::from(Box::leak(Box::new(memory))));
        // SAFETY: the box is ours alone, and is not touched again while `bytes` is in use.
        let bytes = NonNull::from(unsafe { owner.0.as_mut() }.as_mut());
        // SAFETY: the owner is `'static` and is dropped after the registration, so the bytes stay
        // mapped even if the result is leaked.
        match unsafe { self.register_raw(bytes.cast(), bytes.len(), Access::LOCAL_WRITE) } {
            Ok(registration) => Ok(Registered { registration, bytes, owner }),
            Err(error) => Err(Rejected::new(error, owner.into_inner())),
        }
    }

    /// Registers exactly `len` bytes at `start`, shared mappings included.
    ///
    /// # Safety
    ///
    /// The range stays mapped to the same pages until the registration is dropped, and the device
    /// may use it as `access` says. With remote access, that is at any time until
    /// [`Registration::deregister`] succeeds.
    pub unsafe fn register_raw(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Registration<R>> {
        let mut registration = Registration::empty(self, start, len)?;
        let (core, page) = (&self.core, page_size());
        let most = core.device.limits.max_region_len();
        if core.device.limits.works_by_address {
            // The program's own copies would fail where one piece meets the next.
            core.device.check_len(len)?;
        }
        if len > most {
            // Refuse early if the whole cannot fit, or its first pieces would evict for nothing.
            let cost = core.device.cost(start.addr().get(), len)?;
            if cost > core.account.ceiling() {
                return Err(core.device.budget.refusal("pin", cost));
            }
        }
        let mut done = 0;
        while done < len {
            let address = start.addr().get() + done;
            // Pieces meet at page borders, so that none is charged twice or overlaps another.
            let piece =
                if len - done <= most { len - done } else { most / page * page - address % page };
            // SAFETY: the piece is part of the caller's range, which is mapped and allows `access`.
            let request = unsafe { PinRequest::new(&core.account, start.add(done), piece, access) };
            registration.push(core.device.pin(request)?);
            done += piece;
        }
        Ok(registration)
    }

    /// Puts a region that the caller has registered itself, such as GPU memory, in the table.
    /// pinhold never reads, writes, charges or deregisters it; in the end it only drops `key`.
    ///
    /// # Safety
    ///
    /// `key` is valid for the range and allows `access`, until the registration and every
    /// [`Hold`] on it are dropped. [`Registration::deregister`] says when that is so.
    pub unsafe fn adopt(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
        key: R::Key,
    ) -> Result<Registration<R>> {
        let mut registration = Registration::empty(self, start, len)?;
        registration.push(Pinned::adopted(start, len, access, Box::new(key)));
        Ok(registration)
    }
}

impl<R: Registrar> Registration<R> {
    fn empty(domain: &Domain<R>, start: NonNull<u8>, len: usize) -> Result<Self> {
        domain.core.device.check_process()?;
        if checked_range(start.as_ptr(), len)?.is_empty() {
            return Err(Error::invalid("cannot register 0 bytes. Give a range that is not empty."));
        }
        Ok(Self { domain: domain.clone(), regions: Vec::new(), shares: Vec::new() })
    }

    fn push(&mut self, pinned: Pinned) {
        let core = &self.domain.core;
        let share = Share::new(&core.device, pinned, 0);
        core.list(&share);
        // Relaxed: a statistic.
        core.explicit_regions.fetch_add(1, Relaxed);
        // SAFETY: the region was just made in this domain.
        self.regions.push(unsafe { Hold::new(share.clone().into()) });
        self.shares.push(share);
    }

    /// Its regions, in order of address. There is one unless the memory exceeds the registrar's
    /// largest region.
    pub fn regions(&self) -> &[Hold<R>] {
        &self.regions
    }

    /// The key for these offsets from its start, or `None` if no one region has them all.
    pub fn key_for(&self, offsets: Range<usize>) -> Option<&R::Key> {
        let base = self.shares.first()?.range().start;
        let range = base.checked_add(offsets.start)?..base.checked_add(offsets.end)?;
        let index = self.shares.partition_point(|share| share.range().end < range.end);
        let covered = range.start <= range.end && self.shares.get(index)?.covers(&range);
        covered.then(|| self.regions[index].key())
    }

    /// These offsets from its start, cut at the borders of its regions, for a scatter list.
    pub fn segments(&self, offsets: Range<usize>) -> Result<impl Iterator<Item = IoSegment<R>>> {
        let base = self.shares.first().map_or(0, |share| share.range().start);
        let len = self.shares.last().map_or(0, |share| share.range().end - base);
        if offsets.start > offsets.end || offsets.end > len {
            return Err(Error::invalid(format!(
                "cannot cut {offsets:?} from a registration of {len} bytes. Stay within 0..{len}."
            )));
        }
        let (start, end) = (base + offsets.start, base + offsets.end);
        let first = self.shares.partition_point(|share| share.range().end <= start);
        Ok(self.shares[first..].iter().map_while(move |share| {
            let part = share.range().start.max(start)..share.range().end.min(end);
            // SAFETY: the region was made in this domain.
            (!part.is_empty()).then(|| unsafe { IoSegment::new(share.clone().into(), part) })
        }))
    }

    /// Ends it as a drop does, and says whether the device has lost its access by now.
    ///
    /// An error says why not: a [`Hold`] from a lookup is still alive, the deregistration waits
    /// for the registrar's thread, or the registrar failed. Another thread's lookup counts as a
    /// hold while it is under way, even one that is for other bytes.
    pub fn deregister(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        let core = &self.domain.core;
        core.device.check_process()?;
        self.regions.clear();
        // Relaxed: a statistic.
        core.explicit_regions.fetch_sub(self.shares.len(), Relaxed);
        core.retire(mem::take(&mut self.shares))
    }
}

impl<R: Registrar> Drop for Registration<R> {
    fn drop(&mut self) {
        // Failures are logged and counted; `deregister` is there for a caller who must know.
        let _ = self.end();
    }
}

impl<R: Registrar> fmt::Debug for Registration<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registration").field(&self.regions).finish()
    }
}

/// A box that can move while pointers into its contents are in use.
struct Anchored<T>(NonNull<T>);

impl<T> Anchored<T> {
    fn into_inner(self) -> T {
        let this = mem::ManuallyDrop::new(self);
        // SAFETY: it came from a box, and `drop` will not run.
        *unsafe { Box::from_raw(this.0.as_ptr()) }
    }
}

impl<T> Drop for Anchored<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Memory together with its registration, from [`Domain::register`]. It derefs to the bytes.
pub struct Registered<T, R: Registrar> {
    // Dropped in this order.
    registration: Registration<R>,
    bytes: NonNull<[u8]>,
    owner: Anchored<T>,
}

// SAFETY: it owns a `T` and an exclusive borrow of its bytes.
unsafe impl<T: Send, R: Registrar> Send for Registered<T, R> {}
// SAFETY: a shared reference reaches only the bytes and the registration, never the `T`.
unsafe impl<T, R: Registrar> Sync for Registered<T, R> {}

impl<T, R: Registrar> Registered<T, R> {
    /// The registration, which has the keys.
    pub fn registration(&self) -> &Registration<R> {
        &self.registration
    }

    /// Ends the registration and gives the memory back.
    pub fn into_inner(self) -> T {
        drop(self.registration);
        self.owner.into_inner()
    }
}

impl<T, R: Registrar> Deref for Registered<T, R> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are borrowed from the owner, which is not touched while `self` lives.
        unsafe { self.bytes.as_ref() }
    }
}

impl<T, R: Registrar> DerefMut for Registered<T, R> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { self.bytes.as_mut() }
    }
}

impl<T, R: Registrar> fmt::Debug for Registered<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registered").field(&self.registration.regions).finish()
    }
}
