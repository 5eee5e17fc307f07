//! Caches and tracked ranges.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::NonNull;

use pinhold::{CacheBuilder, TrackedRange};

use crate::arguments::{
    self, Growing, Out, array, create, flags, name, or_unlimited, read_options, required, results,
    write_stats,
};
use crate::carrier::{Carried, Carrier};
use crate::domain::{Domain, Hold};
use crate::registrar::Backend;
use crate::status::{Outcome, Status, destroy, guard};

pub(crate) type Cache = pinhold::Cache<Backend>;

#[repr(C)]
struct Options {
    struct_size: usize,
    max_regions: usize,
    max_bytes: usize,
    flags: u64,
    name: *const c_char,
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
        let options = unsafe { read_options(options, "options") }?;
        let [whole, whole_remote, metrics] = flags(options.flags, "options->flags")?;
        let builder = Cache::builder(required(domain, "domain")?)
            .max_regions(or_unlimited(options.max_regions))
            .max_bytes(or_unlimited(options.max_bytes))
            .whole_blocks(whole)
            .metrics(metrics);
        // SAFETY: the caller keeps the header's rules.
        let builder = unsafe { name(options.name) }?.into_iter().fold(builder, CacheBuilder::name);
        // SAFETY: the header asks the same of a caller that sets the flag.
        Ok(unsafe { builder.whole_blocks_remote(whole_remote) }.build()?)
    };
    guard(|| create(cache, "cache", make))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_cache_destroy(cache: Option<Box<Cache>>) {
    destroy(cache);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_cache_try_get(
    cache: Option<&Cache>,
    start: *const u8,
    len: usize,
    access: u32,
    hold: Out<'_, Carrier<Hold>>,
) -> Status {
    let get = || {
        let (cache, access) = (required(cache, "cache")?, arguments::access(access)?);
        // SAFETY: the header asks the same of the caller.
        Ok(unsafe { cache.try_get_raw(start, len, access) }?)
    };
    guard(|| Carrier::give(hold, get))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_cache_get_many(
    cache: Option<&Cache>,
    ranges: *const libc::iovec,
    count: usize,
    access: u32,
    holds: *mut MaybeUninit<Carrier<Hold>>,
) -> Status {
    // SAFETY: the caller keeps the header's rules. A zeroed hold is empty, and a filled one valid.
    guard(|| unsafe {
        let holds = results(holds, count, "holds")?;
        let (cache, access) = (required(cache, "cache")?, arguments::access(access)?);
        let ranges = array(ranges, count, "ranges")?.iter();
        let ranges = ranges.map(|range| (range.iov_base.cast_const().cast(), range.iov_len));
        let mut found = cache.get_many_raw(ranges, access).zip(&mut *holds);
        let outcome = found.try_for_each(|(hold, out)| hold.map(|hold| Carrier::fill(out, hold)));
        drop(found);
        if outcome.is_err() {
            holds.iter_mut().for_each(|hold| drop(hold.assume_init_mut().take_if_any()));
        }
        Ok(outcome?)
    })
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
            now.uncached_not_private(),
            now.uncached_no_userfaultfd(),
            now.uncached_watch_refused(),
            now.uncached_unsettled(),
            now.uncached_full(),
            now.uncached_not_allowed(),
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
