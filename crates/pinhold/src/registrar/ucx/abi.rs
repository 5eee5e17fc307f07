//! The part of UCX that registering needs, found in the process at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem;

use crate::registrar::access::Access;
use crate::{Error, ErrorKind, Result};

/// `ucs_status_t`.
pub(super) type UcsStatus = i8;

pub(super) const ERR_NO_RESOURCE: UcsStatus = -2;
pub(super) const ERR_IO_ERROR: UcsStatus = -3;
pub(super) const ERR_NO_MEMORY: UcsStatus = -4;
pub(super) const ERR_EXCEEDS_LIMIT: UcsStatus = -21;

const THREAD_MODE_MULTI: c_int = 2;
const FIELD_THREAD_MODE: u64 = 2;
const FIELDS_OF_A_REGION: u64 = 1 | 2 | 8;

/// The start of `ucp_mem_map_params_t`. UCX reads only the fields that the mask names.
#[repr(C)]
pub(super) struct MapParams {
    field_mask: u64,
    address: *mut u8,
    length: usize,
    _flags: c_uint,
    prot: c_uint,
}

impl MapParams {
    pub(super) fn new(address: *mut u8, length: usize, access: Access) -> Self {
        // UCX has no right for atomic operations alone.
        let rights = [
            (Access::LOCAL_READ, 1),
            (Access::LOCAL_WRITE, 2),
            (Access::REMOTE_READ, 1 << 8),
            (Access::REMOTE_WRITE, 1 << 9),
            (Access::REMOTE_ATOMIC, 3 << 8),
        ];
        let granted = rights.iter().filter(|(right, _)| access.contains(*right));
        let prot = granted.fold(0, |all, (_, bits)| all | bits);
        Self { field_mask: FIELDS_OF_A_REGION, address, length, _flags: 0, prot }
    }
}

/// The start of `ucp_context_attr_t`. UCX writes only the fields that the mask names.
#[repr(C)]
struct ContextAttr {
    field_mask: u64,
    _request_size: usize,
    thread_mode: c_int,
}

/// `ucp_context_h` or `ucp_mem_h`.
type UcpHandle = *mut c_void;

/// The functions of libucp, which stays loaded once they are found.
pub(super) struct Ucp {
    context_query: unsafe extern "C" fn(UcpHandle, *mut ContextAttr) -> UcsStatus,
    pub(super) mem_map:
        unsafe extern "C" fn(UcpHandle, *const MapParams, *mut UcpHandle) -> UcsStatus,
    pub(super) mem_unmap: unsafe extern "C" fn(UcpHandle, UcpHandle) -> UcsStatus,
    pub(super) rkey_pack:
        unsafe extern "C" fn(UcpHandle, UcpHandle, *mut *mut u8, *mut usize) -> UcsStatus,
    pub(super) rkey_buffer_release: unsafe extern "C" fn(*mut u8),
    status_string: unsafe extern "C" fn(UcsStatus) -> *const c_char,
}

impl Ucp {
    /// Finds the copy of UCX that the process has. Another copy could not use the same context.
    pub(super) fn find() -> Result<Self> {
        // SAFETY: with `RTLD_NOLOAD` no code runs, and each field has the header's signature for
        // that name. Without a library of that name, the null handle searches the global scope.
        // The last call clears an error that the program must not take for its own.
        unsafe {
            let library =
                libc::dlopen(c"libucp.so.0".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let found = (|| {
                Ok(Self {
                    context_query: function(library, c"ucp_context_query")?,
                    mem_map: function(library, c"ucp_mem_map")?,
                    mem_unmap: function(library, c"ucp_mem_unmap")?,
                    rkey_pack: function(library, c"ucp_rkey_pack")?,
                    rkey_buffer_release: function(library, c"ucp_rkey_buffer_release")?,
                    status_string: function(library, c"ucs_status_string")?,
                })
            })();
            libc::dlerror();
            found
        }
    }

    /// Whether the context was made with `mt_workers_shared`.
    ///
    /// # Safety
    ///
    /// `context` is a context of this library.
    pub(super) unsafe fn is_thread_safe(&self, context: UcpHandle) -> bool {
        let mut attr =
            ContextAttr { field_mask: FIELD_THREAD_MODE, _request_size: 0, thread_mode: 0 };
        // SAFETY: the caller vouches for the context, and `attr` has the field that it names.
        let status = unsafe { (self.context_query)(context, &mut attr) };
        status == 0 && attr.thread_mode == THREAD_MODE_MULTI
    }

    pub(super) fn describe(&self, status: UcsStatus) -> String {
        // SAFETY: the function takes any status, and returns a static string.
        unsafe { CStr::from_ptr((self.status_string)(status)) }.to_string_lossy().into_owned()
    }
}

/// # Safety
///
/// `library` is open or null, and `F` is a pointer to a function with the signature of `name`.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: the caller guarantees the type, and a null address becomes `None`.
    let found: Option<F> = unsafe { mem::transmute_copy(&libc::dlsym(library, name.as_ptr())) };
    found.ok_or_else(|| {
        let message = format!(
            "cannot find UCX's {name:?} in this process. Link with libucp.so.0, or if UCX is \
             linked statically, export its functions with -rdynamic."
        );
        Error::new(ErrorKind::Unsupported, message)
    })
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::ptr;

    use super::*;

    #[test]
    fn layouts_match_the_header() {
        let prot = |access| MapParams::new(ptr::null_mut(), 0, access).prot as usize;
        let rights = |more| format!("0 +LOCAL_READ {more}").replace('+', "| UCP_MEM_MAP_PROT_");
        let code = |status: UcsStatus| status.unsigned_abs().into();
        crate::testkit::assert_c_values(
            "ucp/api/ucp.h",
            &[
                ("offsetof(ucp_mem_map_params_t, field_mask)", offset_of!(MapParams, field_mask)),
                ("offsetof(ucp_mem_map_params_t, address)", offset_of!(MapParams, address)),
                ("offsetof(ucp_mem_map_params_t, length)", offset_of!(MapParams, length)),
                ("offsetof(ucp_mem_map_params_t, prot)", offset_of!(MapParams, prot)),
                ("offsetof(ucp_context_attr_t, field_mask)", offset_of!(ContextAttr, field_mask)),
                ("offsetof(ucp_context_attr_t, thread_mode)", offset_of!(ContextAttr, thread_mode)),
                ("sizeof(ucs_thread_mode_t)", size_of::<c_int>()),
                ("sizeof(ucs_status_t)", size_of::<UcsStatus>()),
                ("UCS_THREAD_MODE_MULTI", THREAD_MODE_MULTI as usize),
                ("UCP_ATTR_FIELD_THREAD_MODE", FIELD_THREAD_MODE as usize),
                (
                    "UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | \
                     UCP_MEM_MAP_PARAM_FIELD_PROT",
                    FIELDS_OF_A_REGION as usize,
                ),
                ("-UCS_ERR_NO_RESOURCE", code(ERR_NO_RESOURCE)),
                ("-UCS_ERR_IO_ERROR", code(ERR_IO_ERROR)),
                ("-UCS_ERR_NO_MEMORY", code(ERR_NO_MEMORY)),
                ("-UCS_ERR_EXCEEDS_LIMIT", code(ERR_EXCEEDS_LIMIT)),
                (&rights(""), prot(Access::LOCAL_READ | Access::RELAXED_ORDERING)),
                (&rights("+LOCAL_WRITE"), prot(Access::LOCAL_WRITE)),
                (&rights("+REMOTE_READ"), prot(Access::REMOTE_READ)),
                (&rights("+LOCAL_WRITE +REMOTE_WRITE"), prot(Access::REMOTE_WRITE)),
                (&rights("+LOCAL_WRITE +REMOTE_READ +REMOTE_WRITE"), prot(Access::REMOTE_ATOMIC)),
            ],
        );
    }

    #[test]
    fn a_process_without_ucx_is_told_how_to_link_it() {
        let error = Ucp::find().err().expect("these tests do not load UCX");
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("Link with libucp.so.0"), "{error}");
    }
}
