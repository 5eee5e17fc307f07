//! Refusals that only real cards give.

use std::ffi::{c_uint, c_void};
use std::ptr;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::Verbs;
use super::library::{Library, Mr, Pd};
use crate::sys::map::Mapping;
use crate::{Access, Cache, Domain, ErrorKind};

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
