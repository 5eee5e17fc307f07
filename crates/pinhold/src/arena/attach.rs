//! Device keys for an arena's blocks.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::opened::Arena;
use crate::domain::{DomainCore, Mirror, Need, Order, PinRequest, RawHold, Share, Tenant};
use crate::memory::hazard::Scan;
use crate::memory::recency::Clock;
use crate::runtime::callback::Hush;
use crate::runtime::timed::TimedLock;
use crate::sys::sync::lock;
use crate::sys::{page_size, page_span};
use crate::{Access, ByteSize, Domain, Error, ErrorKind, Hold, Registrar, Result};

/// The longest window of an arena that is not registered whole.
const MAX_WINDOW: usize = 64 << 20;

/// An arena in a domain, from [`Arena::attach`]. Clones are the same attachment, and its regions
/// end with the last of them.
pub struct Attachment<R: Registrar> {
    windows: Arc<Windows>,
    _registrar: crate::registrar::Typed<R>,
}

/// Bytes of an arena as a device knows them. Their region stays registered while this lives.
///
/// It does not keep the block or the view, which must outlive the I/O.
pub struct DeviceBytes<R: Registrar> {
    hold: Hold<R>,
    start: NonNull<u8>,
}

// SAFETY: `start` is only an address to give to a device.
unsafe impl<R: Registrar> Send for DeviceBytes<R> {}
// SAFETY: as above.
unsafe impl<R: Registrar> Sync for DeviceBytes<R> {}

/// The regions of one attachment. The arena is cut into windows of equal length, and a region is
/// the windows that some bytes touch or, where that is refused, only their pages.
struct Windows {
    domain: Arc<DomainCore>,
    access: Access,
    window: usize,
    /// Held while registering, so that threads share a region. Giving up regions does not take it.
    registering: TimedLock,
    regions: Mutex<Clock<Share>>,
    /// The mapping that views are in.
    views: Mirror,
    arena: Arena,
}

impl Arena {
    /// Gives this client's blocks and views keys in a domain, for local reads and writes.
    ///
    /// An arena that takes at most half of what is left of the budget is registered at once. A
    /// larger one is registered in windows as they are needed, and idle ones are given up. For
    /// CUDA, which cannot copy across the end of a region, it is one region until the attachment
    /// ends, and must fit the budget.
    ///
    /// If this client dies, its blocks are kept from reuse for the arena's
    /// [`quarantine`](super::ArenaBuilder::quarantine).
    pub fn attach<R: Registrar>(&self, domain: &Domain<R>) -> Result<Attachment<R>> {
        // SAFETY: no peer gets access.
        unsafe { self.attach_with(domain, Access::LOCAL_WRITE) }
    }

    /// [`Arena::attach`], with other rights.
    ///
    /// # Safety
    ///
    /// A remote key opens its whole region, with other clients' blocks and the records of small
    /// ones. Peers must keep to the bytes that they were told of, while those are the caller's.
    pub unsafe fn attach_with<R: Registrar>(
        &self,
        domain: &Domain<R>,
        access: Access,
    ) -> Result<Attachment<R>> {
        let device = &domain.core.device;
        device.check_process()?;
        self.member().client()?.seat().has_device.set(1);
        let (longest, size) = (device.limits.max_region_len(), self.size());
        let fits = size <= device.budget.available().min(device.budget.room_to_keep()) / 2
            && size.div_ceil(longest) <= device.limits.max_regions().div_ceil(2);
        let window = match fits {
            true => size.next_power_of_two().min(longest),
            // Bytes that cross a border need two windows in one region.
            false => (device.budget.limit() / 8).min(longest / 2).min(MAX_WINDOW),
        };
        let (read_only, original) = (self.member().segment.read_only().addr().get(), self.base());
        let views = Mirror { range: read_only..read_only + size, original: original.addr().get() };
        domain.core.mirrors.add(views.clone());
        let windows = Arc::new(Windows {
            domain: domain.core.clone(),
            access,
            window: 1 << window.max(page_size()).ilog2(),
            registering: TimedLock::default(),
            regions: Mutex::default(),
            views,
            arena: self.clone(),
        });
        if device.limits.works_by_address {
            // It is no tenant, so the region is never given up.
            let whole = windows.pin(self.geometry().payload..size)?;
            domain.core.list(&whole);
            lock(&windows.regions).push(whole);
            return Ok(Attachment { windows, _registrar: PhantomData });
        }
        device.budget.add_tenant(Order::First, Arc::downgrade(&windows) as _);
        if fits {
            for start in (0..size).step_by(windows.window) {
                let offsets = windows.around(&(start..start + 1));
                match (!offsets.is_empty()).then(|| windows.register(offsets)) {
                    // The kernel has less room than the budget. Each use will take what it can.
                    Some(Err(error)) if error.kind() == ErrorKind::Exhausted => break,
                    other => drop(other.transpose()?),
                }
            }
        }
        Ok(Attachment { windows, _registrar: PhantomData })
    }
}

impl<R: Registrar> Attachment<R> {
    /// The key and the device's address for a block, a view, or any part of one.
    ///
    /// One key always covers all the bytes: those that cross from one region into the next get a
    /// region of their own. So they must fit the budget and the registrar's largest region; ask
    /// for a longer block in parts.
    ///
    /// [`Domain::locate`] and [`Domain::segments`] find these keys too, once they are registered.
    /// [`Domain::lookup`] and a [`Cache`](crate::Cache) answer for the address that they are given,
    /// and a view's is in another mapping.
    pub fn hold(&self, bytes: &[u8]) -> Result<DeviceBytes<R>> {
        let Windows { domain, arena, .. } = &*self.windows;
        domain.device.check_process()?;
        let offset = arena.offset_of(bytes.as_ptr());
        let offset =
            offset.filter(|&offset| offset >= arena.geometry().payload).ok_or_else(|| {
                Error::invalid(format!(
                    "cannot give a key for {} at {:p}: they are not in a block or a view of this \
                 client of the arena. Use a cache for other memory.",
                    ByteSize(bytes.len()),
                    bytes.as_ptr()
                ))
            })?;
        let offsets = offset..offset + bytes.len().max(1);
        let held = self.windows.find(&offsets).map_or_else(|| self.windows.miss(&offsets), Ok)?;
        // SAFETY: `find` and `miss` give only this domain's regions.
        Ok(DeviceBytes { hold: unsafe { Hold::new(held) }, start: self.windows.address(offset) })
    }
}

impl<R: Registrar> DeviceBytes<R> {
    /// The key of the region that has all the bytes.
    pub fn key(&self) -> &R::Key {
        self.hold.key()
    }

    /// The address to give to the device. For a block that is its own. For a view it is the same
    /// bytes in the writable mapping, which the device must only read.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Windows {
    fn address(&self, offset: usize) -> NonNull<u8> {
        self.arena.address_of(offset).expect("it is in the arena")
    }

    fn addresses(&self, offsets: &Range<usize>) -> Range<usize> {
        let base = self.arena.base().addr().get();
        base + offsets.start..base + offsets.end
    }

    /// The windows that `offsets` touch, less the metadata.
    fn around(&self, offsets: &Range<usize>) -> Range<usize> {
        let start = (offsets.start / self.window * self.window).max(self.arena.geometry().payload);
        start..offsets.end.next_multiple_of(self.window).min(self.arena.size())
    }

    fn find(&self, offsets: &Range<usize>) -> Option<RawHold> {
        // A cache's entry may be of memory that was here before the arena.
        let serves = |held: &RawHold| held.access() == self.access && held.witness().is_none();
        self.domain.find(&self.addresses(offsets), serves)
    }

    #[cold]
    fn miss(&self, offsets: &Range<usize>) -> Result<RawHold> {
        let (device, _hush) = (&self.domain.device, Hush::new());
        device.check_caller()?;
        let one_at_a_time = self.registering.take(device.budget.patience());
        let _one_at_a_time = one_at_a_time.ok_or_else(|| device.stuck())?;
        if let Some(held) = self.find(offsets) {
            return Ok(held);
        }
        let (wide, pages) = (self.around(offsets), page_span(offsets.start, offsets.len()));
        let most = device.limits.max_region_len().min(device.budget.limit());
        if wide != pages && wide.len() <= most && wide.len() < device.room_to_share() {
            match self.register(wide) {
                Err(error) if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::Busy) => {}
                other => return other,
            }
        }
        let is_too_long = pages.len() > device.limits.max_region_len();
        self.register(if is_too_long { offsets.clone() } else { pages })
    }

    fn pin(&self, offsets: Range<usize>) -> Result<Share> {
        let (domain, start) = (&self.domain, self.address(offsets.start));
        // SAFETY: `arena` keeps the range mapped, and whoever attached it allowed this access.
        let request =
            unsafe { PinRequest::new(&domain.account, start, offsets.len(), self.access) };
        Ok(Share::new(&domain.device, domain.device.pin(request)?, 0))
    }

    fn register(&self, offsets: Range<usize>) -> Result<RawHold> {
        let (domain, share) = (&self.domain, self.pin(offsets)?);
        // A waiter says that it needs room, and then takes this lock to ask for some. So either it
        // finds this region, or the region is not kept, and ends with its hold.
        let mut regions = lock(&self.regions);
        if !domain.device.is_room_awaited() && domain.device.room_to_share() > 0 {
            domain.list(&share);
            regions.push(share.clone());
        }
        Ok(share.into())
    }

    /// Ends idle regions that cost `bytes`, if there are enough. Returns what they cost.
    fn evict(&self, bytes: usize) -> usize {
        let (mut regions, scan) = (lock(&self.regions), Scan::now());
        let mut leaving = regions.evict((0, bytes), 0, |share| share.seems_idle(1, &scan));
        let freed = leaving.iter().map(|share| share.cost()).sum();
        if freed < bytes && self.domain.device.is_room_awaited() {
            // Dropping a hold wakes no waiter, but a retired region ends with its last hold.
            leaving.extend(regions.remove_if(|_| true));
        }
        drop(regions);
        // Failures are logged and counted.
        let _ = self.domain.retire(leaving);
        freed
    }
}

impl Tenant for Windows {
    fn give_up(&self, need: &Need<'_>) -> usize {
        self.domain.device.give_up_by(need, || self.evict(need.bytes))
    }

    fn vacate(&self, domain: u64, pages: &Range<usize>) {
        if domain != self.domain.id {
            return;
        }
        let (mut regions, scan) = (lock(&self.regions), Scan::now());
        let leaving =
            regions.remove_if(|share| share.overlaps(pages) && share.seems_idle(1, &scan));
        drop(regions);
        // Failures are logged and counted.
        let _ = self.domain.retire(leaving);
    }
}

impl Drop for Windows {
    fn drop(&mut self) {
        if self.domain.device.check_process().is_ok() {
            self.domain.mirrors.remove(&self.views);
            let _ = self.domain.retire(lock(&self.regions).remove_if(|_| true));
        }
    }
}

impl<R: Registrar> Clone for Attachment<R> {
    fn clone(&self) -> Self {
        Self { windows: self.windows.clone(), _registrar: PhantomData }
    }
}

impl<R: Registrar> fmt::Debug for Attachment<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Windows { arena, access, .. } = &*self.windows;
        f.debug_struct("Attachment").field("arena", arena).field("access", access).finish()
    }
}

impl<R: Registrar> fmt::Debug for DeviceBytes<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBytes").field("start", &self.start).field("hold", &self.hold).finish()
    }
}
