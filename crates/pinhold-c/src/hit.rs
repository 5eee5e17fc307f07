//! `pinhold_cache_get`, laid out for the hit.

use std::mem::MaybeUninit;

use pinhold::Access;

use crate::arguments::{self, ACCESSES, Out, required};
use crate::cache::Cache;
use crate::carrier::Carrier;
use crate::domain::Hold;
use crate::ordering::is_watched;
use crate::status::{Status, destroy, guard};

/// A hit calls nothing and cannot panic, so it saves no registers. All else is a jump away.
#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_cache_get(
    cache: Option<&Cache>,
    start: *const u8,
    len: usize,
    access: u32,
    hold: Out<'_, Carrier<Hold>>,
) -> Status {
    // SAFETY: the header asks the caller to keep the cache's contract.
    unsafe {
        match access {
            _ if is_watched() => get_in_full(cache, start, len, access, hold),
            0 => try_hit(cache, start, len, (0, Access::LOCAL_READ), hold),
            _ => get_for(access)(cache, start, len, access, hold),
        }
    }
}

/// It is marked cold only so that a hit for local reading takes no jump.
#[cold]
#[inline(always)]
fn get_for(access: u32) -> Get {
    WITH_RIGHTS.get(access as usize).copied().unwrap_or(get_in_full)
}

type Get =
    unsafe extern "C" fn(Option<&Cache>, *const u8, usize, u32, Out<'_, Carrier<Hold>>) -> Status;

macro_rules! for_each_access {
    ($($bits:literal)*) => { [$(get_with_rights::<$bits>),*] };
}

static WITH_RIGHTS: [Get; ACCESSES.len()] = for_each_access!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
);

/// Each set of rights has a function of its own, so that each kind of hit runs straight through.
unsafe extern "C" fn get_with_rights<const BITS: u32>(
    cache: Option<&Cache>,
    start: *const u8,
    len: usize,
    _: u32,
    hold: Out<'_, Carrier<Hold>>,
) -> Status {
    // SAFETY: the caller keeps the cache's contract.
    unsafe { try_hit(cache, start, len, (BITS, const { ACCESSES[BITS as usize] }), hold) }
}

#[inline(always)]
unsafe fn try_hit(
    cache: Option<&Cache>,
    start: *const u8,
    len: usize,
    (bits, access): (u32, Access),
    hold: Out<'_, Carrier<Hold>>,
) -> Status {
    // SAFETY: the caller keeps the cache's contract, and `hold` has room for a bare `Hold`.
    unsafe {
        let Some(hold) = hold else { return get_in_full(cache, start, len, bits, None) };
        let Some(cache) = cache else { return get_in_full(None, start, len, bits, Some(hold)) };
        match start.addr().checked_add(len).map(|end| cache.attempt(start.addr()..end, access)) {
            Some(Ok(hit)) => {
                Carrier::fill(hold, hit);
                Status::Ok
            }
            Some(Err(Some(useless))) => {
                hold.as_mut_ptr().cast::<Hold>().write(useless);
                drop_and_get(cache, start, len, bits, hold)
            }
            _ => get_in_full(Some(cache), start, len, bits, Some(hold)),
        }
    }
}

/// First drops the bare `Hold` in `hold`, which is passed there because no register is left.
#[cold]
#[inline(never)]
unsafe extern "C" fn drop_and_get(
    cache: &Cache,
    start: *const u8,
    len: usize,
    access: u32,
    hold: &mut MaybeUninit<Carrier<Hold>>,
) -> Status {
    // SAFETY: `try_hit` has written a `Hold` there, and the caller keeps the header's rules.
    unsafe {
        destroy(hold.as_ptr().cast::<Hold>().read());
        get_in_full(Some(cache), start, len, access, Some(hold))
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn get_in_full(
    cache: Option<&Cache>,
    start: *const u8,
    len: usize,
    access: u32,
    hold: Out<'_, Carrier<Hold>>,
) -> Status {
    let get = || {
        let (cache, access) = (required(cache, "cache")?, arguments::access(access)?);
        // SAFETY: the header asks the same of the caller. A miss refuses NULL, unless `len` is 0.
        Ok(unsafe { cache.get_raw(start, len, access) }?)
    };
    guard(|| Carrier::give(hold, get))
}
