//! Finding a buffer by its address. A slab's region has the address of the slab's bin as its tag.

use super::id::BufferId;
use super::lease::Lease;
use super::plan::SlabPlan;
use super::stock::{Bin, Stock};
use crate::domain::RawHold;

/// Added to the tag of a slab that has room for more buffers than its class allowed it.
const SHORT: usize = 1;

pub(super) fn slab_tag(bin: &Bin, plan: SlabPlan) -> usize {
    let short = bin.size != 0 && plan.buffers < plan.len / bin.size;
    std::ptr::from_ref(bin).addr() + if short { SHORT } else { 0 }
}

impl Stock {
    /// The index of the bin that a region's tag names, if the region is a slab of this pool.
    pub(super) fn bin_index(&self, tag: usize) -> Option<usize> {
        let index = tag.checked_sub(self.bins.as_ptr().addr())? / size_of::<Bin>();
        (index < self.bins.len()).then_some(index)
    }

    /// The buffer of this pool that starts at `address`, which is inside `slab`.
    pub(super) fn buffer_at(&self, slab: &RawHold, address: usize) -> Option<Lease> {
        let bin = &self.bins[self.bin_index(slab.tag())?];
        let buffers = match bin.size {
            0 => 1,
            size if slab.tag() & SHORT == 0 => slab.range().len() / size,
            _ => self.books().slab_of(BufferId::new(slab.region(), 0))?.buffers,
        };
        let offset = address - slab.range().start;
        let starts_one = offset.is_multiple_of(bin.size) && offset / bin.size.max(1) < buffers;
        starts_one.then(|| self.lease(BufferId::new(slab.region(), offset), bin))
    }
}
