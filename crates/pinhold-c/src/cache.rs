//! Caches and tracked ranges.

use std::ops::Range;
use std::ptr::NonNull;

use pinhold::TrackedRange;

use crate::arguments::{Growing, Out, create, or_unlimited, read_options, required, write_stats};
use crate::carrier::{Carried, Carrier};
use crate::domain::Domain;
use crate::registrar::Any;
use crate::status::{Outcome, Status, destroy, guard};

pub(crate) type Cache = pinhold::Cache<Any>;

#[repr(C)]
struct Options {
    struct_size: usize,
    max_regions: usize,
    max_bytes: usize,
}

// SAFETY: the struct's fields are words that may be 0.
unsafe impl Growing for Options {}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_cache_create(
    domain: Option<&Domain>,
    options: *const Options,
    cache: Out<'_, Option<Box<Cache>>>,
) -> Status {
    let make = || {
        // SAFETY: the caller keeps the header's rules.
        let Options { max_regions, max_bytes, .. } = unsafe { read_options(options, "options") }?;
        Ok(Cache::builder(required(domain, "domain")?)
            .max_regions(or_unlimited(max_regions))
            .max_bytes(or_unlimited(max_bytes))
            .build()?)
    };
    guard(|| create(cache, "cache", make))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_cache_destroy(cache: Option<Box<Cache>>) {
    destroy(cache);
}

/// The range of these bytes. A length that wraps gives a range that the cache refuses.
fn range(start: Option<NonNull<u8>>, len: usize) -> Outcome<Range<*const u8>> {
    let start = required(start, "start")?.as_ptr().cast_const();
    Ok(start..start.wrapping_add(len))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_cache_revoke(
    cache: Option<&Cache>,
    start: Option<NonNull<u8>>,
    len: usize,
) -> Status {
    guard(|| Ok(required(cache, "cache")?.revoke(range(start, len)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_cache_invalidate(
    cache: Option<&Cache>,
    start: Option<NonNull<u8>>,
    len: usize,
) -> Status {
    guard(|| Ok(required(cache, "cache")?.invalidate(range(start, len)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_cache_flush(cache: Option<&Cache>) -> Status {
    guard(|| Ok(required(cache, "cache")?.flush()?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_cache_get_stats(cache: Option<&Cache>, stats: *mut usize) -> Status {
    guard(|| {
        let now = required(cache, "cache")?.stats();
        let fields = [
            now.owned_hits(),
            now.tracked_hits(),
            now.watched_hits(),
            now.misses(),
            now.uncached(),
            now.evictions(),
            now.invalidations(),
            now.regions() as u64,
            now.pinned_bytes() as u64,
        ];
        // SAFETY: the caller keeps the header's rules.
        unsafe { write_stats(stats, &fields) }
    })
}

impl Carried for TrackedRange {
    const NAME: &str = "range";
    type Public = ();
    type Room = [usize; 4];

    fn public(&mut self) {}
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_track(
    start: Option<NonNull<u8>>,
    len: usize,
    range: Out<'_, Carrier<TrackedRange>>,
) -> Status {
    // SAFETY: the header asks the same of the caller.
    let track = || Ok(unsafe { TrackedRange::new(required(start, "start")?, len) }?);
    guard(|| Carrier::give(range, track))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_untrack(range: Option<&mut Carrier<TrackedRange>>) -> Status {
    Carrier::end(range)
}
