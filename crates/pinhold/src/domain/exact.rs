//! The regions that serve only requests for their very range, as a cache's remote entries do.
//!
//! Thousands of them may lie on one page, so they stay out of the address table, whose chains they
//! would lengthen. A hash table with chains finds them without a lock. Its readers follow the
//! address table's rules: they may miss a region, and check what they find.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use super::region::Region;
use super::table::{ChainNodes, Link, PATIENCE};
use crate::Access;
use crate::memory::intervals::Intervals;
use crate::sys::sync::{Padded, lock};

/// The logarithm of the number of buckets in the first level.
const FIRST_BITS: usize = 6;

type Regions = Vec<&'static Region>;

#[derive(Default)]
pub(crate) struct ExactRegions {
    /// Each level has twice the buckets of the one before. Old ones stay, for delayed readers.
    levels: [OnceLock<Box<[Link]>>; 32],
    /// The level in use. Relaxed: it changes under the lock, and any level is safe to read.
    level: AtomicUsize,
    storage: Padded<Mutex<ExactStorage>>,
}

#[derive(Default)]
struct ExactStorage {
    nodes: ChainNodes,
    by_address: Intervals<&'static Region>,
}

/// An index below `buckets`, by Fibonacci hashing in two rounds.
#[inline(always)]
fn index(buckets: usize, range: &Range<usize>, access: Access) -> usize {
    const GOLDEN: usize = 0x9E37_79B9_7F4A_7C15;
    let start = (range.start ^ usize::from(access.0)).wrapping_mul(GOLDEN);
    let hash = (start >> 32 ^ range.end.wrapping_sub(range.start)).wrapping_mul(GOLDEN);
    (hash >> 32).wrapping_mul(buckets) >> 32
}

fn bucket<'a>(buckets: &'a [Link], range: &Range<usize>, access: Access) -> &'a Link {
    &buckets[index(buckets.len(), range, access)]
}

fn bucket_of<'a>(buckets: &'a [Link], region: &Region) -> &'a Link {
    bucket(buckets, &region.range(), region.access())
}

/// One level of an [`ExactRegions`], which it does not keep alive. Once the table has grown, the
/// view finds nothing.
#[derive(Clone, Copy)]
pub(crate) struct ExactView(NonNull<[Link]>);

impl ExactView {
    /// The hot path: the newest region that seems to be `range`. The caller checks it.
    ///
    /// # Safety
    ///
    /// The table lives.
    #[inline(always)]
    pub(crate) unsafe fn first(
        self,
        range: &Range<usize>,
        access: Access,
    ) -> Option<&'static Region> {
        // SAFETY: a level lives as long as its table, and the index is below its length.
        let bucket = unsafe { self.0.as_ref().get_unchecked(index(self.0.len(), range, access)) };
        bucket.find(|region| region.is_at(range))
    }
}

impl ExactRegions {
    fn buckets(&self, level: usize) -> &[Link] {
        let new = || (0..1usize << (FIRST_BITS + level)).map(|_| Link::default()).collect();
        self.levels[level].get_or_init(new)
    }

    pub(crate) fn view(&self) -> ExactView {
        ExactView(self.buckets(self.level.load(Relaxed)).into())
    }

    fn chain(&self, range: &Range<usize>, access: Access) -> impl Iterator<Item = &'static Region> {
        bucket(self.buckets(self.level.load(Relaxed)), range, access).regions()
    }

    /// Regions that seem to be `range`, without the lock. Some may be missing, and some may have
    /// other rights than `access`.
    pub(super) fn seemingly_at(
        &self,
        range: &Range<usize>,
        access: Access,
    ) -> impl Iterator<Item = &'static Region> {
        self.chain(range, access).take(PATIENCE).filter(|region| region.is_at(range))
    }

    /// Every region that has exactly `range` and `access`, and that `pick` picks while it is
    /// certain to be listed.
    pub(crate) fn at(
        &self,
        range: &Range<usize>,
        access: Access,
        pick: impl Fn(&Region) -> bool,
    ) -> Regions {
        let _locked = lock(&self.storage);
        let is_same = |region: &Region| region.is_at(range) && region.access() == access;
        self.chain(range, access).filter(|region| is_same(region) && pick(region)).collect()
    }

    /// The same, for the regions that overlap `range`.
    pub(crate) fn overlapping(
        &self,
        range: &Range<usize>,
        pick: impl Fn(&Region) -> bool,
    ) -> Regions {
        let storage = lock(&self.storage);
        storage.by_address.overlapping(range.clone()).copied().filter(|it| pick(it)).collect()
    }

    /// Opens a new region for holds, and lists it.
    pub(super) fn insert(&self, region: &'static Region) {
        let ExactStorage { nodes, by_address } = &mut *lock(&self.storage);
        let level = self.level.load(Relaxed);
        let mut buckets = self.buckets(level);
        if by_address.len() >= buckets.len() / 2 && level + 1 < self.levels.len() {
            let (old, new) = (buckets, self.buckets(level + 1));
            by_address.values().for_each(|&it| nodes.link(bucket_of(new, it), it));
            self.level.store(level + 1, Relaxed);
            by_address.values().for_each(|&it| nodes.unlink(bucket_of(old, it), it));
            buckets = new;
        }
        region.life.open();
        nodes.link(bucket_of(buckets, region), region);
        by_address.insert(&region.range(), region);
    }

    /// Closes a listed region, and takes it out.
    pub(super) fn remove(&self, region: &'static Region) {
        let ExactStorage { nodes, by_address } = &mut *lock(&self.storage);
        region.life.close();
        nodes.unlink(bucket_of(self.buckets(self.level.load(Relaxed)), region), region);
        by_address.remove(&region.range(), |&other| ptr::eq(other, region));
    }

    /// The most steps that a search for one range takes.
    #[cfg(all(test, not(loom)))]
    pub(crate) fn longest_chain(&self) -> usize {
        let buckets = self.buckets(self.level.load(Relaxed));
        buckets.iter().map(|link| link.regions().count()).max().unwrap_or(0)
    }
}
