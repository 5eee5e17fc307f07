//! `pinhold_cache_get`, laid out for the hit.

use std::mem::MaybeUninit;

use pinhold::Access;

use crate::arguments::{self, Out, required};
use crate::cache::Cache;
use crate::carrier::Carrier;
use crate::domain::Hold;
use crate::ordering::is_watched;
use crate::status::{Status, destroy, guard};

/// A local hit calls nothing and cannot panic, so it saves no registers. All else is a jump away.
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
            _ => get_with_rights(cache, start, len, access, hold),
        }
    }
}

/// This is a function of its own, so that each kind of hit runs straight through.
#[inline(never)]
unsafe extern "C" fn get_with_rights(
    cache: Option<&Cache>,
    start: *const u8,
    len: usize,
    access: u32,
    hold: Out<'_, Carrier<Hold>>,
) -> Status {
    // SAFETY: the caller keeps the cache's contract.
    unsafe {
        match access {
            1 => try_hit(cache, start, len, (1, Access::LOCAL_WRITE), hold),
            _ => get_with_any_rights(cache, start, len, access, hold),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn get_with_any_rights(
    cache: Option<&Cache>,
    start: *const u8,
    len: usize,
    bits: u32,
    hold: Out<'_, Carrier<Hold>>,
) -> Status {
    // SAFETY: the caller keeps the cache's contract.
    unsafe {
        match arguments::known_access(bits) {
            Some(access) => try_hit(cache, start, len, (bits, access), hold),
            None => get_in_full(cache, start, len, bits, hold),
        }
    }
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
