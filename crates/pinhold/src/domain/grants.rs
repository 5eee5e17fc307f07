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
