//! Finding GPUs, and calling the driver in the context of one.

use std::ffi::{CStr, c_int};
use std::{io, ptr};

use super::driver::{self, CuContext, CuResult, Driver};
use crate::registrar::failure::refuse_if_forked;
use crate::runtime::fork::Generation;
use crate::{Error, ErrorKind, Result};

/// A GPU of this machine, from [`Cuda::devices`](super::Cuda::devices).
#[derive(Clone, Debug)]
pub struct CudaDevice {
    ordinal: u32,
    /// The driver's `CUdevice`.
    pub(super) handle: c_int,
    name: String,
    pub(super) pins_read_only: bool,
    gpu_direct: bool,
    dma_buf: bool,
}

impl CudaDevice {
    /// Its number among the GPUs that `CUDA_VISIBLE_DEVICES` leaves, as in torch's `cuda:1`.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Its model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether an RDMA card can reach its memory.
    pub fn supports_gpu_direct(&self) -> bool {
        self.gpu_direct
    }

    /// Whether the driver can export its memory as a dma-buf.
    pub fn supports_dma_buf(&self) -> bool {
        self.dma_buf
    }

    pub(super) fn count(driver: &Driver) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the call writes one number.
        unsafe { (driver.device_count)(&mut count) }.ok().map_err(cannot("count the GPUs"))?;
        Ok(count as u32)
    }

    pub(super) fn describe(driver: &Driver, ordinal: u32) -> Result<Self> {
        let (mut handle, mut name) = (0, [0; 256]);
        // SAFETY: each call writes only its first argument, and the name's last byte stays 0.
        unsafe {
            (driver.device_get)(&mut handle, ordinal as c_int)
                .ok()
                .and_then(|()| (driver.device_name)(name.as_mut_ptr(), 255, handle).ok())
        }
        .map_err(cannot("ask about the GPU"))?;
        let has = |attribute| {
            let mut value = 0;
            // SAFETY: the call writes one number. A driver that is too old for it leaves the 0.
            let _ = unsafe { (driver.device_attribute)(&mut value, attribute, handle) };
            value != 0
        };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        Ok(Self {
            ordinal,
            handle,
            name: name.to_string_lossy().into_owned(),
            pins_read_only: has(driver::DEVICE_READ_ONLY_REGISTER),
            gpu_direct: has(driver::DEVICE_GPU_DIRECT),
            dma_buf: has(driver::DEVICE_DMA_BUF),
        })
    }
}

pub(super) fn cannot(what: &str) -> impl Fn(CuResult) -> Error {
    move |result| {
        let message = format!("cannot {what}: {result}. Check the GPU with `nvidia-smi`.");
        Error::new(ErrorKind::Registrar, message)
    }
}

/// A reference to a GPU's primary context, which is the one that CUDA's runtime and torch use.
pub(super) struct PrimaryContext {
    pub(super) driver: &'static Driver,
    pub(super) device: CudaDevice,
    handle: CuContext,
    made_in: Generation,
}

// SAFETY: the driver lets any threads use a context at once.
unsafe impl Send for PrimaryContext {}
// SAFETY: as above.
unsafe impl Sync for PrimaryContext {}

impl PrimaryContext {
    pub(super) fn retain(ordinal: u32) -> Result<Self> {
        let driver = Driver::start()?;
        let count = CudaDevice::count(driver)?;
        if ordinal >= count {
            let message = format!(
                "there is no GPU {ordinal}: CUDA finds {count}, and counts from 0. Check \
                 CUDA_VISIBLE_DEVICES."
            );
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        let (device, mut handle) = (CudaDevice::describe(driver, ordinal)?, ptr::null_mut());
        // SAFETY: the device is the driver's, and the call writes one pointer.
        unsafe { (driver.context_retain)(&mut handle, device.handle) }
            .ok()
            .map_err(cannot("make a context on the GPU"))?;
        Ok(Self { driver, device, handle, made_in: Generation::current() })
    }

    /// Keeps a forked child from calling the driver.
    pub(super) fn check_process(&self) -> io::Result<()> {
        refuse_if_forked(self.made_in, "CUDA context")
    }

    /// Makes `call` with this context current, and leaves the thread's own as it was.
    ///
    /// While any thread captures a graph, a call such as registering would spoil that capture,
    /// unless this thread's capture mode is relaxed.
    pub(super) fn enter<T>(
        &self,
        call: impl FnOnce(&Driver) -> Result<T, CuResult>,
    ) -> Result<T, CuResult> {
        let (driver, mut mode) = (self.driver, driver::CAPTURE_MODE_RELAXED);
        // SAFETY: `self` keeps the context, and the last two calls undo the first two.
        unsafe {
            (driver.context_push)(self.handle).ok()?;
            let is_relaxed = (driver.exchange_capture_mode)(&mut mode).ok().is_ok();
            let outcome = call(driver);
            if is_relaxed {
                let _ = (driver.exchange_capture_mode)(&mut mode);
            }
            let _ = (driver.context_pop)(&mut ptr::null_mut());
            outcome
        }
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        if self.made_in.is_current() {
            // SAFETY: this gives back the reference of `retain`. It fails only after a shutdown.
            let _ = unsafe { (self.driver.context_release)(self.device.handle) };
        }
    }
}
