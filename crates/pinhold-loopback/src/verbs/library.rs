//! The functions of libibverbs that queue pairs need.

use std::ffi::{CStr, c_char, c_int};
use std::{io, mem};

use super::abi::{Opaque, PortAttr, Qp, QpAttr, QpInitAttr};

#[derive(Clone, Copy)]
pub(super) struct Library {
    pub(super) query_port: unsafe extern "C" fn(Opaque, u8, *mut PortAttr) -> c_int,
    pub(super) query_gid: unsafe extern "C" fn(Opaque, u8, c_int, *mut u128) -> c_int,
    pub(super) create_cq: unsafe extern "C" fn(Opaque, c_int, Opaque, Opaque, c_int) -> Opaque,
    pub(super) destroy_cq: unsafe extern "C" fn(Opaque) -> c_int,
    pub(super) create_qp: unsafe extern "C" fn(Opaque, *mut QpInitAttr) -> *mut Qp,
    pub(super) modify_qp: unsafe extern "C" fn(*mut Qp, *mut QpAttr, c_int) -> c_int,
    pub(super) destroy_qp: unsafe extern "C" fn(*mut Qp) -> c_int,
    pub(super) wc_status_str: unsafe extern "C" fn(u32) -> *const c_char,
}

impl Library {
    /// Finds the functions in the library that a `Verbs` has loaded for good.
    pub(super) fn find() -> io::Result<Self> {
        // SAFETY: the call loads nothing, and each field has the header's signature for that name.
        unsafe {
            let library =
                libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
            if library.is_null() {
                return Err(io::Error::other("libibverbs is not loaded"));
            }
            Ok(Self {
                query_port: symbol(library, c"ibv_query_port")?,
                query_gid: symbol(library, c"ibv_query_gid")?,
                create_cq: symbol(library, c"ibv_create_cq")?,
                destroy_cq: symbol(library, c"ibv_destroy_cq")?,
                create_qp: symbol(library, c"ibv_create_qp")?,
                modify_qp: symbol(library, c"ibv_modify_qp")?,
                destroy_qp: symbol(library, c"ibv_destroy_qp")?,
                wc_status_str: symbol(library, c"ibv_wc_status_str")?,
            })
        }
    }
}

/// # Safety
///
/// `library` is open, and `F` is a pointer to a function with the signature of `name`.
unsafe fn symbol<F>(library: Opaque, name: &CStr) -> io::Result<F> {
    // SAFETY: the caller guarantees the type, and a null address is `None`.
    let found: Option<F> = unsafe {
        mem::transmute_copy(&libc::dlvsym(library, name.as_ptr(), c"IBVERBS_1.1".as_ptr()))
    };
    found.ok_or_else(|| io::Error::other(format!("libibverbs lacks {name:?}")))
}

/// Turns the status of the call that was to `purpose` into a result.
pub(super) fn check(status: c_int, purpose: &str) -> io::Result<()> {
    let error = match status {
        0 => return Ok(()),
        1.. => io::Error::from_raw_os_error(status),
        _ => io::Error::last_os_error(),
    };
    Err(io::Error::new(error.kind(), format!("cannot {purpose}: {error}")))
}

/// As [`check`], for a call that returns what it made.
pub(super) fn made<T>(object: *mut T, purpose: &str) -> io::Result<*mut T> {
    check(-c_int::from(object.is_null()), purpose).map(|()| object)
}
