//! The two ways to keep a region: by a count in it, and by a hazard pointer of the calling thread.

use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use super::device::{Device, Pinned};
use super::region::{ALL_RIGHTS, Body, EXACT, Region, SLOW, STRICT, access_flags};
use crate::memory::hazard::{HazardPointer, HazardRecord, LIVE, Life, READY, Scan};
use crate::memory::recency::Resident;
use crate::sys::out_of_line;
use crate::witness::{Probe, Uncached, Witness};
use crate::{Access, Error, ErrorKind, Result};

/// Whom a region with a witness belongs to, and what it serves.
pub(crate) struct RegionTerms {
    pub(crate) scope: u64,
    /// A number that means something to the owner.
    pub(crate) tag: usize,
    /// The region has remote access, and serves only requests for its very range.
    pub(crate) is_exact: bool,
}

/// Keeps a region by a count in it.
pub(crate) struct Share(RawHold);

impl Share {
    /// Makes a region of `pinned`, for all users of the domain. Its owner keeps the memory mapped.
    /// It is not in the table, and allows no other holds yet.
    pub(crate) fn new(device: &Arc<Device>, pinned: Pinned, tag: usize) -> Self {
        Self::begin(device, pinned, None, RegionTerms { scope: device.id, tag, is_exact: false })
    }

    /// The same, for memory whose end a witness reports.
    pub(crate) fn witnessed(
        device: &Arc<Device>,
        pinned: Pinned,
        by: Witness,
        on: RegionTerms,
    ) -> Self {
        Self::begin(device, pinned, Some(by), on)
    }

    fn begin(
        device: &Arc<Device>,
        pinned: Pinned,
        witness: Option<Witness>,
        on: RegionTerms,
    ) -> Self {
        let (RegionTerms { scope, tag, is_exact }, device) = (on, device.clone());
        let (uncached, place) = (OnceLock::new(), 0.into());
        let body = Body { device, pinned, tag, witness, is_exact, uncached, place };
        Self::of(Region::begin(body, scope))
    }

    /// Notes why this region, which is in no table, serves only one use.
    pub(crate) fn note_uncached(&self, why: Uncached) {
        self.body().uncached.get_or_init(|| why);
    }

    fn of(region: &'static Region) -> Self {
        Self(RawHold { region, hazard: None })
    }

    pub(crate) fn try_new(region: &'static Region) -> Option<Self> {
        region.life.try_share().then(|| Self::of(region))
    }

    /// Whether nothing seems to keep the region but the `own` shares that the caller has.
    pub(crate) fn seems_idle(&self, own: u64, scan: &Scan) -> bool {
        self.life.shares() == own && !scan.saw(&self.life)
    }

    /// Lets go of regions that have left the table. Each ends now, or with its last hold. This
    /// calls the registrar, so the caller holds no lock. The error is the first reason why a region
    /// is still registered.
    pub(crate) fn retire(shares: Vec<Self>) -> Result<()> {
        Life::retire(shares.iter().map(|share| &share.life), || {
            let scan = Scan::now();
            move |life| scan.saw(life)
        });
        let end = |share: Self| unshare(std::mem::ManuallyDrop::new(share).region());
        // Every share is given back, also after an error.
        shares.into_iter().map(end).fold(Ok(()), Result::and)
    }
}

impl Clone for Share {
    fn clone(&self) -> Self {
        self.life.share_again();
        Self::of(self.region())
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

impl Resident for Share {
    fn place(&self) -> &AtomicU64 {
        &self.body().place
    }

    fn bytes(&self) -> usize {
        self.cost()
    }

    fn take_recent(&self) -> bool {
        self.life.take_recent()
    }
}

/// A hold without the registrar's type. It keeps a region by a hazard pointer or by a count.
pub(crate) struct RawHold {
    region: &'static Region,
    hazard: Option<&'static HazardPointer>,
}

impl RawHold {
    /// Keeps `region` if it is live, and marks it as recently used. `record` is the caller's own.
    #[inline]
    pub(super) fn new(
        region: &'static Region,
        record: Option<&'static HazardRecord>,
    ) -> Option<Self> {
        let Some(hazard) = record.and_then(HazardRecord::free) else {
            return Share::try_new(region).inspect(|_| region.life.set_recent()).map(Self::from);
        };
        // The hold is made either way, because its drop clears the hazard pointer.
        let held = Self { region, hazard: Some(hazard) };
        hazard.protect_and_mark(&region.life).then_some(held)
    }

    /// Marks `region` as used, as a first hit must, so that the hot path's check can accept it.
    #[inline]
    pub(crate) fn mark(region: &'static Region, record: &'static HazardRecord) {
        drop(Self::new(region, Some(record)));
    }

    /// The hot path: keeps `region` through the free `hazard`, and succeeds if the region serves
    /// `access` to `range` with no further check. The caller still checks the region's scope. The
    /// hold in the error is only to be dropped.
    #[inline(always)]
    pub(crate) fn hit(
        region: &'static Region,
        hazard: &'static HazardPointer,
        range: &Range<usize>,
        access: Access,
    ) -> Result<Self, Self> {
        // The region is not kept yet, so its flag is only a hint. Either check is right by itself.
        let is_strict = access.is_remote() && region.life.load() & STRICT != 0;
        let refused = if is_strict { SLOW | EXACT | ALL_RIGHTS } else { SLOW | STRICT };
        Self::hit_unless(refused, region, hazard, access, || region.covers(range))
    }

    /// The same, for a region that has exactly `range` and `access`.
    #[inline(always)]
    pub(crate) fn hit_exact(
        region: &'static Region,
        hazard: &'static HazardPointer,
        range: &Range<usize>,
        access: Access,
    ) -> Result<Self, Self> {
        Self::hit_unless(SLOW | ALL_RIGHTS, region, hazard, access, || region.is_at(range))
    }

    /// The same for local `access`, but a watched region serves too, and none with remote access
    /// does. The caller has made the checks of the witness.
    #[inline(always)]
    pub(crate) fn hit_watched(
        region: &'static Region,
        hazard: &'static HazardPointer,
        range: &Range<usize>,
        access: Access,
    ) -> Result<Self, Self> {
        const REMOTE: Access = Access(
            Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC).0
                & !Access::LOCAL_WRITE.0,
        );
        debug_assert!(!access.is_remote());
        Self::hit_unless(access_flags(REMOTE), region, hazard, access, || region.covers(range))
    }

    /// A region that has one of the flags in `refused`, beyond the rights that were asked for, does
    /// not serve.
    #[inline(always)]
    fn hit_unless(
        refused: u64,
        region: &'static Region,
        hazard: &'static HazardPointer,
        access: Access,
        has_the_bytes: impl FnOnce() -> bool,
    ) -> Result<Self, Self> {
        let wanted = READY | access_flags(access);
        let looked_at = wanted | refused | access_flags(Access::RELAXED_ORDERING);
        let word = hazard.protect(&region.life);
        let held = Self { region, hazard: Some(hazard) };
        let serves = word & looked_at == wanted
            && has_the_bytes()
            // SAFETY: the word says that the region is live, and the hazard pointer keeps it so.
            && unsafe { region.seal() }.is_intact();
        if serves { Ok(held) } else { Err(held) }
    }

    /// Whether the region has a witness that [`RawHold::hit`] cannot ask.
    #[inline(always)]
    pub(crate) fn is_slow(&self) -> bool {
        self.life.load() & SLOW != 0
    }

    /// Whether the region may be given out for `access` to `range`, which it covers. This is the
    /// whole rule, of which [`RawHold::hit`] checks the common case.
    pub(crate) fn serves(&self, range: &Range<usize>, access: Access, probe: &mut Probe) -> bool {
        let own = self.access();
        let Some(witness) = self.witness() else {
            // The region's owner chose its ordering.
            return (own | Access::RELAXED_ORDERING).contains(access);
        };
        let fits = match own.is_remote() {
            true => own == access && (!self.is_exact() || self.range() == *range),
            false => own.can_stand_in_for(access),
        };
        fits && witness.is_kept_by(range)
            && witness.vouches_for(&self.range(), probe, || self.life.load() & LIVE != 0)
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

    pub(crate) fn is_exact(&self) -> bool {
        self.body().is_exact
    }

    pub(super) fn uncached(&self) -> Option<Uncached> {
        self.body().uncached.get().copied()
    }

    pub(super) fn domain(&self) -> u64 {
        self.body().device.id
    }

    pub(crate) fn witness(&self) -> Option<&Witness> {
        self.body().witness.as_ref()
    }

    pub(crate) fn first_byte(&self) -> NonNull<u8> {
        self.body().pinned.start
    }

    /// What the region costs against the budget.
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
        match self.hazard {
            Some(hazard) if !hazard.release(&self.region.life) => {}
            hazard => {
                out_of_line();
                if hazard.is_some() { settle(self.region) } else { drop_share(self.region) }
            }
        }
    }
}

// A drop has nobody to give an error to. `Device::unpin` logs and counts it.

#[cold]
fn settle(region: &'static Region) {
    if region.life.settle(|| Scan::finds(&region.life)) {
        // SAFETY: the protocol has chosen this thread.
        let _ = unsafe { region.end() };
    }
}

#[inline(never)]
fn drop_share(region: &'static Region) {
    let _ = unshare(region);
}

fn unshare(region: &'static Region) -> Result<()> {
    const STILL_HELD: Error = Error::fixed(&(
        ErrorKind::Busy,
        "the region is still held, so it is not deregistered yet. It takes no new holds, and ends \
         when the last one is dropped.",
    ));
    // SAFETY: the protocol has chosen this thread.
    if region.life.unshare() { unsafe { region.end() } } else { Err(STILL_HELD) }
}
