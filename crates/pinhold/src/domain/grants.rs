//! The ranges that the registrar really has, where that must be known for certain. Unlike the
//! table, this includes regions that are being registered, uncached, retired but held, or failed
//! to deregister.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Mutex;

use crate::Access;
use crate::registrar::Limits;
use crate::sys::page_span;
use crate::sys::sync::lock;

/// How many regions have each start and length. There is a map for each power of two of length, so
/// a search looks back in each map only as far as its regions can reach.
#[derive(Default)]
struct GrantedRanges(BTreeMap<u32, BTreeMap<(usize, usize), usize>>);

impl GrantedRanges {
    fn like(&mut self, len: usize) -> &mut BTreeMap<(usize, usize), usize> {
        self.0.entry(len.ilog2()).or_default()
    }

    fn add(&mut self, start: usize, len: usize) {
        *self.like(len).entry((start, len)).or_default() += 1;
    }

    /// The start and the length of each region that may overlap `range`.
    fn near(&self, range: &Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        self.0.iter().flat_map(|(&log, counts)| {
            let reach = usize::MAX >> (usize::BITS - 1 - log);
            counts.range((range.start.saturating_sub(reach), 0)..(range.end, 0)).map(|(&at, _)| at)
        })
    }

    fn any_in(&self, range: &Range<usize>) -> bool {
        self.near(range).any(|(start, len)| start + len > range.start)
    }
}

pub(crate) struct Grants {
    remote: Mutex<GrantedRanges>,
    /// Kept only for a registrar that refuses overlaps.
    all: Option<Mutex<GrantedRanges>>,
}

impl Grants {
    pub(super) fn new(limits: &Limits) -> Self {
        Self { remote: Mutex::default(), all: (!limits.allows_overlap()).then(Mutex::default) }
    }

    /// Adds a region, unless the registrar refuses overlaps and has one of its pages already.
    #[must_use]
    pub(super) fn add(&self, start: NonNull<u8>, len: usize, access: Access) -> bool {
        let start = start.addr().get();
        if let Some(mut all) = self.all.as_ref().map(lock) {
            if all.any_in(&page_span(start, len)) {
                return false;
            }
            all.add(start, len);
        }
        if access.is_remote() {
            lock(&self.remote).add(start, len);
        }
        true
    }

    pub(super) fn remove(&self, start: NonNull<u8>, len: usize, access: Access) {
        let key = (start.addr().get(), len);
        let remote = access.is_remote().then_some(&self.remote);
        for mut ranges in remote.into_iter().chain(&self.all).map(lock) {
            if let Some(count @ 2..) = ranges.like(len).remove(&key) {
                ranges.like(len).insert(key, count - 1);
            }
        }
    }

    /// Whether a peer can reach any of `range`.
    pub(crate) fn is_open_to_peers(&self, range: &Range<usize>) -> bool {
        lock(&self.remote).any_in(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_region_does_not_lengthen_the_search_among_short_ones() {
        let (mut ranges, far) = (GrantedRanges::default(), 1 << 30);
        for (start, len) in (0..1000).map(|n| (n * 8192, 4096)).chain([(far, far - 1)]) {
            ranges.add(start, len);
        }
        let gap = 900 * 8192 + 4096..901 * 8192;
        assert!(!ranges.any_in(&gap) && ranges.any_in(&(gap.start - 1..gap.end)));
        assert_eq!(ranges.near(&gap).count(), 1);
        let end = 2 * far - 1;
        assert!(ranges.any_in(&(end - 1..end)) && !ranges.any_in(&(end..end + 1)));
    }
}
