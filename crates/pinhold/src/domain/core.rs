//! Listing, finding and retiring a domain's regions.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::budget::Account;
use super::device::Device;
use super::exact::ExactRegions;
use super::mirrors::Mirrors;
use super::region::Region;
use super::share::{RawHold, Share};
use super::table::AddressTable;
use crate::memory::hazard::HazardRecord;
use crate::witness::Probe;
use crate::{Access, Error, Result};

/// A domain without its registrar's type.
#[repr(align(128))] // Hits read it, so it must not share a line with the `Arc`'s counts.
pub(crate) struct DomainCore {
    pub(crate) table: AddressTable,
    pub(crate) exact: ExactRegions,
    pub(crate) mirrors: Mirrors,
    pub(crate) id: u64,
    pub(crate) device: Arc<Device>,
    /// The account of every user that has no reserve of its own.
    pub(crate) account: Arc<Account>,
    pub(super) explicit_regions: AtomicUsize,
}

impl DomainCore {
    /// Puts a new region in the table. Its owner must retire it, or it stays for good.
    pub(crate) fn list(&self, share: &Share) {
        if share.is_exact() {
            return self.exact.insert(share.region());
        }
        let mut table = self.table.lock();
        share.life.open();
        table.insert(share.region());
    }

    /// Takes a region out of the table, and refuses new holds. [`Share::retire`] must follow.
    pub(crate) fn unlist(&self, share: &Share) {
        if share.is_exact() {
            return self.exact.remove(share.region());
        }
        let mut table = self.table.lock();
        share.life.close();
        table.remove(share.region());
    }

    /// [`DomainCore::unlist`], then [`Share::retire`].
    pub(crate) fn retire(&self, shares: Vec<Share>) -> Result<()> {
        shares.iter().for_each(|share| self.unlist(share));
        Share::retire(shares)
    }

    /// Holds a region that covers `range`, that is not exact, and that `accept` agrees to.
    pub(crate) fn find(
        &self,
        range: &Range<usize>,
        accept: impl FnMut(&RawHold) -> bool,
    ) -> Option<RawHold> {
        self.find_for(range, Access::LOCAL_READ, accept)
    }

    /// The same, but exact regions count too if `access` is remote. It takes a lock only if the
    /// search without one finds nothing.
    pub(crate) fn find_for(
        &self,
        range: &Range<usize>,
        access: Access,
        mut accept: impl FnMut(&RawHold) -> bool,
    ) -> Option<RawHold> {
        let record = HazardRecord::of_this_thread();
        let mut check = |region: &'static Region| {
            let held = RawHold::new(region, record)?;
            (held.domain() == self.id && held.covers(range) && accept(&held)).then_some(held)
        };
        let exact = access.is_remote().then_some(&self.exact);
        let found = exact.and_then(|exact| exact.seemingly_at(range, access).find_map(&mut check));
        found.or_else(|| self.table.covering(range).find_map(&mut check)).or_else(|| {
            // A hold that is dropped can deregister, so none is taken under a lock.
            let mut candidates =
                exact.map_or_else(Vec::new, |exact| exact.at(range, access, |_| true));
            candidates.extend(self.table.lock().covering(range));
            candidates.into_iter().find_map(check)
        })
    }

    /// Holds any region that may be given out for `access` to `range`.
    pub(super) fn find_serving(&self, range: &Range<usize>, access: Access) -> Option<RawHold> {
        let mut probe = Probe::default();
        self.find_for(range, access, |held| held.serves(range, access, &mut probe))
    }
}

impl Drop for DomainCore {
    fn drop(&mut self) {
        if self.device.made_in.is_current() {
            self.device.run_deferred();
        }
    }
}

/// The addresses of `len` bytes at `start`, if there can be such memory.
#[inline]
pub(crate) fn checked_range(start: *const u8, len: usize) -> Result<Range<usize>> {
    #[cold]
    fn impossible(start: *const u8, len: usize) -> Error {
        Error::invalid(format!(
            "{len} bytes at {start:p} do not fit in the address space. Check the length."
        ))
    }
    // Room is left for rounding up to a page or a span.
    match start.addr().checked_add(len) {
        Some(end) if len <= isize::MAX as usize && end <= usize::MAX - (1 << 32) => {
            Ok(start.addr()..end)
        }
        _ => Err(impossible(start, len)),
    }
}
