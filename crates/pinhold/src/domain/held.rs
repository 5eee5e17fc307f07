//! The two ways to keep a region: by a count in it, and by a slot of the calling thread.

use std::ops::{Deref, Range};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::device::{Device, Pinned};
use super::region::{Body, Cached, Region};
use super::slots::{self, Scan, Slots};
use super::state::{self, LIVE, RECENT, SEEN, SLOW, Slot, State};
use crate::runtime::barrier;
use crate::sys::out_of_line;
use crate::witness::{Probe, Witness};
use crate::{Access, Error, ErrorKind, Result};

/// Keeps a region by a count in it.
pub(crate) struct Share(RawHold);

impl Share {
    /// Makes a region of `pinned`. It is not in the table, and allows no other holds yet.
    pub(crate) fn new(device: &Arc<Device>, pinned: Pinned, tag: usize) -> Self {
        Self::of(Body { device: device.clone(), pinned, tag, cached: None }, device.id)
    }

    /// The same, for an entry of the cache that has the number `scope`.
    pub(crate) fn for_cache(
        device: &Arc<Device>,
        pinned: Pinned,
        scope: u64,
        witness: Witness,
    ) -> Self {
        let cached = Some(Cached { witness, place: AtomicU64::new(0) });
        Self::of(Body { device: device.clone(), pinned, tag: 0, cached }, scope)
    }

    fn of(body: Body, scope: u64) -> Self {
        Self(RawHold { region: Region::begin(body, scope), slot: None })
    }

    pub(crate) fn try_new(region: &'static Region) -> Option<Self> {
        region.state.try_share().then(|| Self(RawHold { region, slot: None }))
    }

    /// Whether nothing seems to keep it but the `own` shares that the caller has.
    pub(crate) fn seems_idle(&self, own: u64, scan: &Scan) -> bool {
        self.state.shares() == own && !scan.saw(&self.state)
    }

    /// Lets go of regions that [`super::DomainCore::unlist`] took out of the table, with one barrier for
    /// all of them. Each ends now, or with its last hold. It calls the registrar, so no lock may
    /// be held. The error is the first reason why one has not been deregistered.
    pub(crate) fn retire(shares: Vec<Self>) -> Result<()> {
        let with_slots = || shares.iter().map(|share| &share.state).filter(|s| s.has_slots());
        if with_slots().next().is_some() {
            barrier::heavy();
            with_slots().for_each(State::fence);
            barrier::full();
            let scan = Scan::now();
            with_slots().filter(|state| !scan.saw(state)).for_each(State::forget_slots);
        }
        let mut outcome = Ok(());
        for share in shares {
            let region = share.region();
            std::mem::forget(share);
            let ended = match region.state.unshare() {
                // SAFETY: the state has chosen us.
                true => unsafe { region.end() },
                false => Err(STILL_HELD),
            };
            outcome = outcome.and(ended);
        }
        outcome
    }
}

const STILL_HELD: Error = Error::fixed(&(
    ErrorKind::Busy,
    "the region is still held, so it is not deregistered yet. It takes no new holds, and ends when \
     the last one is dropped.",
));

impl Clone for Share {
    fn clone(&self) -> Self {
        self.state.share_again();
        Self(RawHold { region: self.region(), slot: None })
    }
}

impl Deref for Share {
    type Target = RawHold;

    fn deref(&self) -> &RawHold {
        &self.0
    }
}

impl From<Share> for RawHold {
    fn from(share: Share) -> Self {
        share.0
    }
}

/// Keeps a region, by a slot or by a count.
pub(crate) struct RawHold {
    region: &'static Region,
    slot: Option<&'static Slot>,
}

impl RawHold {
    /// Keeps `region` if it is live, and marks it as recently used. `slots` are the caller's.
    pub(crate) fn new(region: &'static Region, slots: Option<&'static Slots>) -> Option<Self> {
        let Some(slot) = slots.and_then(Slots::free) else {
            let share = Share::try_new(region)?;
            region.state.mark(RECENT);
            return Some(share.into());
        };
        slot.protect(&region.state);
        let held = Self { region, slot: Some(slot) };
        (region.state.mark(SEEN | RECENT) & LIVE != 0).then_some(held)
    }

    /// The hot path of a hit: keeps `region` through the free `slot`, if it serves `access` to
    /// `range` with no more ado. The caller goes on to check its scope, or drops the error.
    #[inline(always)]
    pub(crate) fn hit(
        region: &'static Region,
        slot: &'static Slot,
        range: &Range<usize>,
        access: Access,
    ) -> Result<Self, Self> {
        let wanted = LIVE | SEEN | RECENT | state::access_flags(access);
        let looked_at = wanted | SLOW | state::access_flags(Access::RELAXED_ORDERING);
        let word = slot.protect(&region.state);
        let held = Self { region, slot: Some(slot) };
        let serves = word & looked_at == wanted
            && region.covers(range)
            // SAFETY: the word says that the region is live, and the slot keeps it so.
            && unsafe { region.seal() }.is_intact();
        if serves { Ok(held) } else { Err(held) }
    }

    /// Whether it may be given out for `access` to `range`, which it covers. This is the whole
    /// rule, of which [`RawHold::hit`] checks the common case.
    pub(crate) fn serves(&self, range: &Range<usize>, access: Access, probe: &mut Probe) -> bool {
        let own = self.access();
        let Some(cached) = self.cached() else {
            // Whoever made the region chose its ordering.
            return (own | Access::RELAXED_ORDERING).contains(access);
        };
        let exact = own == access && self.range() == *range;
        (exact || !own.is_remote() && own.can_stand_in_for(access))
            && match &cached.witness {
                Witness::Tracked(seal) => seal.is_intact(),
                Witness::Watched(watch) => {
                    probe.is_clear(watch.monitor)
                        && watch.is_intact(&self.range())
                        && self.state.load() & LIVE != 0
                }
            }
    }

    #[inline(always)]
    pub(crate) fn region(&self) -> &'static Region {
        self.region
    }

    fn body(&self) -> &Body {
        // SAFETY: `self` keeps the region, and so its body.
        unsafe { self.region.body() }
    }

    pub(crate) fn tag(&self) -> usize {
        self.body().tag
    }

    pub(super) fn domain(&self) -> u64 {
        self.body().device.id
    }

    pub(crate) fn cached(&self) -> Option<&Cached> {
        self.body().cached.as_ref()
    }

    pub(crate) fn first_byte(&self) -> NonNull<u8> {
        self.body().pinned.start
    }

    /// What it costs against the budget.
    pub(crate) fn cost(&self) -> usize {
        self.body().pinned.cost()
    }
}

impl Deref for RawHold {
    type Target = Region;

    #[inline(always)]
    fn deref(&self) -> &Region {
        self.region
    }
}

impl Drop for RawHold {
    #[inline(always)]
    fn drop(&mut self) {
        match self.slot {
            Some(slot) if !slot.release(&self.region.state) => {}
            slot => {
                out_of_line();
                if slot.is_some() { settle(self.region) } else { unshare(self.region) }
            }
        }
    }
}

// A drop has nobody to give an error to. `Device::unpin` logs and counts it.

#[cold]
fn settle(region: &'static Region) {
    let state = &region.state;
    if Slot::settle(state, || slots::targets().any(|target| ptr::eq(target, state))) {
        // SAFETY: the state has chosen us.
        let _ = unsafe { region.end() };
    }
}

#[inline(never)]
fn unshare(region: &'static Region) {
    if region.state.unshare() {
        // SAFETY: the state has chosen us.
        let _ = unsafe { region.end() };
    }
}
