//! What a card means when it refuses a region.

use std::io;
use std::ptr::NonNull;

use crate::registrar::access::Access;
use crate::registrar::failure::{explain, explain_as, zero_limit_as_no_room};
use crate::sys::{map, page_span, vma};

/// Broadcom's `bnxt_re` answers `EIO` or `EFAULT` when its tables are full. Those count as a lack of
/// room if the device `has_regions` to give up, and nothing is wrong with the memory.
pub(super) fn in_words(
    error: io::Error,
    start: NonNull<u8>,
    len: usize,
    access: Access,
    has_regions: bool,
) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EIO | libc::EFAULT) if has_regions && can_be_pinned(start, len, access) => {
            explain_as(io::ErrorKind::StorageFull, error, "the card seems to have no room for it")
        }
        Some(libc::EFAULT) => explain(
            error,
            "the memory must be mapped and, if the device is to write it, writable and not backed \
             by a disk file",
        ),
        _ => zero_limit_as_no_room(error),
    }
}

fn can_be_pinned(start: NonNull<u8>, len: usize, access: Access) -> bool {
    let (pages, writes) =
        (page_span(start.addr().get(), len), access.contains(Access::LOCAL_WRITE));
    let is_on_disk =
        || vma::within(&pages).is_none_or(|all| all.iter().any(|it| it.writes_to_disk));
    !(writes && is_on_disk()) && map::populate(&pages, writes).is_ok()
}

#[cfg(test)]
mod guest_tests {
    use std::ffi::{c_uint, c_void};
    use std::ptr;
    use std::sync::atomic::AtomicI32;
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::{Arc, OnceLock};

    use super::super::Verbs;
    use super::super::library::{Library, Mr, Pd};
    use super::*;
    use crate::sys::map::Mapping;
    use crate::{Cache, Domain, ErrorKind};

    /// Soft-RoCE is never full, so its refusal of a second region is made up.
    #[test]
    #[ignore = "needs the guest"]
    fn idle_regions_give_way_on_a_card_that_says_eio_or_efault() {
        static VERBS: OnceLock<Verbs> = OnceLock::new();
        static CODE: AtomicI32 = AtomicI32::new(0);
        unsafe extern "C" fn only_one(
            pd: *mut Pd,
            at: *mut c_void,
            len: usize,
            how: c_uint,
        ) -> *mut Mr {
            // SAFETY: the caller keeps the real function's contract, and `errno` is this thread's.
            unsafe {
                if VERBS.get().unwrap().0.regions.load(Relaxed) == 0 {
                    return (Library::load().unwrap().reg_mr)(pd, at, len, how);
                }
                *libc::__errno_location() = CODE.load(Relaxed);
                ptr::null_mut()
            }
        }
        let mut verbs = Verbs::open_first().unwrap();
        Arc::get_mut(&mut verbs.0).unwrap().library.reg_mr = only_one;
        let domain = Domain::builder(VERBS.get_or_init(|| verbs).clone()).build().unwrap();
        let cache = Cache::builder(&domain).build().unwrap();
        let (one, other) = (vec![1; 100_000], vec![2; 100_000]);
        for code in [libc::EIO, libc::EFAULT] {
            CODE.store(code, Relaxed);
            let held = cache.get(&one).unwrap();
            let full = cache.get(&other).unwrap_err();
            assert_eq!((full.kind(), full.raw_os_error()), (ErrorKind::Exhausted, Some(code)));
            drop(held);
            cache.get(&other).unwrap();

            // Memory that no card could write costs no entry.
            let read_only = Mapping::anonymous(1).unwrap();
            // SAFETY: the page is ours, and stays mapped.
            let refused = unsafe {
                libc::mprotect(read_only.start().as_ptr().cast(), 1, libc::PROT_READ);
                domain.register_raw(read_only.start(), 1, Access::LOCAL_WRITE).unwrap_err()
            };
            assert_eq!((refused.kind(), cache.stats().regions()), (ErrorKind::Registrar, 1));
        }
    }
}
