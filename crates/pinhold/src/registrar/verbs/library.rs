//! The part of libibverbs that registering needs, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem;

use crate::registrar::{access::Access, failure::loader_error};
use crate::sys::vma;
use crate::{Error, ErrorKind, Result};

pub(super) const ACCESS_RELAXED_ORDERING: c_uint = 1 << 20;

/// The `IBV_ACCESS_*` flags for the rights in `access`.
pub(super) fn access_flags(access: Access) -> c_uint {
    let in_bit_order =
        [Access::LOCAL_WRITE, Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC];
    (0..).zip(in_bit_order).map(|(bit, right)| c_uint::from(access.contains(right)) << bit).sum()
}

/// The start of `ibv_context`.
#[repr(C)]
pub(super) struct Context {
    pub(super) device: *mut c_void,
}

/// The start of `ibv_pd`.
#[repr(C)]
pub(super) struct Pd {
    pub(super) context: *mut Context,
}

/// `ibv_mr`.
#[repr(C)]
pub(super) struct Mr {
    _before: [u32; 9],
    pub(super) lkey: u32,
    pub(super) rkey: u32,
}

/// `ibv_device_attr`.
#[derive(Default)]
#[repr(C)]
pub(super) struct DeviceAttr {
    _before: [u64; 10],
    pub(super) max_mr_size: u64,
    _between: [u32; 12],
    pub(super) max_mr: c_int,
    _after: [u32; 23],
}

type RegisterAt = unsafe extern "C" fn(*mut Pd, *mut c_void, usize, u64, c_uint) -> *mut Mr;

#[cfg(feature = "cuda")]
type RegisterDmaBuf = unsafe extern "C" fn(*mut Pd, u64, usize, u64, c_int, c_uint) -> *mut Mr;

pub(super) type RangeCall = unsafe extern "C" fn(*mut c_void, usize) -> c_int;

const FILE: &CStr = c"libibverbs.so.1";
/// Version 1.0 of the same names has other layouts, and a plain `dlsym` may pick it.
const BASE: &CStr = c"IBVERBS_1.1";

/// `ibv_dontfork_range` and `ibv_dofork_range`, if the process has the library already.
pub(super) fn fork_calls_if_loaded() -> Option<[RangeCall; 2]> {
    // `dlopen` searches for a library that is not loaded. A child that another thread forks during
    // the search crashes in its own next one.
    if !vma::has_file_named(FILE.to_str().ok()?) {
        return None;
    }
    // SAFETY: with `RTLD_NOLOAD` no code runs, and both functions have that type. The last call
    // clears an error that the program must not take for its own.
    unsafe {
        let handle = libc::dlopen(FILE.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let find = |name| (!handle.is_null()).then(|| function(handle, name, BASE).ok()).flatten();
        let found = find(c"ibv_dontfork_range").zip(find(c"ibv_dofork_range"));
        libc::dlerror();
        found.map(Into::into)
    }
}

/// The library's functions. It is never unloaded, so they stay valid.
#[derive(Clone, Copy)]
pub(super) struct Library {
    pub(super) get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut *mut c_void,
    pub(super) free_device_list: unsafe extern "C" fn(*mut *mut c_void),
    pub(super) get_device_name: unsafe extern "C" fn(*mut c_void) -> *const c_char,
    pub(super) open_device: unsafe extern "C" fn(*mut c_void) -> *mut Context,
    pub(super) close_device: unsafe extern "C" fn(*mut Context) -> c_int,
    pub(super) query_device: unsafe extern "C" fn(*mut Context, *mut DeviceAttr) -> c_int,
    pub(super) alloc_pd: unsafe extern "C" fn(*mut Context) -> *mut Pd,
    pub(super) dealloc_pd: unsafe extern "C" fn(*mut Pd) -> c_int,
    pub(super) reg_mr: unsafe extern "C" fn(*mut Pd, *mut c_void, usize, c_uint) -> *mut Mr,
    /// The only way to ask for relaxed ordering. Old libraries lack it.
    pub(super) reg_mr_iova2: Option<RegisterAt>,
    /// Old libraries lack it.
    #[cfg(feature = "cuda")]
    pub(super) reg_dmabuf_mr: Option<RegisterDmaBuf>,
    pub(super) dereg_mr: unsafe extern "C" fn(*mut Mr) -> c_int,
}

impl Library {
    pub(super) fn load() -> Result<Self> {
        Self::load_from(FILE)
    }

    fn load_from(file: &CStr) -> Result<Self> {
        // SAFETY: `file` is a C string, and names a library that is safe to load.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() {
            return Err(unusable());
        }
        // SAFETY: each field's type is the signature that the header gives for that name.
        unsafe {
            Ok(Self {
                get_device_list: function(handle, c"ibv_get_device_list", BASE)?,
                free_device_list: function(handle, c"ibv_free_device_list", BASE)?,
                get_device_name: function(handle, c"ibv_get_device_name", BASE)?,
                open_device: function(handle, c"ibv_open_device", BASE)?,
                close_device: function(handle, c"ibv_close_device", BASE)?,
                query_device: function(handle, c"ibv_query_device", BASE)?,
                alloc_pd: function(handle, c"ibv_alloc_pd", BASE)?,
                dealloc_pd: function(handle, c"ibv_dealloc_pd", BASE)?,
                reg_mr: function(handle, c"ibv_reg_mr", BASE)?,
                reg_mr_iova2: function(handle, c"ibv_reg_mr_iova2", c"IBVERBS_1.8").ok(),
                #[cfg(feature = "cuda")]
                reg_dmabuf_mr: function(handle, c"ibv_reg_dmabuf_mr", c"IBVERBS_1.12").ok(),
                dereg_mr: function(handle, c"ibv_dereg_mr", BASE)?,
            })
        }
    }
}

/// # Safety
///
/// `handle` is from `dlopen`, and `F` is a pointer to a function with that symbol's signature.
unsafe fn function<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F> {
    // SAFETY: the handle is open, and both strings are C strings.
    let address = unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) };
    // SAFETY: the caller guarantees that `F` is the symbol's type.
    if address.is_null() { Err(unusable()) } else { Ok(unsafe { mem::transmute_copy(&address) }) }
}

fn unusable() -> Error {
    let message = format!(
        "cannot load libibverbs ({}). Install rdma-core (on Debian: libibverbs1 and \
         ibverbs-providers).",
        loader_error()
    );
    Error::new(ErrorKind::Unsupported, message)
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn layouts_match_the_header() {
        let flags = |access| access_flags(access) as usize;
        crate::testkit::assert_c_values(
            "infiniband/verbs.h",
            &[
                ("offsetof(struct ibv_context, device)", offset_of!(Context, device)),
                ("offsetof(struct ibv_pd, context)", offset_of!(Pd, context)),
                ("offsetof(struct ibv_mr, lkey)", offset_of!(Mr, lkey)),
                ("offsetof(struct ibv_mr, rkey)", offset_of!(Mr, rkey)),
                ("sizeof(struct ibv_device_attr)", size_of::<DeviceAttr>()),
                (
                    "offsetof(struct ibv_device_attr, max_mr_size)",
                    offset_of!(DeviceAttr, max_mr_size),
                ),
                ("offsetof(struct ibv_device_attr, max_mr)", offset_of!(DeviceAttr, max_mr)),
                ("IBV_ACCESS_LOCAL_WRITE", flags(Access::LOCAL_WRITE)),
                ("IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE", flags(Access::REMOTE_WRITE)),
                ("IBV_ACCESS_REMOTE_READ", flags(Access::REMOTE_READ)),
                ("IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_LOCAL_WRITE", flags(Access::REMOTE_ATOMIC)),
                ("IBV_ACCESS_RELAXED_ORDERING", ACCESS_RELAXED_ORDERING as usize),
            ],
        );
    }

    #[test]
    #[cfg(feature = "cuda")]
    fn the_real_library_has_the_call_for_dma_bufs() {
        let Ok(library) = Library::load() else { return crate::testkit::skip("no libibverbs") };
        assert!(library.reg_dmabuf_mr.is_some());
    }

    #[test]
    fn a_missing_or_wrong_library_names_the_package() {
        for (file, why) in [(c"libabsent.so.1", "libabsent"), (c"libc.so.6", "ibv_get_device_list")]
        {
            let error = Library::load_from(file).err().expect("it is not libibverbs");
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            let message = error.to_string();
            assert!(message.contains(why) && message.contains("Install rdma-core"), "{message}");
        }
    }
}
