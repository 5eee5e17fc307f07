//! The regions that serve only requests for their very range, as a cache's remote entries do.
//!
//! Thousands of them may lie on one page, so they stay out of the address table, whose chains they
//! would lengthen. A hash table with chains finds them without a lock. Its readers follow the
//! address table's rules: they may miss a region, and check what they find.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use super::region::Region;
use super::table::{ChainNodes, Link, PATIENCE};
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

/// Fibonacci hashing, in two rounds.
fn bucket<'a>(buckets: &'a [Link], range: &Range<usize>) -> &'a Link {
    const GOLDEN: usize = 0x9E37_79B9_7F4A_7C15;
    let start = range.start.wrapping_mul(GOLDEN);
    let hash = (start ^ start >> 32 ^ range.len()).wrapping_mul(GOLDEN);
    &buckets[hash >> (usize::BITS - buckets.len().ilog2())]
}

impl ExactRegions {
    fn buckets(&self, level: usize) -> &[Link] {
        let new = || (0..1usize << (FIRST_BITS + level)).map(|_| Link::default()).collect();
        self.levels[level].get_or_init(new)
    }

    fn chain(&self, range: &Range<usize>) -> impl Iterator<Item = &'static Region> {
        let buckets = self.levels[self.level.load(Relaxed)].get();
        buckets.map(|buckets| bucket(buckets, range)).into_iter().flat_map(Link::regions)
    }

    /// Regions that seem to be `range`, without the lock. Some may be missing.
    pub(super) fn seemingly_at(
        &self,
        range: &Range<usize>,
    ) -> impl Iterator<Item = &'static Region> {
        self.chain(range).take(PATIENCE).filter(|region| region.range() == *range)
    }

    /// Every region that is `range`, and that `pick` picks while it is certain to be listed.
    pub(crate) fn at(&self, range: &Range<usize>, pick: impl Fn(&Region) -> bool) -> Regions {
        let _locked = lock(&self.storage);
        self.chain(range).filter(|region| region.range() == *range && pick(region)).collect()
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
            by_address.values().for_each(|&it| nodes.link(bucket(new, &it.range()), it));
            self.level.store(level + 1, Relaxed);
            by_address.values().for_each(|&it| nodes.unlink(bucket(old, &it.range()), it));
            buckets = new;
        }
        region.life.open();
        nodes.link(bucket(buckets, &region.range()), region);
        by_address.insert(&region.range(), region);
    }

    /// Closes a listed region, and takes it out.
    pub(super) fn remove(&self, region: &'static Region) {
        let ExactStorage { nodes, by_address } = &mut *lock(&self.storage);
        region.life.close();
        nodes.unlink(bucket(self.buckets(self.level.load(Relaxed)), &region.range()), region);
        by_address.remove(&region.range(), |&other| ptr::eq(other, region));
    }

    /// The most steps that a search for one range takes.
    #[cfg(all(test, not(loom)))]
    pub(crate) fn longest_chain(&self) -> usize {
        let buckets = self.buckets(self.level.load(Relaxed));
        buckets.iter().map(|link| link.regions().count()).max().unwrap_or(0)
    }
}
