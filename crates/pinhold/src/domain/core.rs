//! Listing, finding and retiring a domain's regions.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::budget::Account;
use super::device::Device;
use super::share::{RawHold, Share};
use super::table::AddressTable;
use crate::memory::hazard::HazardRecord;
use crate::{Error, Result};

/// A domain without its registrar's type.
#[repr(align(128))] // Hits read it, so it must not share a line with the `Arc`'s counts.
pub(crate) struct DomainCore {
    pub(crate) table: AddressTable,
    pub(crate) id: u64,
    pub(crate) device: Arc<Device>,
    /// The account of every user that has no reserve of its own.
    pub(crate) account: Arc<Account>,
    pub(super) explicit_regions: AtomicUsize,
}

impl DomainCore {
    /// Puts a new region in the table. Its owner must retire it, or it stays for good.
    pub(crate) fn list(&self, share: &Share) {
        let mut table = self.table.lock();
        share.life.open();
        table.insert(share.region());
    }

    /// Takes a region out of the table, and refuses new holds. [`Share::retire`] must follow.
    pub(crate) fn unlist(&self, share: &Share) {
        let mut table = self.table.lock();
        share.life.close();
        table.remove(share.region());
    }

    /// [`DomainCore::unlist`], then [`Share::retire`].
    pub(crate) fn retire(&self, shares: Vec<Share>) -> Result<()> {
        shares.iter().for_each(|share| self.unlist(share));
        Share::retire(shares)
    }

    /// Holds a region that covers `range`, and that `accept` agrees to. It takes the table's lock
    /// only if the search without the lock finds nothing.
    pub(crate) fn find(
        &self,
        range: &Range<usize>,
        mut accept: impl FnMut(&RawHold) -> bool,
    ) -> Option<RawHold> {
        let record = HazardRecord::of_this_thread();
        let mut check = |region| {
            let held = RawHold::new(region, record)?;
            (held.domain() == self.id && held.covers(range) && accept(&held)).then_some(held)
        };
        self.table.covering(range).find_map(&mut check).or_else(|| {
            // A hold that is dropped can deregister, so none is taken under the lock.
            let candidates: Vec<_> = self.table.lock().covering(range).collect();
            candidates.into_iter().find_map(check)
        })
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
