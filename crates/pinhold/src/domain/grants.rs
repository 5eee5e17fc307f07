//! The ranges that the registrar really has, where that must be known for certain. Unlike the
//! table, this includes regions that are being registered, uncached, retired but held, or failed
//! to deregister.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Mutex;

use crate::Access;
use crate::memory::coverage::Coverage;
use crate::memory::intervals::Intervals;
use crate::registrar::Limits;
use crate::sys::page_span;
use crate::sys::sync::lock;

pub(crate) struct Grants {
    remote: Mutex<Intervals<()>>,
    /// Kept only for a registrar that refuses overlaps.
    all: Option<Mutex<Coverage>>,
    may_share_pages: bool,
}

impl Grants {
    pub(super) fn new(limits: &Limits) -> Self {
        let all = (!limits.allows_overlap()).then(Mutex::default);
        Self { remote: Mutex::default(), all, may_share_pages: limits.allows_shared_pages() }
    }

    /// The addresses that no other region may have, if the registrar refuses overlaps.
    pub(super) fn needed_for(&self, start: NonNull<u8>, len: usize) -> Range<usize> {
        let start = start.addr().get();
        if self.may_share_pages { start..start + len } else { page_span(start, len) }
    }

    /// Adds a region, unless the registrar refuses overlaps and has a part of it already.
    #[must_use]
    pub(super) fn add(&self, start: NonNull<u8>, len: usize, access: Access) -> bool {
        let (needed, start) = (self.needed_for(start, len), start.addr().get());
        if let Some(mut all) = self.all.as_ref().map(lock) {
            if all.any_in(&needed) {
                return false;
            }
            all.add(start..start + len);
        }
        if access.is_remote() {
            lock(&self.remote).insert(&(start..start + len), ());
        }
        true
    }

    pub(super) fn remove(&self, start: NonNull<u8>, len: usize, access: Access) {
        let range = start.addr().get()..start.addr().get() + len;
        if access.is_remote() {
            lock(&self.remote).remove(&range, |()| true);
        }
        if let Some(all) = &self.all {
            lock(all).remove(range);
        }
    }

    /// Whether a peer can reach any of `range`.
    pub(crate) fn is_open_to_peers(&self, range: &Range<usize>) -> bool {
        lock(&self.remote).overlapping(range.clone()).next().is_some()
    }
}
