//! Why requests are slow, with advice that names the C interface.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use pinhold::{CacheStats, Uncached};

use crate::arguments::{Out, answer, required};
use crate::cache::Cache;
use crate::carrier::Carrier;
use crate::domain::Hold;
use crate::status::{Status, guard};

/// A cause, its count and its advice.
type Cause = (Uncached, fn(&CacheStats) -> u64, &'static CStr);

/// In the order of the `PINHOLD_UNCACHED_*` constants, which start at 1.
const CAUSES: [Cause; 6] = [
    (
        Uncached::NotPrivate,
        CacheStats::uncached_not_private,
        c"Shared, file and PROT_NONE mappings are registered for each use, since nothing reports \
          their end. Declare them with pinhold_track, or use pinhold_domain_register.",
    ),
    (
        Uncached::NoUserfaultfd,
        CacheStats::uncached_no_userfaultfd,
        c"This process has no userfaultfd, so untracked memory is registered for each use. Use \
          libpinhold_hooks.so or pinhold_track, or allow the call; `pinhold doctor` says how.",
    ),
    (
        Uncached::WatchRefused,
        CacheStats::uncached_watch_refused,
        c"A mapping was not watched, because another userfaultfd has it or the process is near \
          half of vm.max_map_count. Use libpinhold_hooks.so or pinhold_track.",
    ),
    (
        Uncached::Unsettled,
        CacheStats::uncached_unsettled,
        c"Other threads kept unmapping watched memory, so requests were registered for one use. \
          Tracked memory is not affected: use libpinhold_hooks.so or pinhold_track.",
    ),
    (
        Uncached::Full,
        CacheStats::uncached_full,
        c"The cache had no room, so requests were registered for one use. Raise its max_regions, \
          its max_bytes or the domain's budget, or release holds sooner.",
    ),
    (
        Uncached::NotAllowed,
        CacheStats::uncached_not_allowed,
        c"CUDA's memory is pinned for each use, since an idle entry would change what the program's \
          own CUDA calls do. Use a pool or pinhold_domain_register, or see \
          PINHOLD_CUDA_ALLOW_CACHING.",
    ),
];

const WATCHED: &CStr = c"Hits on untracked memory cost a system call each. Use \
    libpinhold_hooks.so, pinhold_track or pinhold_cache_get_many.";

#[unsafe(no_mangle)]
extern "C" fn pinhold_hold_uncached(
    hold: Option<&Carrier<Hold>>,
    why: Out<'_, c_int>,
    advice: Out<'_, *const c_char>,
) -> Status {
    let advice = advice.map(|advice| advice.write(ptr::null()));
    let find = || {
        let Some(found) = required(hold, "hold")?.peek()?.uncached() else { return Ok(0) };
        let at = CAUSES.iter().position(|(it, ..)| *it == found).expect("every cause is listed");
        advice.into_iter().for_each(|advice| *advice = CAUSES[at].2.as_ptr());
        Ok(at as c_int + 1)
    };
    guard(|| answer(why, "why", find))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_cache_advice(
    cache: Option<&Cache>,
    advice: Out<'_, *const c_char>,
) -> Status {
    let find = || {
        let stats = required(cache, "cache")?.stats();
        let causes = CAUSES.iter().map(|(_, count, advice)| (count(&stats), *advice));
        let slow = causes.chain([(stats.watched_hits(), WATCHED)]).filter(|&(count, _)| count > 0);
        Ok(slow.max().map_or(ptr::null(), |(_, advice)| advice.as_ptr()))
    };
    guard(|| answer(advice, "advice", find))
}
