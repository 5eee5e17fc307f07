//! What a pool knows about one slab, and the sums over its slabs.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::id::BufferId;
use super::taker::Taker;
use crate::domain::Share;

pub(super) struct PoolSlab {
    pub(super) share: Share,
    /// The index of the slab's bin.
    pub(super) bin: usize,
    /// The class that the slab counts under. For a temporary buffer, that is not its bin's class.
    pub(super) class: usize,
    /// The size of each buffer, or 0 if the slab is one temporary buffer.
    pub(super) size: usize,
    pub(super) buffers: usize,
    /// How many of the buffers are free. It is right only while the pool keeps count.
    pub(super) idle: usize,
    /// The buffers that are out with requests which passed a waiter.
    pub(super) backfilled: BTreeSet<BufferId>,
    pub(super) pages: SlabPages,
    /// Who has each buffer that is out. It is empty unless the pool is checked.
    pub(super) takers: Box<[Option<Taker>]>,
}

impl PoolSlab {
    pub(super) fn buffer(&self, index: usize) -> BufferId {
        BufferId::new(self.share.region(), index * self.size)
    }
}

/// Whether a slab is mapped for huge pages, and whether it got the NUMA policy that it asked for.
pub(super) struct SlabPages {
    pub(super) huge: bool,
    pub(super) bound: bool,
}

/// Sums over a pool's slabs. They are Relaxed because they change under the pool's lock.
#[derive(Default)]
pub(super) struct SlabTotals {
    pub(super) count: AtomicUsize,
    /// How many slabs the pool has given up so far.
    pub(super) removals: AtomicUsize,
    pub(super) huge_bytes: AtomicUsize,
    pub(super) unbound_bytes: AtomicUsize,
}

impl SlabTotals {
    fn parts(&self, slab: &PoolSlab) -> [(&AtomicUsize, usize); 3] {
        let (len, SlabPages { huge, bound }) = (slab.share.range().len(), &slab.pages);
        let (huge, unbound) = (len * usize::from(*huge), len * usize::from(!bound));
        [(&self.count, 1), (&self.huge_bytes, huge), (&self.unbound_bytes, unbound)]
    }

    pub(super) fn note_added(&self, slab: &PoolSlab) {
        self.parts(slab).into_iter().for_each(|(sum, part)| _ = sum.fetch_add(part, Relaxed));
    }

    pub(super) fn note_removed(&self, slab: &PoolSlab) {
        self.parts(slab).into_iter().for_each(|(sum, part)| _ = sum.fetch_sub(part, Relaxed));
        self.removals.fetch_add(1, Relaxed);
    }
}
