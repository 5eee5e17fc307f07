//! The part of CUDA's driver that registering needs, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::{fmt, io, mem, ptr};

use crate::registrar::failure::loader_error;
use crate::runtime::fork::PerProcess;
use crate::{Error, ErrorKind, Result};

/// `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(super) struct CuResult(c_int);

impl CuResult {
    const OUT_OF_MEMORY: Self = Self(2);
    const NOT_INITIALIZED: Self = Self(3);
    pub(super) const DEINITIALIZED: Self = Self(4);
    const STUB_LIBRARY: Self = Self(34);
    const NO_DEVICE: Self = Self(100);
    pub(super) const CONTEXT_IS_DESTROYED: Self = Self(709);
    pub(super) const ALREADY_REGISTERED: Self = Self(712);
    pub(super) const NOT_REGISTERED: Self = Self(713);

    pub(super) fn ok(self) -> Result<(), Self> {
        if self.0 == 0 { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for CuResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut name = ptr::null();
        if let Some(driver) = STARTED.get().get() {
            // SAFETY: the function takes any number, and leaves null or a static string.
            let _ = unsafe { (driver.get_error_name)(*self, &mut name) };
        }
        if name.is_null() {
            return write!(f, "CUDA error {}", self.0);
        }
        // SAFETY: as above.
        write!(f, "{} ({})", unsafe { CStr::from_ptr(name) }.to_string_lossy(), self.0)
    }
}

impl From<CuResult> for io::Error {
    fn from(result: CuResult) -> Self {
        let is_full = result == CuResult::OUT_OF_MEMORY;
        let kind = if is_full { io::ErrorKind::OutOfMemory } else { io::ErrorKind::Other };
        Self::new(kind, result.to_string())
    }
}

pub(super) const REGISTER_PORTABLE: c_uint = 1;
pub(super) const REGISTER_DEVICEMAP: c_uint = 2;
pub(super) const REGISTER_READ_ONLY: c_uint = 8;

pub(super) const DEVICE_READ_ONLY_REGISTER: c_int = 113;
pub(super) const DEVICE_GPU_DIRECT: c_int = 116;
pub(super) const DEVICE_DMA_BUF: c_int = 124;

pub(super) const CAPTURE_MODE_RELAXED: c_int = 2;

const POINTER_MEMORY_TYPE: c_int = 2;
pub(super) const POINTER_SYNC_MEMOPS: c_int = 6;
const POINTER_BUFFER_ID: c_int = 7;
const POINTER_IS_MANAGED: c_int = 8;
const POINTER_ORDINAL: c_int = 9;
const POINTER_RANGE_START: c_int = 11;
const POINTER_RANGE_SIZE: c_int = 12;

pub(super) const MEMORY_UNKNOWN: c_uint = 0;
pub(super) const MEMORY_HOST: c_uint = 1;
pub(super) const MEMORY_DEVICE: c_uint = 2;

pub(super) const HANDLE_DMA_BUF: c_int = 1;

/// What the driver knows about an address. Its type and id are 0 for ordinary memory.
#[derive(Default)]
pub(super) struct PointerFacts {
    pub(super) memory_type: c_uint,
    pub(super) is_managed: c_uint,
    pub(super) ordinal: u32,
    pub(super) id: u64,
    pub(super) range_start: usize,
    pub(super) range_size: usize,
}

/// `CUcontext`.
pub(super) type CuContext = *mut c_void;

type ExportRange = unsafe extern "C" fn(*mut c_int, usize, usize, c_int, u64) -> CuResult;

/// The driver's functions. It is never unloaded, so they stay valid.
pub(super) struct Driver {
    init: unsafe extern "C" fn(c_uint) -> CuResult,
    get_error_name: unsafe extern "C" fn(CuResult, *mut *const c_char) -> CuResult,
    pub(super) get_version: unsafe extern "C" fn(*mut c_int) -> CuResult,
    pub(super) device_count: unsafe extern "C" fn(*mut c_int) -> CuResult,
    pub(super) device_get: unsafe extern "C" fn(*mut c_int, c_int) -> CuResult,
    pub(super) device_name: unsafe extern "C" fn(*mut u8, c_int, c_int) -> CuResult,
    pub(super) device_attribute: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> CuResult,
    pub(super) device_memory: unsafe extern "C" fn(*mut usize, c_int) -> CuResult,
    pub(super) context_retain: unsafe extern "C" fn(*mut CuContext, c_int) -> CuResult,
    pub(super) context_release: unsafe extern "C" fn(c_int) -> CuResult,
    pub(super) context_push: unsafe extern "C" fn(CuContext) -> CuResult,
    pub(super) context_pop: unsafe extern "C" fn(*mut CuContext) -> CuResult,
    pub(super) exchange_capture_mode: unsafe extern "C" fn(*mut c_int) -> CuResult,
    pub(super) host_register: unsafe extern "C" fn(*mut u8, usize, c_uint) -> CuResult,
    pub(super) host_unregister: unsafe extern "C" fn(*mut u8) -> CuResult,
    pub(super) address_range: unsafe extern "C" fn(*mut usize, *mut usize, usize) -> CuResult,
    pub(super) set_attribute: unsafe extern "C" fn(*const c_uint, c_int, usize) -> CuResult,
    /// Drivers before CUDA 11.7 lack it.
    pub(super) export_range: Option<ExportRange>,
    pointer_attributes:
        unsafe extern "C" fn(c_uint, *const c_int, *const *mut c_void, usize) -> CuResult,
}

/// A forked child starts the driver again, and so hears from it whether it can be used there.
static STARTED: PerProcess<OnceLock<Driver>> = PerProcess::new();

impl Driver {
    /// Loads and starts the driver, which makes no context.
    pub(super) fn start() -> Result<&'static Self> {
        let started = STARTED.get();
        if let Some(driver) = started.get() {
            return Ok(driver);
        }
        let driver = Self::load(c"libcuda.so.1")?;
        driver.init()?;
        Ok(started.get_or_init(|| driver))
    }

    fn load(file: &CStr) -> Result<Self> {
        // SAFETY: `file` is a C string, and names a library that is safe to load.
        let library = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if library.is_null() {
            return Err(no_driver());
        }
        // SAFETY: each field's type is the signature that the header gives for that name. Without
        // `_v2`, a name that has it here is an older interface.
        unsafe {
            Ok(Self {
                init: function(library, c"cuInit")?,
                get_error_name: function(library, c"cuGetErrorName")?,
                get_version: function(library, c"cuDriverGetVersion")?,
                device_count: function(library, c"cuDeviceGetCount")?,
                device_get: function(library, c"cuDeviceGet")?,
                device_name: function(library, c"cuDeviceGetName")?,
                device_attribute: function(library, c"cuDeviceGetAttribute")?,
                device_memory: function(library, c"cuDeviceTotalMem_v2")?,
                context_retain: function(library, c"cuDevicePrimaryCtxRetain")?,
                context_release: function(library, c"cuDevicePrimaryCtxRelease_v2")?,
                context_push: function(library, c"cuCtxPushCurrent_v2")?,
                context_pop: function(library, c"cuCtxPopCurrent_v2")?,
                exchange_capture_mode: function(library, c"cuThreadExchangeStreamCaptureMode")?,
                host_register: function(library, c"cuMemHostRegister_v2")?,
                host_unregister: function(library, c"cuMemHostUnregister")?,
                address_range: function(library, c"cuMemGetAddressRange_v2")?,
                set_attribute: function(library, c"cuPointerSetAttribute")?,
                export_range: function(library, c"cuMemGetHandleForAddressRange").ok(),
                pointer_attributes: function(library, c"cuPointerGetAttributes")?,
            })
        }
    }

    fn init(&self) -> Result<()> {
        // SAFETY: the call takes only a number, and may be repeated.
        let Err(result) = unsafe { (self.init)(0) }.ok() else { return Ok(()) };
        let message = match result {
            CuResult::STUB_LIBRARY => {
                "libcuda.so.1 is the toolkit's stub, and not a driver. Take the `stubs` folder off \
                 the library path, and install NVIDIA's driver."
            }
            CuResult::NO_DEVICE => {
                "CUDA finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES; in Docker, pass \
                 --gpus."
            }
            CuResult::NOT_INITIALIZED => {
                "CUDA cannot start, as in a child that was forked after its parent used CUDA. \
                 Start this process with spawn or exec, or else check `nvidia-smi`."
            }
            _ => &format!(
                "CUDA cannot start: {result}. Check that `nvidia-smi` works, and that the kernel's \
                 module and libcuda.so.1 have one version."
            ),
        };
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Asks about any address, which is never read. It needs no context.
    pub(super) fn facts(&self, address: usize) -> Result<PointerFacts, CuResult> {
        let mut facts = PointerFacts::default();
        let wanted = [
            (POINTER_MEMORY_TYPE, (&raw mut facts.memory_type).cast()),
            (POINTER_IS_MANAGED, (&raw mut facts.is_managed).cast()),
            (POINTER_ORDINAL, (&raw mut facts.ordinal).cast()),
            (POINTER_BUFFER_ID, (&raw mut facts.id).cast()),
            (POINTER_RANGE_START, (&raw mut facts.range_start).cast()),
            (POINTER_RANGE_SIZE, (&raw mut facts.range_size).cast()),
        ];
        // SAFETY: each place has room for its attribute.
        unsafe { self.ask(address, wanted) }.map(|()| facts)
    }

    /// The id alone, which is all that a hit needs.
    pub(super) fn buffer_id(&self, address: usize) -> Result<u64, CuResult> {
        let mut id = 0u64;
        // SAFETY: the place has room for the attribute.
        unsafe { self.ask(address, [(POINTER_BUFFER_ID, (&raw mut id).cast())]) }.map(|()| id)
    }

    /// # Safety
    ///
    /// The attribute of each number may be written to the place beside it.
    unsafe fn ask<const N: usize>(
        &self,
        address: usize,
        wanted: [(c_int, *mut c_void); N],
    ) -> Result<(), CuResult> {
        let (names, places) = (wanted.map(|it| it.0), wanted.map(|it| it.1));
        // SAFETY: the caller vouches for the places.
        unsafe { (self.pointer_attributes)(N as c_uint, names.as_ptr(), places.as_ptr(), address) }
            .ok()
    }
}

/// # Safety
///
/// `library` is from `dlopen`, and `F` is a pointer to a function with that symbol's signature.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: the caller guarantees the type, and a null address becomes `None`.
    let found: Option<F> = unsafe { mem::transmute_copy(&libc::dlsym(library, name.as_ptr())) };
    found.ok_or_else(no_driver)
}

fn no_driver() -> Error {
    let message = format!(
        "cannot load CUDA's driver ({}). Install NVIDIA's driver; in Docker, pass --gpus.",
        loader_error()
    );
    Error::new(ErrorKind::Unsupported, message)
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;

    use super::*;

    #[test]
    #[ignore = "needs NVIDIA's header, which the `gpu` suite fetches"]
    fn layouts_match_the_header() {
        let numbers = [
            ("CUDA_ERROR_OUT_OF_MEMORY", CuResult::OUT_OF_MEMORY.0),
            ("CUDA_ERROR_NOT_INITIALIZED", CuResult::NOT_INITIALIZED.0),
            ("CUDA_ERROR_DEINITIALIZED", CuResult::DEINITIALIZED.0),
            ("CUDA_ERROR_STUB_LIBRARY", CuResult::STUB_LIBRARY.0),
            ("CUDA_ERROR_NO_DEVICE", CuResult::NO_DEVICE.0),
            ("CUDA_ERROR_CONTEXT_IS_DESTROYED", CuResult::CONTEXT_IS_DESTROYED.0),
            ("CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", CuResult::ALREADY_REGISTERED.0),
            ("CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", CuResult::NOT_REGISTERED.0),
            ("CU_MEMHOSTREGISTER_PORTABLE", REGISTER_PORTABLE as c_int),
            ("CU_MEMHOSTREGISTER_DEVICEMAP", REGISTER_DEVICEMAP as c_int),
            ("CU_MEMHOSTREGISTER_READ_ONLY", REGISTER_READ_ONLY as c_int),
            ("CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED", DEVICE_READ_ONLY_REGISTER),
            ("CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED", DEVICE_GPU_DIRECT),
            ("CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED", DEVICE_DMA_BUF),
            ("CU_STREAM_CAPTURE_MODE_RELAXED", CAPTURE_MODE_RELAXED),
            ("CU_POINTER_ATTRIBUTE_MEMORY_TYPE", POINTER_MEMORY_TYPE),
            ("CU_POINTER_ATTRIBUTE_IS_MANAGED", POINTER_IS_MANAGED),
            ("CU_POINTER_ATTRIBUTE_RANGE_START_ADDR", POINTER_RANGE_START),
            ("CU_POINTER_ATTRIBUTE_RANGE_SIZE", POINTER_RANGE_SIZE),
            ("CU_POINTER_ATTRIBUTE_SYNC_MEMOPS", POINTER_SYNC_MEMOPS),
            ("CU_POINTER_ATTRIBUTE_BUFFER_ID", POINTER_BUFFER_ID),
            ("CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL", POINTER_ORDINAL),
            ("CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD", HANDLE_DMA_BUF),
            ("CU_MEMORYTYPE_DEVICE", MEMORY_DEVICE as c_int),
            ("CU_MEMORYTYPE_HOST", MEMORY_HOST as c_int),
        ];
        let sizes = [
            ("sizeof(CUresult)", size_of::<CuResult>()),
            ("sizeof(CUdevice)", size_of::<c_int>()),
            ("sizeof(CUcontext)", size_of::<CuContext>()),
            ("sizeof(CUdeviceptr)", size_of::<usize>()),
            ("sizeof(CUpointer_attribute)", size_of::<c_int>()),
            ("sizeof(CUstreamCaptureMode)", size_of::<c_int>()),
        ];
        let numbers = numbers.map(|(name, number)| (name, number as usize));
        crate::testkit::assert_c_values("cuda.h", &[&numbers[..], &sizes].concat());
    }

    #[test]
    #[ignore = "needs NVIDIA's stub library, which the `gpu` suite fetches"]
    fn nvidias_stub_has_every_function_and_is_named_as_the_cause() {
        let stub = CString::new(std::env::var("CUDA_STUB").unwrap()).unwrap();
        let driver = Driver::load(&stub).unwrap();
        assert!(driver.export_range.is_some());
        let error = driver.init().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("the toolkit's stub"), "{error}");
    }

    #[test]
    fn a_missing_or_wrong_library_is_named_as_the_cause() {
        for (file, why) in [(c"libabsent.so.1", "libabsent"), (c"libc.so.6", "cuInit")] {
            let error = Driver::load(file).err().expect("it is no driver");
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            let message = error.to_string();
            assert!(message.contains(why) && message.contains("Install NVIDIA's"), "{message}");
        }
    }
}
