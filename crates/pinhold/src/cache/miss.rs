//! A miss: from the second look to the new entry, with the registrar called outside every lock.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::entries::{Exit, entry};
use super::flight::Landing;
use super::plan::{Miss, makes_needless, pages};
use super::reaper;
use super::shared::Shared;
use crate::domain::{PinRequest, Pinned, RawHold, Share, checked_range};
use crate::runtime::callback::{Hush, say};
use crate::runtime::fork::PerProcess;
use crate::sys::map::Mapping;
use crate::sys::page_size;
use crate::witness::{Probe, Witness};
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

impl Shared {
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
        let device = &self.domain.device;
        device.check_process()?;
        let (start, len) = if len == 0 { (page_for_empty_slices()?, 1) } else { (start, len) };
        let asked = checked_range(start, len)?;
        let mut probe = Probe::default();
        loop {
            // Acquire: pairs with `keep`, so the search sees every entry that this count includes.
            let misses = self.counts.misses.load(Acquire);
            if let Some(held) = self.find(&asked, access, &mut probe) {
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

    /// `None` means that another thread has registered what may serve, so look again.
    fn miss(&self, miss: &Miss, misses: u64, probe: &mut Probe) -> Result<Option<RawHold>> {
        let (device, _hush) = (&self.domain.device, Hush::new());
        let (witness, bounds) = match self.witness(miss, probe) {
            Ok(found) => found,
            Err(why) => {
                let held = self.uncached(miss)?;
                if self.counts.unwitnessed[why as usize].fetch_add(1, Relaxed) == 0 {
                    say!(Info, "{}", super::stats::advice_for(why));
                }
                return Ok(Some(held));
            }
        };
        let Some(mut locked) = self.lock().unless_in_flight(miss)? else { return Ok(None) };
        let others_landed = self.counts.misses.load(Relaxed) != misses;
        locked.sweep();
        let range = self.widen(&locked, miss, &witness, &bounds);
        let landing = locked.take_off(miss, range.clone());
        // Here and below, what fails to deregister is logged and counted, and no fault of this miss.
        let _ = locked.finish();
        if others_landed && let Some(held) = self.find(&miss.asked, miss.access, probe) {
            return Ok(Some(held));
        }
        if !landing.book(device.cost(range.start, range.len())?) {
            drop(landing);
            let held = self.uncached(miss)?;
            self.counts.full.fetch_add(1, Relaxed);
            return Ok(Some(held));
        }
        let wide = (range != miss.least).then(|| device.try_pin(self.request(miss, &range)).ok());
        let pinned = wide.flatten().map_or_else(|| self.pin(miss, &miss.least), Ok)?;
        let share = Share::for_cache(device, pinned, self.id, witness);
        self.keep(&share, landing);
        Ok(Some(share.into()))
    }

    /// Makes a new region an entry, unless something has come between.
    fn keep(&self, share: &Share, landing: Landing<'_>) {
        reaper::start();
        let (mut locked, range) = (self.lock(), share.range());
        let unspoiled = landing.land(&mut locked);
        // A sweep under this lock either comes later and finds the entry, or we see its cause here.
        let intact = match &entry(share).witness {
            Witness::Tracked(seal) => seal.is_intact(),
            Witness::Watched(watch) => watch.was_never_touched(&range),
        };
        // While a pool waits for budget, an idle entry would keep it from ever hearing of room.
        if !(unspoiled && intact) || self.domain.device.is_room_awaited() {
            self.counts.full.fetch_add(1, Relaxed);
            return;
        }
        // The new entry goes in first, so that hits on the old ones never find nothing.
        locked.insert(share.clone());
        locked.remove_in(&range, Exit::Replaced, |old| makes_needless(share, old));
        // Release: whoever reads the new count then finds the entry.
        self.counts.misses.fetch_add(1, Release);
        let _ = locked.finish();
    }

    /// A registration for this use only, of exactly what was asked.
    fn uncached(&self, miss: &Miss) -> Result<RawHold> {
        Ok(Share::new(&self.domain.device, self.pin(miss, &miss.asked)?, 0).into())
    }

    fn pin(&self, miss: &Miss, range: &Range<usize>) -> Result<Pinned> {
        self.domain.device.pin(self.request(miss, range))
    }

    fn request(&self, miss: &Miss, range: &Range<usize>) -> PinRequest<'_> {
        let start = NonNull::new(miss.start.with_addr(range.start).cast_mut());
        let start = start.expect("the first page was refused");
        // SAFETY: `get_slow`'s caller vouches for what was asked. The rest shares its pages or its
        // tracked block, so it is mapped too, and no peer gets access to it.
        unsafe { PinRequest::new(&self.domain.account, start, range.len(), miss.access) }
    }
}
