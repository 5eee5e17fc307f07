//! Endpoints of libfabric and of UCX, which `loops/loop.h` describes.

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::{io, mem};

/// What a peer is told about some bytes.
#[repr(C)]
pub struct LoopRemote {
    /// The address, as the library wants it.
    pub address: u64,
    /// libfabric's `u64`, or UCX's packed key.
    pub key: *const u8,
}

type Objects = *mut [*mut c_void; 2];
type Move = unsafe extern "C" fn(Objects, c_int, *mut u8, usize, *mut c_void, LoopRemote) -> c_int;

/// Two connected endpoints. The libraries read the environment and patch the C library, so a test
/// that opens one must run [`alone`](crate::alone).
pub struct Loop {
    objects: Objects,
    move_bytes: Move,
    close: unsafe extern "C" fn(Objects),
}

// SAFETY: `transfer`'s caller keeps to one thread at a time, and the rest only reads.
unsafe impl Send for Loop {}
// SAFETY: as above.
unsafe impl Sync for Loop {}

impl Loop {
    /// Use the guest's RDMA device, and not TCP on the loopback interface.
    pub const VERBS: u32 = 1;
    /// Leave the library's own registration cache on.
    pub const CACHED: u32 = 2;
    /// Ask for a domain or a context that is not thread-safe.
    pub const ONE_THREAD: u32 = 4;

    /// Opens a loop on `library`, which is `fabric` or `ucx`, or else skips the test.
    pub fn open(library: &str, flags: u32) -> Option<Self> {
        let file = CString::new(format!("{}/{library}.so", env!("OUT_DIR"))).expect("it is a path");
        // SAFETY: the file is the build script's, and each function has the header's signature.
        unsafe {
            let handle = libc::dlopen(file.as_ptr(), libc::RTLD_NOW);
            if handle.is_null() {
                crate::skip(&format!(
                    "it needs a C compiler and lib{library}-dev, and then `cargo clean -p \
                     pinhold-testkit`: {:?}",
                    CStr::from_ptr(libc::dlerror())
                ));
                return None;
            }
            let [open, move_bytes, close] = [c"loop_open", c"loop_move", c"loop_close"]
                .map(|name| libc::dlsym(handle, name.as_ptr()));
            let open: unsafe extern "C" fn(c_uint) -> Objects = mem::transmute_copy(&open);
            let (move_bytes, close) =
                (mem::transmute_copy(&move_bytes), mem::transmute_copy(&close));
            Some(Self { objects: open(flags), move_bytes, close })
        }
    }

    /// The `fid_domain*` and its `fi_info*`, or the `ucp_context_h` and null.
    pub fn objects(&self) -> [*mut c_void; 2] {
        // SAFETY: the loop is open, and these fields never change.
        unsafe { *self.objects }
    }

    /// Does a remote write or read. `handle` is the descriptor or the memory handle for `local`.
    ///
    /// # Safety
    ///
    /// No other transfer is under way, and the caller may write the bytes that are the target.
    pub unsafe fn transfer(
        &self,
        writes: bool,
        (local, handle): (*mut [u8], *mut c_void),
        remote: LoopRemote,
    ) -> io::Result<()> {
        let (start, len) = (local.cast(), local.len());
        // SAFETY: the caller's word.
        match unsafe { (self.move_bytes)(self.objects, writes.into(), start, len, handle, remote) }
        {
            0 => Ok(()),
            _ => Err(io::Error::other("the transfer failed")),
        }
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        // SAFETY: this is the loop's last use.
        unsafe { (self.close)(self.objects) }
    }
}
