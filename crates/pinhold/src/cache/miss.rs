//! A miss: from the second look to the new entry, with the registrar called outside every lock.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::booking::Booking;
use super::entries::{Entries, is_freed_on_gpu};
use super::flight::{Flight, Miss, Width, pages};
use super::hit::HitPath;
use super::plan::{best_witness, choose, makes_needless, whole_of};
use super::reaper;
use super::stats::Exit;
use crate::domain::{PinRequest, Pinned, RawHold, RegionTerms, Share, checked_range};
use crate::registrar::{Allocations, Limits};
use crate::runtime::callback::{Hush, say};
use crate::runtime::fork::PerProcess;
use crate::sys::map::Mapping;
use crate::sys::page_size;
use crate::witness::{Probe, Uncached, Witness};
use crate::{Access, Error, ErrorKind, Result, TrackedRange};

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

/// CUDA registers no byte twice, so its requests take the page's bytes in turn.
fn byte_for_empty_slice(limits: Limits) -> Result<*const u8> {
    /// Relaxed: the number only has to be new.
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let offset = if limits.may_cache { 0 } else { NEXT.fetch_add(1, Relaxed) % page_size() };
    Ok(page_for_empty_slices()?.wrapping_add(offset))
}

const NOT_REGISTERED: Error = Error::fixed(&(
    ErrorKind::WouldBlock,
    "no entry serves those bytes right now. Use `get`, which can register them.",
));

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
            // Another thread that is looking for room may have the domain's last reference.
            self.entries.domain.device.run_deferred();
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
        // SAFETY: the caller keeps the same contract, and the probe is new.
        unsafe { self.get_with(&mut Probe::default(), (start, len), access) }
    }

    /// Serves a request of a call that has several, with the probe that they share.
    ///
    /// # Safety
    ///
    /// As for `get_slow`, and the range has had its pages since before `probe` was made.
    #[inline]
    pub(super) unsafe fn get_with(
        &self,
        probe: &mut Probe,
        (start, len): (*const u8, usize),
        access: Access,
    ) -> Result<RawHold> {
        let held = self.try_again(start, len, access);
        held.map_or_else(|| self.find_or_register(start, len, access, probe), Ok)
    }

    /// Serves the hits that the hot path does not.
    #[cold]
    #[inline(never)]
    pub(super) fn try_get_slow(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<RawHold> {
        if let Some(held) = self.try_again(start, len, access) {
            return Ok(held);
        }
        let (_, asked) = self.checked(start, len)?;
        self.hit_path.find(&asked, access, &mut Probe::default(), |_| true).ok_or(NOT_REGISTERED)
    }

    #[inline]
    fn try_again(&self, start: *const u8, len: usize, access: Access) -> Option<RawHold> {
        self.hit_path.try_again(&(start.addr()..start.addr().checked_add(len)?), access)
    }

    /// The first byte and the addresses that serve a request.
    fn checked(&self, start: *const u8, len: usize) -> Result<(*const u8, Range<usize>)> {
        let device = &self.entries.domain.device;
        device.check_process()?;
        if len == 0 && device.limits.gpu.is_some() {
            return Err(Error::invalid("cannot register 0 bytes of a GPU. Leave such a part out."));
        }
        let (start, len) =
            if len == 0 { (byte_for_empty_slice(device.limits)?, 1) } else { (start, len) };
        Ok((start, checked_range(start, len)?))
    }

    #[inline(never)]
    fn find_or_register(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
        probe: &mut Probe,
    ) -> Result<RawHold> {
        let device = &self.entries.domain.device;
        let (start, asked) = self.checked(start, len)?;
        loop {
            // Relaxed: a search that fails has taken the table's lock, so it has seen every entry
            // that this count includes.
            let misses = self.entries.counts.misses.load(Relaxed);
            if let Some(held) = self.find(&asked, access, probe) {
                return Ok(held);
            }
            device.check_thread()?;
            device.check_len(asked.len())?;
            let rounded = pages(&asked);
            if rounded.start == 0 {
                let message = format!("cannot register memory at {start:p}. Check the pointer.");
                return Err(Error::invalid(message));
            }
            let exact = access.is_remote()
                || device.limits.works_by_address
                || device.limits.gpu.is_some()
                || rounded.len() > device.limits.max_region_len();
            let least = if exact { asked.clone() } else { rounded };
            let miss = Miss { start, asked: asked.clone(), least, access };
            if let Some(held) = self.miss(&miss, misses, probe)? {
                return Ok(held);
            }
        }
    }

    /// A hit, unless its watched memory has become tracked. That is worth one miss, for fast hits
    /// from then on.
    fn find(&self, asked: &Range<usize>, access: Access, probe: &mut Probe) -> Option<RawHold> {
        self.hit_path.find(asked, access, probe, |asked| Witness::seal(asked).is_none())
    }

    /// `None` means that another thread has registered a region that may serve, so search again.
    fn miss(&self, miss: &Miss, misses: u64, probe: &mut Probe) -> Result<Option<RawHold>> {
        let (device, _hush) = (&self.entries.domain.device, Hush::new());
        let found = match device.limits.gpu {
            Some(gpu) => {
                let allocations = Allocations::under(gpu.ordinal, &miss.asked)?;
                let bounds = allocations.bounds();
                Ok((Witness::Gpu(allocations), bounds))
            }
            None => best_witness(&self.entries, miss, probe),
        };
        let (witness, bounds) = match found {
            Ok(found) => found,
            Err(why) => return self.uncached(miss, why).map(Some),
        };
        let mut locked = self.entries.lock();
        let holds_up = |flight: &&Flight| flight.holds_up(miss, device.limits.allows_overlap());
        if let Some(&Flight { serial, .. }) = locked.list.flights.iter().find(holds_up) {
            locked.sleep(|list| list.flights.iter().any(|flight| flight.serial == serial))?;
            return Ok(None);
        }
        let others_added = self.entries.counts.misses.load(Relaxed) != misses;
        locked.sweep();
        if device.limits.gpu.is_some() {
            locked.remove_in(&miss.asked, Exit::Invalidated, is_freed_on_gpu);
        }
        let whole = whole_of(&self.entries, miss, &witness, &bounds);
        let width = choose(&mut locked, miss, &witness, (&bounds, whole.as_ref()));
        let booking = Booking::start(&mut locked, miss, &width);
        locked.finish();
        if others_added && let Some(held) = self.find(&miss.asked, miss.access, probe) {
            return Ok(Some(held));
        }
        let cost = |range: &Range<usize>| device.cost(range.start, range.len());
        let try_pin = |range| device.try_pin(self.request(miss, range)).ok().map(|it| (it, range));
        let wider = match &width {
            Width::Wide(wide) if booking.book(cost(wide)?) => try_pin(wide),
            Width::Whole(whole) if booking.book_within_budget(cost(whole)?) => try_pin(whole),
            _ => None,
        };
        let is_exact = miss.access.is_remote() && wider.is_none();
        let (pinned, range) = match wider {
            Some(wider) => wider,
            None if booking.book(cost(&miss.least)?) => (self.pin(miss, &miss.least)?, &miss.least),
            None => {
                drop(booking);
                return self.uncached(miss, Uncached::Full).map(Some);
            }
        };
        let tag = whole.filter(|whole| whole != range).map_or(0, |piece_of| piece_of.start);
        let terms = RegionTerms { scope: self.entries.scope, tag, is_exact };
        let share = Share::witnessed(device, pinned, witness, terms);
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
            return self.note_uncached(share, Uncached::Full);
        }
        // The new entry goes in first, so that hits on the old ones never find nothing.
        locked.insert(share.clone());
        locked.replace(share, |old| makes_needless(share, old));
        self.entries.counts.misses.fetch_add(1, Relaxed);
        locked.finish();
    }

    /// A registration for this use only, of exactly what was asked.
    fn uncached(&self, miss: &Miss, why: Uncached) -> Result<RawHold> {
        let share = Share::new(&self.entries.domain.device, self.pin(miss, &miss.asked)?, 0);
        self.note_uncached(&share, why);
        Ok(share.into())
    }

    fn note_uncached(&self, share: &Share, why: Uncached) {
        share.note_uncached(why);
        let is_first = self.entries.counts.uncached[why as usize].fetch_add(1, Relaxed) == 0;
        if is_first && why != Uncached::Full {
            say!(Info, "{}", why.advice());
        }
    }

    fn pin(&self, miss: &Miss, range: &Range<usize>) -> Result<Pinned> {
        self.entries.domain.device.pin(self.request(miss, range))
    }

    fn request(&self, miss: &Miss, range: &Range<usize>) -> PinRequest<'_> {
        let start = NonNull::new(miss.start.with_addr(range.start).cast_mut());
        let start = start.expect("the first page was refused");
        // SAFETY: `get_slow`'s caller vouches for what was asked. The rest shares its pages or its
        // tracked block, so it is mapped too. A peer gets access to the rest only if the cache's
        // builder has vouched for that.
        unsafe { PinRequest::new(&self.entries.domain.account, start, range.len(), miss.access) }
    }
}
