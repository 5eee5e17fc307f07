//! libfabric's providers, through a domain that the program has opened.

mod abi;
mod provider;

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

use super::adopted::{Adoption, CacheTest, IfCached};
use super::{access::Access, interface::Registrar, limits::Limits, refusal};
use crate::{Error, Result};
use abi::{Fid, FidDomain, FidMr};
use provider::Provider;

/// How many keys to request while the provider answers that they are in use.
const KEYS_TO_TRY: usize = 1 << 16;

const CACHE_TEST: CacheTest<FabricKey> = CacheTest {
    access: Access::LOCAL_WRITE,
    // A layer such as ofi_rxm gives each caller an object of its own around the cached one.
    alike: |one, other| one.mr == other.mr || one.key == other.key,
    fix: "Set FI_MR_CACHE_MAX_COUNT=0 before libfabric starts.",
};

/// Registers memory regions in a libfabric domain. It needs the cargo feature `fabric`.
///
/// It follows the provider's `mr_mode`. Unless the domain is `FI_THREAD_SAFE`, only the thread that
/// makes the registrar may register. Clones share the domain.
#[derive(Clone)]
pub struct Fabric {
    domain: Arc<FabricDomain>,
    has_own_cache: bool,
}

struct FabricDomain {
    fid: NonNull<FidDomain>,
    provider: Provider,
    /// How many regions are registered. Relaxed: the count only helps to word an error.
    regions: AtomicUsize,
    adoption: Adoption,
}

// SAFETY: libfabric is called only on the threads that the provider's limits allow.
unsafe impl Send for FabricDomain {}
// SAFETY: as above.
unsafe impl Sync for FabricDomain {}

/// The key of [`Fabric`]: a memory region.
pub struct FabricKey {
    mr: NonNull<FidMr>,
    desc: *mut c_void,
    key: u64,
    /// The address of the byte that a peer calls 0.
    origin: usize,
}

// SAFETY: the pointers are only handed out, or given back to the registrar.
unsafe impl Send for FabricKey {}
// SAFETY: as above.
unsafe impl Sync for FabricKey {}

impl FabricKey {
    /// The descriptor for local operations, as `fi_mr_desc` gives it.
    #[inline]
    pub fn desc(&self) -> *mut c_void {
        self.desc
    }

    /// The key for a peer, as `fi_mr_key` gives it. It opens the whole region, as far as the
    /// region's [`Access`] allows.
    #[inline]
    pub fn key(&self) -> u64 {
        self.key
    }

    /// What a peer must call the region's byte at `address`: that address if the provider has
    /// `FI_MR_VIRT_ADDR`, and otherwise its offset in the region.
    #[inline]
    pub fn remote_address(&self, address: *const u8) -> u64 {
        address.addr().wrapping_sub(self.origin) as u64
    }

    /// The `fid_mr*`, valid for as long as this key. Never close one that pinhold made.
    #[inline]
    pub fn mr(&self) -> *mut c_void {
        self.mr.as_ptr().cast()
    }
}

impl Fabric {
    /// Registers in the caller's `fid_domain*`, and never closes it. `info` is the `fi_info*` that
    /// the domain was opened with, and is read only during this call.
    ///
    /// `keep_alive` is dropped with the last clone of the registrar, except in a forked child.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the provider's own registration cache is
    /// on, which a few trial registrations show. [`Unsupported`](crate::ErrorKind::Unsupported) if
    /// it needs `FI_MR_ENDPOINT` or `FI_MR_RAW`.
    ///
    /// # Safety
    ///
    /// Each pointer is null, which is an error, or as described. The domain stays open until
    /// `keep_alive` is dropped, and has no event queue that is bound with `FI_REG_MR`. Unless the
    /// domain is `FI_THREAD_SAFE`, only this thread uses it.
    pub unsafe fn from_domain(
        domain: *mut c_void,
        info: *const c_void,
        keep_alive: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the same contract.
        unsafe { Self::adopt(domain, info, keep_alive, IfCached::Refuse) }
    }

    /// As [`Fabric::from_domain`], but the provider's own cache only causes a warning. Behind that
    /// cache, peers keep their access after a `revoke`, and more is pinned than the budget says.
    ///
    /// # Safety
    ///
    /// As for [`Fabric::from_domain`].
    pub unsafe fn from_cached_domain(
        domain: *mut c_void,
        info: *const c_void,
        keep_alive: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the same contract.
        unsafe { Self::adopt(domain, info, keep_alive, IfCached::Warn) }
    }

    /// # Safety
    ///
    /// As for [`Fabric::from_domain`].
    unsafe fn adopt(
        domain: *mut c_void,
        info: *const c_void,
        keep_alive: impl Send + Sync + 'static,
        if_cached: IfCached,
    ) -> Result<Self> {
        // SAFETY: every object of libfabric starts with a `fid`.
        let class = unsafe { domain.cast::<Fid>().as_ref() }.map(|fid| fid.class);
        let fid = NonNull::new(domain.cast()).filter(|_| class == Some(abi::CLASS_DOMAIN));
        let domain = Arc::new(FabricDomain {
            fid: fid.ok_or_else(|| {
                Error::invalid(
                    "the fid_domain is null, or another object. Give fi_domain's result.",
                )
            })?,
            // SAFETY: the caller guarantees that `info` is null or valid.
            provider: unsafe { Provider::of(info.cast()) }?,
            regions: 0.into(),
            adoption: Adoption::new("libfabric domain", keep_alive),
        });
        let fabric = Self { domain, has_own_cache: false };
        Ok(Self { has_own_cache: CACHE_TEST.run(&fabric, if_cached)?, ..fabric })
    }

    /// The `fid_domain*`.
    pub fn domain(&self) -> *mut c_void {
        self.domain.fid.as_ptr().cast()
    }

    /// Whether the provider's own cache is on, which only [`Fabric::from_cached_domain`] accepts.
    pub fn has_own_cache(&self) -> bool {
        self.has_own_cache
    }

    /// The key for a `fid_mr*` that the caller has registered at `start`, to give to
    /// [`Domain::adopt`](crate::Domain::adopt). Dropping the key leaves the region as it is.
    ///
    /// # Safety
    ///
    /// `mr` is null, which is an error, or a region of this domain that is open while the key lives.
    pub unsafe fn key_of(&self, mr: *mut c_void, start: *const u8) -> Result<FabricKey> {
        let mr = NonNull::new(mr.cast::<FidMr>())
            .ok_or_else(|| Error::invalid("cannot adopt a null memory region."))?;
        // SAFETY: the caller guarantees that the region is open.
        let &FidMr { desc, key, .. } = unsafe { mr.as_ref() };
        let origin = if self.domain.provider.uses_addresses { 0 } else { start.addr() };
        Ok(FabricKey { mr, desc, key, origin })
    }

    fn check_caller(&self) -> io::Result<()> {
        self.domain.adoption.check_caller(&self.limits())
    }
}

impl Registrar for Fabric {
    type Key = FabricKey;

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<FabricKey> {
        self.check_caller()?;
        let FabricDomain { fid, provider, regions, .. } = &*self.domain;
        let (rights, mut mr, mut status) = (abi::access_flags(access), ptr::null_mut(), 0);
        for _ in 0..KEYS_TO_TRY {
            let requested = provider.fresh_key();
            // SAFETY: the domain is open, and the caller vouches for the range.
            status = unsafe {
                let (reg, key) = ((*fid.as_ref().mr).reg, requested.unwrap_or(0));
                let (domain, none) = (fid.as_ptr().cast(), ptr::null_mut());
                reg(domain, start.as_ptr(), len, rights, 0, key, 0, &mut mr, none)
            };
            if status != -abi::ENOKEY || requested.is_none() {
                break;
            }
        }
        let has_regions = regions.load(Relaxed) > 0;
        as_result(status).map_err(|why| refusal::in_words(why, start, len, access, has_regions))?;
        regions.fetch_add(1, Relaxed);
        // SAFETY: the region is open until `deregister` takes the key.
        unsafe { self.key_of(mr.cast(), start.as_ptr()) }.map_err(io::Error::other)
    }

    unsafe fn deregister(&self, _: NonNull<u8>, _: usize, key: FabricKey) -> io::Result<()> {
        self.check_caller()?;
        let fid = key.mr.as_ptr().cast::<Fid>();
        // SAFETY: the region is one of ours, and its only key ends here.
        as_result(unsafe { ((*(*fid).ops).close)(fid) })?;
        self.domain.regions.fetch_sub(1, Relaxed);
        Ok(())
    }

    fn name(&self) -> &str {
        &self.domain.provider.name
    }

    fn limits(&self) -> Limits {
        self.domain.provider.limits
    }
}

fn as_result(status: c_int) -> io::Result<()> {
    match status.saturating_abs() {
        0 => Ok(()),
        abi::ENOKEY => Err(io::Error::new(io::ErrorKind::StorageFull, "no key is free")),
        own @ abi::ERRNO_OFFSET.. => {
            Err(io::Error::other(format!("libfabric's error {own}, which fi_errno.h names")))
        }
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").field("name", &self.name()).finish_non_exhaustive()
    }
}

/// Leaves the remote key out, since whoever has it may reach the memory.
impl fmt::Debug for FabricKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FabricKey").field("mr", &self.mr).finish_non_exhaustive()
    }
}
