//! A miss: from the second look to the new entry, with the registrar called outside every lock.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::booking::Booking;
use super::entries::Entries;
use super::flight::{Flight, Miss, pages};
use super::hit::HitPath;
use super::plan::{best_witness, makes_needless, widen};
use super::reaper;
use super::stats::{Exit, advice_for};
use crate::domain::{PinRequest, Pinned, RawHold, Share, checked_range};
use crate::runtime::callback::{Hush, say};
use crate::runtime::fork::PerProcess;
use crate::sys::map::Mapping;
use crate::sys::page_size;
use crate::witness::Probe;
use crate::{Access, Error, Result, TrackedRange};

/// An empty slice has no memory, yet I/O on it needs a key. It gets this page's.
fn page_for_empty_slices() -> Result<*const u8> {
    static PAGE: PerProcess<OnceLock<(Option<TrackedRange>, Mapping)>> = PerProcess::new();
    let page = PAGE.get();
    if page.get().is_none() {
        let new = Mapping::anonymous(page_size()).map_err(|e| Error::no_memory("a page", &e))?;
        // SAFETY: the pair is kept for good, or dropped in this order.
        let _ = page.set((unsafe { TrackedRange::new(new.start(), new.len()) }.ok(), new));
    }
    Ok(page.get().expect("it was just set").1.start().as_ptr())
}

/// A cache without its registrar's type. Its clones share this, and the last one flushes the cache.
pub(super) struct CacheCore {
    pub(super) hit_path: HitPath,
    /// The reaper and the budget have references to these too.
    pub(super) entries: Arc<Entries>,
}

impl Drop for CacheCore {
    fn drop(&mut self) {
        if self.entries.domain.device.made_in.is_current() {
            reaper::withdraw(&self.entries);
            self.entries.flush();
        } else {
            // The locks may be held for good, by threads that a forked child does not have.
            std::mem::forget(self.entries.clone());
        }
    }
}

impl CacheCore {
    /// Serves every request that the hot path does not.
    ///
    /// # Safety
    ///
    /// The range is mapped and stays so during the call, and its owner allows `access`.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn get_slow(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<RawHold> {
        let range = start.addr().checked_add(len).map(|end| start.addr()..end);
        let held = range.and_then(|range| self.hit_path.try_again(&range, access));
        held.map_or_else(|| self.find_or_register(start, len, access), Ok)
    }

    #[inline(never)]
    fn find_or_register(&self, start: *const u8, len: usize, access: Access) -> Result<RawHold> {
        let device = &self.entries.domain.device;
        device.check_process()?;
        let (start, len) = if len == 0 { (page_for_empty_slices()?, 1) } else { (start, len) };
        let asked = checked_range(start, len)?;
        let mut probe = Probe::default();
        loop {
            // Relaxed: a search that fails has taken the table's lock, so it has seen every entry
            // that this count includes.
            let misses = self.entries.counts.misses.load(Relaxed);
            if let Some(held) = self.hit_path.find(&asked, access, &mut probe) {
                return Ok(held);
            }
            device.check_thread()?;
            device.check_len(len)?;
            let rounded = pages(&asked);
            if rounded.start == 0 {
                let message = format!("cannot register memory at {start:p}. Check the pointer.");
                return Err(Error::invalid(message));
            }
            let exact = access.is_remote() || rounded.len() > device.limits.max_region_len();
            let least = if exact { asked.clone() } else { rounded };
            let miss = Miss { start, asked: asked.clone(), least, access };
            if let Some(held) = self.miss(&miss, misses, &mut probe)? {
                return Ok(held);
            }
        }
    }

    /// `None` means that another thread has registered a region that may serve, so search again.
    fn miss(&self, miss: &Miss, misses: u64, probe: &mut Probe) -> Result<Option<RawHold>> {
        let (device, _hush) = (&self.entries.domain.device, Hush::new());
        let (witness, bounds) = match best_witness(&self.entries, miss, probe) {
            Ok(found) => found,
            Err(why) => {
                let held = self.uncached(miss)?;
                if self.entries.counts.unwitnessed[why as usize].fetch_add(1, Relaxed) == 0 {
                    say!(Info, "{}", advice_for(why));
                }
                return Ok(Some(held));
            }
        };
        let mut locked = self.entries.lock();
        let holds_up = |flight: &&Flight| flight.holds_up(miss, device.limits.allows_overlap());
        if let Some(&Flight { serial, .. }) = locked.list.flights.iter().find(holds_up) {
            locked.sleep(|list| list.flights.iter().any(|flight| flight.serial == serial))?;
            return Ok(None);
        }
        let others_added = self.entries.counts.misses.load(Relaxed) != misses;
        locked.sweep();
        let range = widen(&locked, miss, &witness, &bounds);
        let booking = Booking::start(&mut locked, miss, range.clone());
        locked.finish();
        if others_added && let Some(held) = self.hit_path.find(&miss.asked, miss.access, probe) {
            return Ok(Some(held));
        }
        if !booking.book(device.cost(range.start, range.len())?) {
            drop(booking);
            let held = self.uncached(miss)?;
            self.entries.counts.full.fetch_add(1, Relaxed);
            return Ok(Some(held));
        }
        let wide = (range != miss.least).then(|| device.try_pin(self.request(miss, &range)).ok());
        let pinned = wide.flatten().map_or_else(|| self.pin(miss, &miss.least), Ok)?;
        let share = Share::witnessed(device, pinned, witness, self.entries.scope);
        self.keep(&share, booking);
        Ok(Some(share.into()))
    }

    /// Makes a new region an entry, unless it was invalidated meanwhile or its room is needed.
    fn keep(&self, share: &Share, booking: Booking<'_>) {
        reaper::start();
        let (mut locked, range) = (self.entries.lock(), share.range());
        let unspoiled = booking.finish(&mut locked);
        // If the memory has ended, either this check sees it or a later sweep finds the entry.
        let intact = share.witness().is_some_and(|witness| !witness.has_seen_end_of(&range));
        // An entry that becomes idle wakes nobody, so none is added while a pool waits for room.
        if !(unspoiled && intact) || self.entries.domain.device.is_room_awaited() {
            self.entries.counts.full.fetch_add(1, Relaxed);
            return;
        }
        // The new entry goes in first, so that hits on the old ones never find nothing.
        locked.insert(share.clone());
        locked.remove_in(&range, Exit::Replaced, |old| makes_needless(share, old));
        self.entries.counts.misses.fetch_add(1, Relaxed);
        locked.finish();
    }

    /// A registration for this use only, of exactly what was asked.
    fn uncached(&self, miss: &Miss) -> Result<RawHold> {
        Ok(Share::new(&self.entries.domain.device, self.pin(miss, &miss.asked)?, 0).into())
    }

    fn pin(&self, miss: &Miss, range: &Range<usize>) -> Result<Pinned> {
        self.entries.domain.device.pin(self.request(miss, range))
    }

    fn request(&self, miss: &Miss, range: &Range<usize>) -> PinRequest<'_> {
        let start = NonNull::new(miss.start.with_addr(range.start).cast_mut());
        let start = start.expect("the first page was refused");
        // SAFETY: `get_slow`'s caller vouches for what was asked. The rest shares its pages or its
        // tracked block, so it is mapped too, and no peer gets access to it.
        unsafe { PinRequest::new(&self.entries.domain.account, start, range.len(), miss.access) }
    }
}
