//! A cache, as callers see it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::entries::{CacheSettings, Entries};
use super::guards::{Owned, OwnedBytes, Sink, Source};
use super::hit::{Attempt, HitPath, Shortcut};
use super::miss::CacheCore;
use super::reaper;
use super::stats::{CacheStats, Exit};
use crate::domain::{Order, RawHold, checked_range};
use crate::metrics::{Label, Naming};
use crate::registrar::Typed;
use crate::runtime::background;
use crate::sys::page_size;
use crate::witness::Monitor;
use crate::{Access, ByteSize, Domain, Error, ErrorKind, Hold, Registrar, Rejected, Result};

/// Registrations of the caller's own memory, which all threads share. Clones are the same cache.
///
/// An entry is never used after its memory has ended. Where nothing would report that end, the
/// memory is registered for one use only; [`CacheStats::advice`] says how to do better.
///
/// ```
/// use pinhold::{Cache, Domain, registrar::Mlock};
///
/// let domain = Domain::builder(Mlock::new()).build()?;
/// let cache = Cache::builder(&domain).max_regions(1024).build()?;
/// let data = vec![7; 10_000];
/// let source = cache.get(&data)?;
/// assert_eq!(source.as_ptr(), data.as_ptr());
/// # Ok::<(), pinhold::Error>(())
/// ```
///
/// The bytes stay borrowed until the guard is dropped:
///
/// ```compile_fail,E0505
/// # let domain = pinhold::Domain::builder(pinhold::registrar::Mlock::new()).build().unwrap();
/// # let cache = pinhold::Cache::builder(&domain).build().unwrap();
/// let data = vec![7; 10_000];
/// let source = cache.get(&data).unwrap();
/// drop(data);
/// ```
pub struct Cache<R: Registrar> {
    shortcut: Shortcut,
    pub(super) label: Label,
    pub(super) core: Arc<CacheCore>,
    _registrar: Typed<R>,
}

/// The settings of a [`Cache`].
#[must_use]
pub struct CacheBuilder<R: Registrar> {
    domain: Domain<R>,
    settings: CacheSettings,
    pub(super) naming: Naming,
}

impl<R: Registrar> CacheBuilder<R> {
    /// The most entries. By default the budget and the registrar set the limit and, where
    /// regions may split mappings as with `mlock`, the room left under `vm.max_map_count`.
    pub fn max_regions(mut self, count: usize) -> Self {
        self.settings.max_regions = count;
        self
    }

    /// The most that the entries may cost against the budget. By default, all of it.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_bytes = bytes;
        self
    }

    /// Registers all of a tracked block at the first local request for any part of it, if it fits.
    /// By default that happens only once its pieces cost as much as the whole.
    ///
    /// It pins parts that are never used, too. Watched memory has no known blocks. On a GPU, a
    /// block is an allocation or a mapped segment, and is registered whole only with this.
    pub fn whole_blocks(mut self, whole: bool) -> Self {
        self.settings.whole_blocks = whole;
        self
    }

    /// The same for requests with remote access, which otherwise get exactly their own bytes. The
    /// region is exactly the block, and serves all requests inside it that have the same rights.
    ///
    /// # Safety
    ///
    /// The key for any part opens the whole block to a peer. So what [`Cache::get_raw`] asks of a
    /// range with remote access must hold for all of its block, in every request to this cache.
    pub unsafe fn whole_blocks_remote(mut self, whole: bool) -> Self {
        self.settings.whole_blocks_remote = whole;
        self
    }

    /// Builds the cache.
    pub fn build(mut self) -> Result<Cache<R>> {
        let set = crate::settings::overrides();
        let (core, settings) = (&self.domain.core, &mut self.settings);
        settings.max_regions = set.cache_max_regions.unwrap_or(settings.max_regions);
        settings.max_bytes = set.cache_max_bytes.unwrap_or(settings.max_bytes);
        settings.whole_blocks |= core.device.limits.works_by_address;
        core.device.check_process()?;
        self.naming.check("cache")?;
        if settings.max_regions == 0 || settings.max_bytes < page_size() {
            return Err(Error::invalid(format!(
                "a cache needs room for one region of {}. Raise `max_regions` and `max_bytes`.",
                ByteSize(page_size())
            )));
        }
        // Misses start threads and give the hooks a function to call, and none of that is undone.
        background::stay_loaded();
        let entries = Arc::new(Entries::new(core, *settings));
        let hit_path = HitPath::new(core, entries.scope)?;
        core.device.budget.add_tenant(Order::First, Arc::downgrade(&entries) as _);
        reaper::enrol(&entries);
        let core = Arc::new(CacheCore { hit_path, entries });
        let shown = core.clone();
        let stats = move || CacheStats::of(&shown.entries.counts, shown.hit_path.hits());
        let label = self.naming.into_label("cache", move || stats().figures());
        Ok(Cache { shortcut: core.hit_path.shortcut(), label, core, _registrar: PhantomData })
    }
}

impl<R: Registrar> Cache<R> {
    /// Starts to build a cache in `domain`.
    pub fn builder(domain: &Domain<R>) -> CacheBuilder<R> {
        let (settings, naming) = Default::default();
        CacheBuilder { domain: domain.clone(), settings, naming }
    }

    /// A key that lets the device read `bytes`, which stay borrowed.
    #[inline(always)]
    pub fn get<'a>(&self, bytes: &'a [u8]) -> Result<Source<'a, R>> {
        // SAFETY: the borrow keeps the bytes mapped, and the device may read them.
        let hold = unsafe { self.hold(bytes.as_ptr(), bytes.len(), Access::LOCAL_READ) }?;
        Ok(Source { hold, bytes })
    }

    /// A key that lets the device read and write `bytes`, which stay borrowed.
    #[inline(always)]
    pub fn get_mut<'a>(&self, bytes: &'a mut [u8]) -> Result<Sink<'a, R>> {
        // SAFETY: the borrow keeps the bytes mapped, and is exclusive.
        let hold = unsafe { self.hold(bytes.as_mut_ptr(), bytes.len(), Access::LOCAL_WRITE) }?;
        Ok(Sink { hold, bytes })
    }

    /// A key for the bytes of `memory`, which [`Owned::into_inner`] gives back after the I/O, as
    /// does the error.
    #[inline]
    pub fn get_owned<T: OwnedBytes>(&self, memory: T) -> Result<Owned<T, R>, Rejected<T>> {
        let bytes = memory.as_ref();
        // SAFETY: `memory` keeps the bytes mapped, and is their only owner if it allows writes.
        match unsafe { self.hold(bytes.as_ptr(), bytes.len(), T::ACCESS) } {
            Ok(hold) => Ok(Owned { hold, memory }),
            Err(error) => Err(Rejected::new(error, memory)),
        }
    }

    /// A key for `len` bytes at `start`, with no borrow. For 0 bytes it is the key of some region,
    /// whose own address the I/O should use.
    ///
    /// Over the registrar `GpuDirect`, `start` is a device pointer, and is never read.
    ///
    /// With remote access, a new region is exactly those bytes, and serves only the same request,
    /// unless the cache has [`whole_blocks_remote`](CacheBuilder::whole_blocks_remote).
    ///
    /// # Safety
    ///
    /// The range stays mapped to the same pages until the hold is dropped, and the device may use
    /// it as `access` says. A peer keeps its access after that, until [`Cache::revoke`] succeeds:
    /// it must not write meanwhile, and may read whatever comes to lie in those pages.
    #[inline(always)]
    pub unsafe fn get_raw(&self, start: *const u8, len: usize, access: Access) -> Result<Hold<R>> {
        match start.addr().checked_add(len) {
            // SAFETY: the caller keeps the same contract, and the range does not wrap.
            Some(_) => unsafe { self.hold(start, len, access) },
            None => Err(checked_range(start, len).expect_err("the range wraps")),
        }
    }

    /// Like [`Cache::get`], but only for a hit. It never registers and never waits for another
    /// thread's registration: a miss is a [`WouldBlock`](ErrorKind::WouldBlock) error.
    #[inline]
    pub fn try_get<'a>(&self, bytes: &'a [u8]) -> Result<Source<'a, R>> {
        // SAFETY: the borrow keeps the bytes mapped, and the device may read them.
        let hold = unsafe { self.try_get_raw(bytes.as_ptr(), bytes.len(), Access::LOCAL_READ) }?;
        Ok(Source { hold, bytes })
    }

    /// Like [`Cache::get_mut`], but only for a hit, as with [`Cache::try_get`].
    #[inline]
    pub fn try_get_mut<'a>(&self, bytes: &'a mut [u8]) -> Result<Sink<'a, R>> {
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the borrow keeps the bytes mapped, and is exclusive.
        let hold = unsafe { self.try_get_raw(start, len, Access::LOCAL_WRITE) }?;
        Ok(Sink { hold, bytes })
    }

    /// Like [`Cache::get_raw`], but only for a hit, as with [`Cache::try_get`].
    ///
    /// # Safety
    ///
    /// As for `get_raw`.
    #[inline]
    pub unsafe fn try_get_raw(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Hold<R>> {
        let range = start.addr().checked_add(len).map(|end| start.addr()..end);
        let held = range.and_then(|range| self.hit(&range, access).ok());
        let held = held.map_or_else(|| self.core.try_get_slow(start, len, access), Ok)?;
        // SAFETY: the region is this domain's.
        Ok(unsafe { Hold::new(held) })
    }

    #[inline(always)]
    fn hit(&self, range: &Range<usize>, access: Access) -> Attempt<RawHold> {
        // SAFETY: it came from `self.core`.
        unsafe { self.shortcut.hit(range, access) }
    }

    /// # Safety
    ///
    /// As for [`Cache::get_raw`], and the range does not wrap around the address space.
    #[inline(always)]
    unsafe fn hold(&self, start: *const u8, len: usize, access: Access) -> Result<Hold<R>> {
        let held = match self.hit(&(start.addr()..start.addr() + len), access).ok() {
            Some(held) => held,
            // SAFETY: the caller keeps the same contract.
            None => unsafe { self.core.get_slow(start, len, access) }?,
        };
        // SAFETY: the region is this domain's.
        Ok(unsafe { Hold::new(held) })
    }

    /// For `libpinhold`, and not a part of the API: the hot path of [`Cache::get_raw`] alone. It
    /// leaves even the drop of a hold that does not serve to the caller, so it calls nothing.
    ///
    /// # Safety
    ///
    /// As for `get_raw`, and a hold in the error is only dropped.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn attempt(&self, range: Range<usize>, access: Access) -> Attempt<Hold<R>> {
        // SAFETY: a hit's region is this domain's. The key of a hold in the error is not read.
        let hold = |held| unsafe { Hold::new(held) };
        self.hit(&range, access).map(hold).map_err(|held| held.map(hold))
    }

    /// Drops the entries that overlap `range`, such as `bytes.as_ptr_range()`. Call it after
    /// replacing pages in a way that no witness sees. Holds on them stay valid.
    ///
    /// It locks and allocates. Inside an allocator, drop a [`TrackedRange`](crate::TrackedRange).
    pub fn invalidate(&self, range: Range<*const u8>) -> Result<()> {
        Monitor::distrust(&(range.start.addr()..range.end.addr()));
        self.remove(range, |_| true).map(drop)
    }

    /// Drops the entries that give peers access to `range`. If it succeeds, no region that this
    /// domain has registered lets a peer reach those bytes. A registrar that has a cache of its
    /// own may keep them registered all the same.
    pub fn revoke(&self, range: Range<*const u8>) -> Result<()> {
        let range = self.remove(range, |access| access.is_remote())?;
        let device = &self.core.entries.domain.device;
        device.run_deferred();
        if !device.grants.is_open_to_peers(&range) {
            return Ok(());
        }
        let message = format!(
            "peers can still reach {range:#x?}. Drop every hold on it and call again. It also stays \
             open while another cache, a pool or a registration has it with remote access, while \
             its deregistration waits for the registrar's thread, and if that has failed."
        );
        Err(Error::new(ErrorKind::Busy, message))
    }

    fn remove(&self, range: Range<*const u8>, pick: fn(Access) -> bool) -> Result<Range<usize>> {
        self.core.entries.domain.device.check_process()?;
        if range.end < range.start {
            return Err(Error::invalid(format!("the range {range:?} ends before it starts.")));
        }
        let range = range.start.addr()..range.end.addr();
        let mut locked = self.core.entries.lock();
        locked.spoil_flights_in(&range);
        locked.remove_in(&range, Exit::Invalidated, |entry| pick(entry.access()));
        locked.finish_all();
        Ok(range)
    }

    /// Drops every entry. Those that are held stay valid, and end with their last hold.
    pub fn flush(&self) -> Result<()> {
        self.core.entries.domain.device.check_process()?;
        Monitor::distrust(&(0..usize::MAX));
        self.core.entries.flush();
        Ok(())
    }

    /// The cache's statistics.
    pub fn stats(&self) -> CacheStats {
        CacheStats::of(&self.core.entries.counts, self.core.hit_path.hits())
    }
}

impl<R: Registrar> Clone for Cache<R> {
    fn clone(&self) -> Self {
        let label = self.label.clone();
        Self { shortcut: self.shortcut, label, core: self.core.clone(), _registrar: PhantomData }
    }
}

impl<R: Registrar> fmt::Debug for Cache<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.label.name()).field(&self.stats()).finish()
    }
}

impl<R: Registrar> fmt::Debug for CacheBuilder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CacheBuilder").field(&self.naming).field(&self.settings).finish()
    }
}
