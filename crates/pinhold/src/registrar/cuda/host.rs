//! Pinning host memory.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use super::driver::{self, CuResult, Driver};
use super::gpus::{CudaDevice, PrimaryContext, cannot};
use crate::Result;
use crate::memory::coverage::Coverage;
use crate::registrar::failure::explain;
use crate::registrar::{access::Access, interface::Registrar, limits::Limits};
use crate::runtime::fork::PerProcess;
use crate::sys::sync::lock;
use crate::sys::{map, page_size, page_span};

/// The driver refuses a call for this many bytes.
const TOO_LONG: usize = 512 << 30;
/// On some kernels it also refuses more than this.
const TOO_LONG_SOMETIMES: usize = 2_000_000_000;

/// The bytes that any `Cuda` has registered, is registering or is deregistering. They tell our
/// registrations, which may end at any time and whose memory may be gone, from the program's.
static OURS: PerProcess<Mutex<Coverage>> = PerProcess::new();

/// Pins host memory for CUDA, so that copies to and from any GPU read and write it directly. It
/// needs the cargo feature `cuda`, and was tested against a simulated driver only.
///
/// `libcuda.so.1` is loaded at run time. Clones share the context. Memory that the program has
/// pinned itself is used as it is, and stays pinned.
///
/// ```no_run
/// use pinhold::{Domain, Pool, registrar::Cuda};
///
/// let pool = Pool::builder(&Domain::builder(Cuda::open(0)?).build()?).build()?;
/// let buffer = pool.get(1 << 20)?; // Keep it until its `cudaMemcpyAsync` has ended.
/// # Ok::<(), pinhold::Error>(())
/// ```
#[derive(Clone)]
pub struct Cuda {
    pub(super) context: Arc<PrimaryContext>,
    may_cache: bool,
}

/// The key of [`Cuda`], which has nothing to tell: CUDA finds pinned memory by its address.
#[derive(Debug)]
pub struct CudaKey {
    /// False if the program has pinned the memory.
    is_ours: bool,
}

impl Cuda {
    /// The GPUs that CUDA finds. This starts the driver, but makes no context.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without a driver or a GPU.
    pub fn devices() -> Result<Vec<CudaDevice>> {
        let driver = Driver::start()?;
        (0..CudaDevice::count(driver)?).map(|it| CudaDevice::describe(driver, it)).collect()
    }

    /// The newest version of CUDA that the driver supports, such as `(13, 2)`. It fails as
    /// [`Cuda::devices`] does.
    pub fn driver_version() -> Result<(u32, u32)> {
        let (driver, mut version) = (Driver::start()?, 0);
        // SAFETY: the call writes one number.
        unsafe { (driver.get_version)(&mut version) }.ok().map_err(cannot("ask the driver"))?;
        Ok((version as u32 / 1000, version as u32 % 1000 / 10))
    }

    /// Registers through the primary context of the GPU with this ordinal. Name one that the
    /// program uses anyway, since a new context takes hundreds of MiB of its memory.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without a driver or a GPU, and
    /// [`NotFound`](crate::ErrorKind::NotFound) if there are fewer GPUs.
    pub fn open(ordinal: u32) -> Result<Self> {
        Ok(Self { context: Arc::new(PrimaryContext::retain(ordinal)?), may_cache: false })
    }

    /// Lets a [`Cache`](crate::Cache) keep memory pinned after its last hold. By default it pins
    /// for each use, because an idle entry changes what the program's own CUDA calls do.
    ///
    /// # Safety
    ///
    /// The process gives CUDA only host memory that is pinned already, or that it has a hold on.
    /// An entry outlasts its memory for a moment, and any other copy at that address would then
    /// use the old pages. Nor does it register memory itself that a cache has had.
    #[must_use]
    pub unsafe fn allow_caching(self) -> Self {
        Self { may_cache: true, ..self }
    }

    /// The GPU whose context it uses.
    pub fn device(&self) -> &CudaDevice {
        &self.context.device
    }

    /// Whether one registration or pinned allocation has all of `range`.
    fn is_pinned(&self, range: &Range<usize>) -> io::Result<bool> {
        let facts = self.context.enter(|driver| driver.facts(range.start))?;
        match (facts.memory_type, facts.is_managed) {
            (driver::MEMORY_UNKNOWN, _) => Ok(false),
            (driver::MEMORY_HOST, 0) => Ok(range.end <= facts.range_start + facts.range_size),
            _ => Err(io::Error::other(
                "it is device or managed memory, and only host memory can be pinned. For a card, \
                 use GPUDirect",
            )),
        }
    }

    /// Registers a range that is noted in `OURS`.
    ///
    /// # Safety
    ///
    /// As for [`Registrar::register`].
    unsafe fn pin(&self, start: NonNull<u8>, len: usize, access: Access) -> io::Result<CudaKey> {
        let range = addresses(start, len);
        let register = |more| {
            let flags = driver::REGISTER_PORTABLE | driver::REGISTER_DEVICEMAP | more;
            // SAFETY: the caller vouches for the range.
            self.context.enter(|it| unsafe { (it.host_register)(start.as_ptr(), len, flags) }.ok())
        };
        let only_reads = !access.contains(Access::LOCAL_WRITE);
        match register(0) {
            Ok(()) => Ok(CudaKey { is_ours: true }),
            // Another thread of the program may have been faster.
            Err(CuResult::ALREADY_REGISTERED) if self.is_pinned(&range)? => {
                Ok(CudaKey { is_ours: false })
            }
            Err(CuResult::ALREADY_REGISTERED) => Err(io::Error::other(
                "a part of it is pinned already, and CUDA cannot copy across the end of a \
                 registration. Ask for the parts on each side",
            )),
            // This flag comes last, since it fails the program's own copies into writable memory.
            Err(_)
                if only_reads
                    && self.device().pins_read_only
                    && !is_writable(&range)
                    && register(driver::REGISTER_READ_ONLY).is_ok() =>
            {
                Ok(CudaKey { is_ours: true })
            }
            Err(result) if len > TOO_LONG_SOMETIMES => Err(explain(
                result.into(),
                "some kernels from Linux 6.11 to 6.13 refuse more than 2 GB in one call",
            )),
            Err(result) if is_writable(&range) => Err(result.into()),
            Err(result) if only_reads && !self.device().pins_read_only => {
                Err(explain(result.into(), "this GPU cannot pin read-only memory"))
            }
            Err(result) => Err(explain(
                result.into(),
                "the memory must be mapped and, if the device is to write it, writable",
            )),
        }
    }
}

fn addresses(start: NonNull<u8>, len: usize) -> Range<usize> {
    start.addr().get()..start.addr().get() + len
}

fn is_writable(range: &Range<usize>) -> bool {
    map::populate(&page_span(range.start, range.len()), true).is_ok()
}

impl Registrar for Cuda {
    type Key = CudaKey;

    unsafe fn register(&self, start: NonNull<u8>, len: usize, how: Access) -> io::Result<CudaKey> {
        self.context.check_process()?;
        let range = addresses(start, len);
        let mut ours = lock(OURS.get());
        if ours.any_in(&range) {
            return Err(io::Error::other(
                "another domain has pinned some of it. Use one domain: what it pins serves every \
                 GPU",
            ));
        }
        // Under the lock, a registration that the driver reports cannot be one of ours.
        if self.is_pinned(&range)? {
            return Ok(CudaKey { is_ours: false });
        }
        ours.add(range.clone());
        drop(ours);
        // SAFETY: the caller keeps the same contract.
        let outcome = unsafe { self.pin(start, len, how) };
        if !outcome.as_ref().is_ok_and(|key| key.is_ours) {
            lock(OURS.get()).remove(range);
        }
        outcome
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: CudaKey) -> io::Result<()> {
        self.context.check_process()?;
        if !key.is_ours {
            return Ok(());
        }
        // SAFETY: a registration of ours starts there.
        match self.context.enter(|driver| unsafe { (driver.host_unregister)(start.as_ptr()) }.ok())
        {
            // The process is exiting, or the program has reset the GPU and may have started it again.
            // Nothing is pinned now.
            Ok(())
            | Err(
                CuResult::DEINITIALIZED | CuResult::CONTEXT_IS_DESTROYED | CuResult::NOT_REGISTERED,
            ) => {
                lock(OURS.get()).remove(addresses(start, len));
                Ok(())
            }
            Err(result) => Err(result.into()),
        }
    }

    fn name(&self) -> &str {
        "CUDA"
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::default().without_memlock().without_verbs();
        (limits.works_by_address, limits.may_cache) = (true, self.may_cache);
        limits.with_max_region_len(TOO_LONG - page_size())
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cuda").field("device", self.device()).finish_non_exhaustive()
    }
}
