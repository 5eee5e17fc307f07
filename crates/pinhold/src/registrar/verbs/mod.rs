//! RDMA devices, through libibverbs.

mod children;
mod devices;
mod fork_gate;
#[cfg(test)]
mod guest_tests;
mod library;
#[cfg(all(test, loom))]
mod loom_tests;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fmt, io, mem};

use super::failure::refuse_if_forked;
use super::{access::Access, interface::Registrar, limits::Limits, refusal};
use crate::runtime::callback::say;
use crate::runtime::fork::Generation;
use crate::sys::version;
use crate::{Error, ErrorKind, Result};
pub(crate) use children::Unmarker;
use devices::DeviceList;
pub use devices::VerbsDevice;
use library::{DeviceAttr, Library, Mr, Pd};

/// Registers memory regions in one protection domain of an RDMA device.
///
/// `libibverbs.so.1` is loaded at run time, so building needs neither it nor its headers. Clones
/// share the protection domain, and keep it alive.
///
/// ```no_run
/// use pinhold::registrar::Verbs;
///
/// let verbs = Verbs::open("mlx5_0")?;
/// let pd = verbs.pd(); // the `ibv_pd*` to make queue pairs on
/// # Ok::<(), pinhold::Error>(())
/// ```
#[derive(Clone)]
pub struct Verbs(Arc<ProtectionDomain>);

struct ProtectionDomain {
    library: Library,
    pd: NonNull<Pd>,
    /// What keeps an adopted protection domain alive. `None` if we own it and its context.
    keep_alive: Option<Box<dyn Send + Sync>>,
    device: VerbsDevice,
    limits: Limits,
    /// How many regions are registered. Relaxed: the count only helps to word an error.
    regions: AtomicUsize,
    made_in: Generation,
}

// SAFETY: libibverbs lets any thread use a context and a protection domain, also at once.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

/// The key of [`Verbs`]: a memory region.
pub struct VerbsKey {
    mr: NonNull<Mr>,
    lkey: u32,
    rkey: u32,
}

// SAFETY: the pointer is only handed out, or given to libibverbs, which any thread may call.
unsafe impl Send for VerbsKey {}
// SAFETY: as above.
unsafe impl Sync for VerbsKey {}

impl VerbsKey {
    /// The key for an `ibv_mr*` that the caller has registered itself, to give to
    /// [`Domain::adopt`](crate::Domain::adopt). Dropping the key leaves the region as it is.
    ///
    /// # Safety
    ///
    /// `mr` is null, which is an error, or a memory region that stays valid while the key lives.
    pub unsafe fn from_mr(mr: *mut c_void) -> Result<Self> {
        // SAFETY: the caller guarantees that `mr` is null or a memory region.
        let key = unsafe { Self::of(mr.cast()) };
        key.ok_or_else(|| Error::invalid("cannot adopt a null memory region."))
    }

    /// # Safety
    ///
    /// `mr` is null or a memory region.
    unsafe fn of(mr: *mut Mr) -> Option<Self> {
        // SAFETY: the caller guarantees that a pointer other than null is valid.
        let &Mr { lkey, rkey, .. } = unsafe { mr.as_ref() }?;
        Some(Self { mr: NonNull::new(mr)?, lkey, rkey })
    }

    /// The key for local work requests.
    #[inline]
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// The key for a peer. It opens the whole region, as far as the region's [`Access`] allows.
    #[inline]
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// The `ibv_mr*`, valid for as long as this key. Never deregister one that pinhold made.
    #[inline]
    pub fn mr(&self) -> *mut c_void {
        self.mr.as_ptr().cast()
    }
}

impl Verbs {
    /// The RDMA devices of this machine, which may be none.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] without libibverbs.
    pub fn devices() -> Result<Vec<VerbsDevice>> {
        Ok(DeviceList::new(&Library::load()?)?.describe())
    }

    /// Opens the device of that name, and makes a protection domain on it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] without libibverbs or any device, and [`ErrorKind::NotFound`] if
    /// the devices have other names.
    pub fn open(name: &str) -> Result<Self> {
        Self::open_device(Some(name))
    }

    /// As [`Verbs::open`], for the first of [`Verbs::devices`].
    pub fn open_first() -> Result<Self> {
        Self::open_device(None)
    }

    /// Registers in the caller's protection domain, an `ibv_pd*`, and never frees it.
    ///
    /// `keep_alive` is dropped with the last clone of the registrar, except in a forked child.
    ///
    /// # Safety
    ///
    /// `pd` is null, which is an error, or a protection domain from `libibverbs.so.1` that stays
    /// valid until `keep_alive` is dropped.
    pub unsafe fn from_pd(pd: *mut c_void, keep_alive: impl Send + Sync + 'static) -> Result<Self> {
        let pd = NonNull::new(pd.cast())
            .ok_or_else(|| Error::invalid("cannot adopt a null protection domain."))?;
        // SAFETY: the caller guarantees that `pd` is valid while `keep_alive` lives.
        unsafe { Self::around(Library::load()?, pd, Some(Box::new(keep_alive))) }
    }

    fn open_device(name: Option<&str>) -> Result<Self> {
        let library = Library::load()?;
        let context = DeviceList::new(&library)?.open(name)?.as_ptr();
        // SAFETY: the context is open.
        let Some(pd) = NonNull::new(unsafe { (library.alloc_pd)(context) }) else {
            let error = io::Error::last_os_error();
            // SAFETY: the context is ours, and nothing was made on it.
            unsafe { (library.close_device)(context) };
            let message = format!("cannot make a protection domain on the RDMA device: {error}");
            return Err(Error::caused(ErrorKind::Os, message, &error));
        };
        // SAFETY: the protection domain and its context were made above, and nothing else frees
        // them.
        unsafe { Self::around(library, pd, None) }
    }

    /// # Safety
    ///
    /// `pd` is valid while `keep_alive` lives. Without a `keep_alive`, we own `pd` and its context.
    unsafe fn around(
        library: Library,
        pd: NonNull<Pd>,
        keep_alive: Option<Box<dyn Send + Sync>>,
    ) -> Result<Self> {
        warn_if_fork_is_unsafe();
        let mut attributes = DeviceAttr::default();
        // SAFETY: a protection domain keeps its context alive, and that its device.
        let (device, status) = unsafe {
            let context = pd.as_ref().context;
            let device = VerbsDevice::describe(&library, (*context).device);
            (device, (library.query_device)(context, &mut attributes))
        };
        // A driver that leaves a limit at 0 states none.
        let stated = |limit: usize| if limit == 0 { usize::MAX } else { limit };
        let limits = Limits::default()
            .without_splits()
            .with_max_region_len(stated(attributes.max_mr_size as usize))
            .with_max_regions(stated(attributes.max_mr as usize));
        // The struct is made before the status is checked, so that its `drop` cleans up.
        let domain = ProtectionDomain {
            library,
            pd,
            keep_alive,
            device,
            limits,
            regions: 0.into(),
            made_in: Generation::current(),
        };
        as_result(status).map_err(|error| {
            let message =
                format!("cannot query the RDMA device {:?}: {error}", domain.device.name());
            Error::caused(ErrorKind::Os, message, &error)
        })?;
        Ok(Self(Arc::new(domain)))
    }

    /// The device, whose NUMA node is the best place for its buffers.
    pub fn device(&self) -> &VerbsDevice {
        &self.0.device
    }

    /// The `ibv_pd*`, valid while any clone of this registrar lives.
    pub fn pd(&self) -> *mut c_void {
        self.0.pd.as_ptr().cast()
    }

    /// The `ibv_context*`, valid while any clone of this registrar lives.
    pub fn context(&self) -> *mut c_void {
        // SAFETY: `self` keeps the protection domain alive.
        unsafe { self.0.pd.as_ref() }.context.cast()
    }
}

impl Verbs {
    /// Registers with no look at the memory, which may be a GPU's. The error is the card's own.
    ///
    /// # Safety
    ///
    /// As for [`Registrar::register`].
    pub(super) unsafe fn register_address(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<VerbsKey> {
        let (address, flags) = (start.as_ptr().cast(), library::access_flags(access));
        // SAFETY: the protection domain is alive, and the caller vouches for the range.
        unsafe {
            self.add_region(|library, pd| match library.reg_mr_iova2 {
                Some(register) if access.contains(Access::RELAXED_ORDERING) => {
                    let flags = flags | library::ACCESS_RELAXED_ORDERING;
                    register(pd, address, len, address.addr() as u64, flags)
                }
                // Strict ordering keeps every promise that relaxed ordering makes.
                _ => (library.reg_mr)(pd, address, len, flags),
            })
        }
    }

    /// Registers a dma-buf from `offset` on, so that work requests name it by `addresses`.
    ///
    /// # Safety
    ///
    /// `fd` is open, and whoever owns those bytes allows `access` until the key is deregistered.
    #[cfg(feature = "cuda")]
    pub(super) unsafe fn register_dma_buf(
        &self,
        fd: std::os::fd::RawFd,
        offset: usize,
        addresses: std::ops::Range<usize>,
        access: Access,
    ) -> io::Result<VerbsKey> {
        let register = self.0.library.reg_dmabuf_mr;
        let register = register.ok_or_else(|| io::Error::other("libibverbs is too old for it"))?;
        let mut flags = library::access_flags(access);
        if access.contains(Access::RELAXED_ORDERING) {
            flags |= library::ACCESS_RELAXED_ORDERING;
        }
        let (start, len) = (addresses.start as u64, addresses.len());
        // SAFETY: the protection domain is alive, and the caller vouches for the bytes.
        unsafe { self.add_region(|_, pd| register(pd, offset as u64, len, start, fd, flags)) }
    }

    /// # Safety
    ///
    /// `register` gives a new memory region, or null and an `errno`.
    unsafe fn add_region(
        &self,
        register: impl FnOnce(&Library, *mut Pd) -> *mut Mr,
    ) -> io::Result<VerbsKey> {
        let ProtectionDomain { library, pd, regions, made_in, .. } = &*self.0;
        refuse_if_forked(*made_in, "RDMA device")?;
        // SAFETY: the caller vouches for the result.
        let key = unsafe { VerbsKey::of(register(library, pd.as_ptr())) };
        key.ok_or_else(io::Error::last_os_error).inspect(|_| _ = regions.fetch_add(1, Relaxed))
    }
}

impl Registrar for Verbs {
    type Key = VerbsKey;

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<VerbsKey> {
        // SAFETY: the caller keeps the same contract.
        unsafe { self.register_address(start, len, access) }.map_err(|error| {
            refusal::in_words(error, start, len, access, self.0.regions.load(Relaxed) > 0)
        })
    }

    unsafe fn deregister(&self, _: NonNull<u8>, _: usize, key: VerbsKey) -> io::Result<()> {
        refuse_if_forked(self.0.made_in, "RDMA device")?;
        // SAFETY: the region is one of ours, and its only key ends here.
        as_result(unsafe { (self.0.library.dereg_mr)(key.mr.as_ptr()) })?;
        self.0.regions.fetch_sub(1, Relaxed);
        Ok(())
    }

    fn name(&self) -> &str {
        "verbs"
    }

    fn limits(&self) -> Limits {
        self.0.limits
    }
}

/// Before Linux 5.12, `fork` may leave a pinned page to the child, and the device with it.
fn warn_if_fork_is_unsafe() {
    let guarded = ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|it| env::var_os(it).is_some());
    if !guarded && !version::is_at_least(5, 12) {
        say!(
            Warn,
            "before Linux 5.12, a fork can make RDMA keys stale. If this program forks, and does \
             not call ibv_fork_init, set RDMAV_FORK_SAFE=1."
        );
    }
}

/// libibverbs returns an `errno`. A few drivers return -1 and set `errno` instead.
fn as_result(status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        if !self.made_in.is_current() {
            // Dropping `keep_alive` might free the parent's protection domain.
            mem::forget(self.keep_alive.take());
        } else if self.keep_alive.is_none() {
            // SAFETY: we own the protection domain and its context, and no clone is left. If
            // anything still uses the protection domain, freeing it fails and the context stays
            // open.
            let closed = unsafe {
                let context = self.pd.as_ref().context;
                as_result((self.library.dealloc_pd)(self.pd.as_ptr()))
                    .and_then(|()| as_result((self.library.close_device)(context)))
            };
            if let Err(error) = closed {
                say!(
                    Warn,
                    "the RDMA device {:?} stays open: {error}. Destroy queue pairs before the \
                     last clone of their registrar.",
                    self.device.name()
                );
            }
        }
    }
}

impl fmt::Debug for Verbs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verbs").field("device", self.device()).finish_non_exhaustive()
    }
}

/// Leaves the remote key out, since whoever has it may reach the memory.
impl fmt::Debug for VerbsKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerbsKey").field("mr", &self.mr).finish_non_exhaustive()
    }
}
