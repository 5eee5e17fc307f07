//! Device memory, for an RDMA card.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::{fmt, io};

use super::allocations::Allocations;
use super::driver;
use super::gpus::cannot;
use super::host::Cuda;
use crate::registrar::failure::explain;
use crate::registrar::limits::{GpuMemory, Limits};
use crate::registrar::verbs::{Verbs, VerbsKey};
use crate::registrar::{access::Access, interface::Registrar};
use crate::sys::page_span;
use crate::{Error, ErrorKind, Result};

/// A GPU opens its memory to a card in pages of this size.
const GPU_PAGE: usize = 64 << 10;

/// Registers one GPU's memory with an RDMA card, by dma-buf or else through `nvidia-peermem`. It
/// needs the cargo feature `cuda`, and was tested against a simulated driver and card only.
///
/// A [`Cache`](crate::Cache) over it takes device pointers through
/// [`get_raw`](crate::Cache::get_raw), and never reads through them. Each hit asks the driver
/// whether the address still has the same allocation. The domain's default budget is the size of
/// the GPU's memory, and is apart from the host's.
///
/// ```no_run
/// use pinhold::registrar::{Cuda, GpuDirect, Verbs};
/// use pinhold::{Access, Cache, Domain};
///
/// # let (device_pointer, len) = (std::ptr::null(), 0);
/// let registrar = GpuDirect::new(Verbs::open("mlx5_0")?, Cuda::open(0)?)?;
/// let cache = Cache::builder(&Domain::builder(registrar).build()?).build()?;
/// // SAFETY: the memory is not freed or unmapped until the hold is dropped.
/// let hold = unsafe { cache.get_raw(device_pointer, len, Access::LOCAL_WRITE) }?;
/// println!("post it with the lkey {}", hold.key().lkey());
/// # Ok::<(), pinhold::Error>(())
/// ```
#[derive(Clone)]
pub struct GpuDirect {
    verbs: Verbs,
    cuda: Cuda,
    memory: GpuMemory,
}

impl GpuDirect {
    /// Registers the memory of the GPU of `cuda` in the protection domain of `verbs`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if no card can reach that GPU's memory.
    pub fn new(verbs: Verbs, cuda: Cuda) -> Result<Self> {
        let (context, gpu, mut bytes) = (&cuda.context, cuda.device(), 0);
        context.check_process().map_err(|it| Error::new(ErrorKind::Forked, format!("{it}.")))?;
        if !gpu.supports_gpu_direct() && !gpu.supports_dma_buf() {
            let message = format!(
                "no card can reach the memory of GPU {} ({}), which lacks GPUDirect RDMA. Copy \
                 through a pool on both verbs and CUDA.",
                gpu.ordinal(),
                gpu.name()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: the call writes one word.
        unsafe { (context.driver.device_memory)(&mut bytes, gpu.handle) }
            .ok()
            .map_err(cannot("ask about the GPU"))?;
        Ok(Self { memory: GpuMemory { ordinal: gpu.ordinal(), bytes }, verbs, cuda })
    }

    /// Checks that the bytes are this GPU's, and prepares them for a card.
    fn prepare(&self, start: usize, len: usize) -> io::Result<()> {
        let context = &self.cuda.context;
        context.check_process()?;
        for allocation in Allocations::find(context, &(start..start + len))?.each {
            let (theirs, ours) = (allocation.ordinal, self.memory.ordinal);
            if theirs != ours {
                let why = format!("it is on GPU {theirs}, and this domain is for GPU {ours}");
                return Err(io::Error::other(why));
            }
            // Without this, a synchronous copy may return before a card can see its bytes. Mapped
            // segments refuse it.
            // SAFETY: the call reads one number, and not the address.
            let _ = context.enter(|driver| unsafe {
                (driver.set_attribute)(&1, driver::POINTER_SYNC_MEMOPS, allocation.range.start).ok()
            });
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Registrar::register`].
    unsafe fn by_dma_buf(&self, start: usize, len: usize, access: Access) -> io::Result<VerbsKey> {
        let export = self.cuda.context.driver.export_range;
        let export = export.filter(|_| self.cuda.device().supports_dma_buf());
        let export = export.ok_or_else(|| io::Error::other("the GPU's driver has none"))?;
        let (pages, mut fd) = (page_span(start, len), -1);
        // SAFETY: the first call writes a new descriptor, which is ours. The region has a reference
        // of its own to the dma-buf, and the caller vouches for the range.
        unsafe {
            let kind = driver::HANDLE_DMA_BUF;
            self.cuda.context.enter(|_| export(&mut fd, pages.start, pages.len(), kind, 0).ok())?;
            let (file, offset) = (OwnedFd::from_raw_fd(fd), start - pages.start);
            self.verbs.register_dma_buf(file.as_raw_fd(), offset, start..start + len, access)
        }
    }
}

impl Registrar for GpuDirect {
    type Key = VerbsKey;

    unsafe fn register(&self, start: NonNull<u8>, len: usize, how: Access) -> io::Result<VerbsKey> {
        self.prepare(start.addr().get(), len)?;
        // SAFETY: the caller keeps the same contract.
        let first = match unsafe { self.by_dma_buf(start.addr().get(), len, how) } {
            Err(error) if error.kind() != io::ErrorKind::OutOfMemory => error,
            outcome => return outcome,
        };
        // SAFETY: as above.
        unsafe { self.verbs.register_address(start, len, how) }.map_err(|error| {
            let why = format!(
                "neither peermem nor dma-buf ({first}) works for it. `pinhold doctor` says how to \
                 get one"
            );
            if error.kind() == io::ErrorKind::OutOfMemory { error } else { explain(error, &why) }
        })
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: VerbsKey) -> io::Result<()> {
        // SAFETY: the key is one of that protection domain's.
        unsafe { self.verbs.deregister(start, len, key) }
    }

    fn name(&self) -> &str {
        "GPUDirect"
    }

    fn limits(&self) -> Limits {
        // The marks for forks on device addresses are the driver's, and must stay.
        let mut limits = self.verbs.limits().without_memlock().without_verbs();
        limits.gpu = Some(self.memory);
        limits
    }

    fn cost(&self, start: usize, len: usize) -> usize {
        (start + len).next_multiple_of(GPU_PAGE) - start / GPU_PAGE * GPU_PAGE
    }
}

impl fmt::Debug for GpuDirect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GpuDirect").field(&self.verbs).field(&self.cuda).finish()
    }
}
