//! The simulated CUDA driver in `gpu/`, as the program that uses pinhold would call it.

use std::ffi::{CStr, CString, c_void};
use std::{io, mem, ptr};

/// The simulated driver. Once it is loaded, pinhold finds it by its name, so a test that loads it
/// must run [`alone`](crate::alone).
#[derive(Clone, Copy)]
pub struct FakeCuda(*mut c_void);

// SAFETY: the library is never unloaded, and has a lock.
unsafe impl Send for FakeCuda {}
// SAFETY: as above.
unsafe impl Sync for FakeCuda {}

impl FakeCuda {
    /// The folder of the fake libraries, for `LD_LIBRARY_PATH`.
    pub const FOLDER: &str = concat!(env!("OUT_DIR"), "/gpu");

    /// Loads the driver without starting it, or else skips the test.
    pub fn load() -> Option<Self> {
        Self::open("libcuda.so.1")
    }

    /// Loads a simulated RDMA card too, in the place of libibverbs.
    pub fn load_with_card() -> Option<Self> {
        Self::open("libibverbs.so.1")
    }

    fn open(name: &str) -> Option<Self> {
        let file = CString::new(format!("{}/{name}", Self::FOLDER)).expect("it is a path");
        // SAFETY: the file is the build script's.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW) };
        if handle.is_null() {
            crate::skip(&format!(
                "{name} was not built: see crates/pinhold-testkit/gpu/build.sh, and then run \
                 `cargo clean -p pinhold-testkit`"
            ));
        }
        (!handle.is_null()).then_some(Self(handle))
    }

    /// # Safety
    ///
    /// The function takes at most these integers or pointers, which are valid for it.
    unsafe fn raw<const N: usize>(self, name: &CStr, arguments: [usize; N]) -> usize {
        let at = |index| arguments.get(index).copied().unwrap_or(0);
        // SAFETY: on both architectures, six such arguments go in registers whatever their types.
        unsafe {
            let function: Option<unsafe extern "C" fn(_, _, _, _, _, _) -> usize> =
                mem::transmute(libc::dlsym(self.0, name.as_ptr()));
            function.expect("the fake has it")(at(0), at(1), at(2), at(3), at(4), at(5))
        }
    }

    /// Calls a function of the driver, with the first GPU's primary context.
    ///
    /// # Safety
    ///
    /// The function takes these integers or pointers, which are valid for it.
    pub unsafe fn call<const N: usize>(self, name: &CStr, arguments: [usize; N]) -> io::Result<()> {
        let mut context = 0usize;
        // SAFETY: the caller vouches for its own call. The context is never released.
        let status = unsafe {
            self.raw(c"cuInit", []);
            self.raw(c"cuDevicePrimaryCtxRetain", [(&raw mut context).expose_provenance()]);
            self.raw(c"cuCtxPushCurrent_v2", [context]);
            let status = self.raw(name, arguments) as i32;
            self.raw(c"cuCtxPopCurrent_v2", []);
            status
        };
        if status == 0 { Ok(()) } else { Err(io::Error::other(format!("{name:?}: {status}"))) }
    }

    fn knob(self, name: &CStr) -> *mut usize {
        // SAFETY: the function takes a C string.
        ptr::with_exposed_provenance_mut(unsafe { self.raw(c"fake_cuda", [name.as_ptr() as _]) })
    }

    /// Reads one of the knobs that `gpu/fake.h` lists.
    pub fn get(self, name: &CStr) -> usize {
        // SAFETY: a knob is a word that stays mapped.
        unsafe { self.knob(name).read_volatile() }
    }

    /// Sets a knob.
    pub fn set(self, name: &CStr, value: usize) {
        // SAFETY: as in `get`.
        unsafe { self.knob(name).write_volatile(value) }
    }

    /// Makes registrations hold their pages, so that they can be stale. Or else skips the test.
    pub fn hold_pages(self) -> Option<Self> {
        // SAFETY: the function takes nothing.
        let is_able = unsafe { self.raw(c"fake_cuda_hold_pages", []) } as i32 != 0;
        if !is_able {
            crate::skip("no io_uring");
        }
        is_able.then_some(self)
    }

    /// What the card reads at an address through an `ibv_mr*`, unless it refuses.
    ///
    /// # Safety
    ///
    /// The region is one of the simulated card's.
    pub unsafe fn card_reads(self, mr: *mut c_void, start: usize, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        let arguments =
            [mr.expose_provenance(), start, bytes.as_mut_ptr().expose_provenance(), len];
        // SAFETY: the caller vouches for the region, and `bytes` has room.
        (unsafe { self.raw(c"fake_card_read", arguments) } as i32 == 0).then_some(bytes)
    }

    /// Calls a function whose first argument receives an address or a handle.
    pub fn make(self, name: &CStr, len: usize, third: usize) -> usize {
        let mut made = 0usize;
        // SAFETY: the driver's functions that make something write one word.
        unsafe { self.call(name, [(&raw mut made).expose_provenance(), len, third, 0, 0]) }
            .expect("the fake has room");
        made
    }

    /// Copies host memory to the GPU, and from there to other host memory.
    ///
    /// # Safety
    ///
    /// The caller may read `len` bytes at `from`, and write as many at `to`.
    pub unsafe fn relay(self, from: *const u8, to: *mut u8, len: usize) -> io::Result<()> {
        let between = self.make(c"cuMemAlloc_v2", len, 0);
        // SAFETY: the caller vouches for the host's memory, and the device's is long enough.
        unsafe {
            let copied =
                self.call(c"cuMemcpyHtoD_v2", [between, from.expose_provenance(), len]).and_then(
                    |()| self.call(c"cuMemcpyDtoH_v2", [to.expose_provenance(), between, len]),
                );
            copied.and(self.call(c"cuMemFree_v2", [between]))
        }
    }

    /// Whether the GPU gets these very bytes, by a copy straight from pinned memory.
    pub fn copies_pinned(self, bytes: &[u8]) -> bool {
        let (before, mut arrived) = (self.get(c"PINNED_BYTES_COPIED"), vec![0; bytes.len()]);
        // SAFETY: both are slices of that length.
        unsafe { self.relay(bytes.as_ptr(), arrived.as_mut_ptr(), bytes.len()) }
            .expect("it copies");
        assert!(arrived == bytes, "the GPU got other bytes");
        self.get(c"PINNED_BYTES_COPIED") - before == bytes.len()
    }
}
