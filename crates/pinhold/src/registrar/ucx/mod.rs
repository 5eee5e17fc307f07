//! UCX, through a context that the program has made.

mod abi;

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, io, slice};

use super::adopted::{Adoption, CacheTest, IfCached};
use super::failure::left_registered;
use super::{access::Access, interface::Registrar, limits::Limits, refusal};
use crate::{Error, Result};
use abi::{MapParams, Ucp, UcsStatus};

const CACHE_TEST: CacheTest<UcxKey> = CacheTest {
    access: Access::REMOTE_READ,
    // Each caller gets a handle of its own around the cached registration.
    alike: |one, other| one.packed == other.packed,
    fix: "Set UCX_RCACHE_ENABLE=n before ucp_init, and for an old UCX such as 1.13 also \
          UCX_IB_REG_METHODS=direct.",
};

/// Maps memory in a UCX context, for all its transports. It needs the cargo feature `ucx`.
///
/// It calls the copy of UCX that the process has loaded. Unless the context has
/// `mt_workers_shared`, only the thread that makes the registrar may register. Clones share the
/// context.
#[derive(Clone)]
pub struct Ucx {
    context: Arc<UcxContext>,
    has_own_cache: bool,
}

struct UcxContext {
    library: Ucp,
    handle: NonNull<c_void>,
    limits: Limits,
    adoption: Adoption,
}

// SAFETY: UCX is called only on the threads that the limits allow.
unsafe impl Send for UcxContext {}
// SAFETY: as above.
unsafe impl Sync for UcxContext {}

/// The key of [`Ucx`]: a memory handle.
pub struct UcxKey {
    memh: *mut c_void,
    packed: Box<[u8]>,
}

// SAFETY: the pointer is only handed out, or given back to the registrar.
unsafe impl Send for UcxKey {}
// SAFETY: as above.
unsafe impl Sync for UcxKey {}

impl UcxKey {
    /// The `ucp_mem_h`, for a request's `UCP_OP_ATTR_FIELD_MEMH`. It is valid for as long as this
    /// key. Never unmap one that pinhold made.
    #[inline]
    pub fn memh(&self) -> *mut c_void {
        self.memh
    }

    /// What a peer gives to `ucp_ep_rkey_unpack`, or no bytes if the region has no remote access.
    /// It opens the whole region, whose bytes the peer names by their addresses.
    #[inline]
    pub fn packed_rkey(&self) -> &[u8] {
        &self.packed
    }
}

impl Ucx {
    /// Maps memory in the caller's `ucp_context_h`, and never cleans it up.
    ///
    /// `keep_alive` is dropped with the last clone of the registrar, except in a forked child.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if UCX's own registration cache is on for
    /// a transport that has keys, which a few trial registrations show.
    ///
    /// # Safety
    ///
    /// `context` is null, which is an error, or a context that stays valid until `keep_alive` is
    /// dropped. Unless it has `mt_workers_shared`, only this thread uses it and its workers.
    pub unsafe fn from_context(
        context: *mut c_void,
        keep_alive: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the same contract.
        unsafe { Self::adopt(context, keep_alive, IfCached::Refuse) }
    }

    /// As [`Ucx::from_context`], but UCX's own cache only causes a warning. Behind that cache,
    /// peers keep their access after a `revoke`, and more is pinned than the budget says.
    ///
    /// # Safety
    ///
    /// As for [`Ucx::from_context`].
    pub unsafe fn from_cached_context(
        context: *mut c_void,
        keep_alive: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the same contract.
        unsafe { Self::adopt(context, keep_alive, IfCached::Warn) }
    }

    /// # Safety
    ///
    /// As for [`Ucx::from_context`].
    unsafe fn adopt(
        context: *mut c_void,
        keep_alive: impl Send + Sync + 'static,
        if_cached: IfCached,
    ) -> Result<Self> {
        let handle = NonNull::new(context)
            .ok_or_else(|| Error::invalid("the UCX context is null. Give ucp_init's result."))?;
        let library = Ucp::find()?;
        // SAFETY: the caller vouches for the context.
        let limits = match unsafe { library.is_thread_safe(context) } {
            true => Limits::default(),
            false => Limits::default().on_this_thread_only(),
        };
        let adoption = Adoption::new("UCX context", keep_alive);
        let context = Arc::new(UcxContext { library, handle, limits, adoption });
        let ucx = Self { context, has_own_cache: false };
        Ok(Self { has_own_cache: CACHE_TEST.run(&ucx, if_cached)?, ..ucx })
    }

    /// The `ucp_context_h`.
    pub fn context(&self) -> *mut c_void {
        self.context.handle.as_ptr()
    }

    /// Whether UCX's own cache is on, which only [`Ucx::from_cached_context`] accepts.
    pub fn has_own_cache(&self) -> bool {
        self.has_own_cache
    }

    /// The key for a `ucp_mem_h` that the caller has mapped with `access`, to give to
    /// [`Domain::adopt`](crate::Domain::adopt). Dropping the key leaves the memory mapped.
    ///
    /// # Safety
    ///
    /// `memh` is null, which is an error, or a handle of this context that is valid while the key
    /// lives.
    pub unsafe fn key_of(&self, memh: *mut c_void, access: Access) -> Result<UcxKey> {
        if memh.is_null() {
            return Err(Error::invalid("cannot adopt a null memory handle."));
        }
        // SAFETY: the caller vouches for the handle.
        self.check_caller().and_then(|()| unsafe { self.pack(memh, access) }).map_err(|error| {
            let message = format!("cannot pack the remote key: {error}.");
            Error::caused(crate::ErrorKind::Registrar, message, &error)
        })
    }

    /// Packs the remote key at once. Later, a key may be on a thread that must not call UCX.
    ///
    /// # Safety
    ///
    /// `memh` is a handle of this context, and this thread may call UCX.
    unsafe fn pack(&self, memh: *mut c_void, access: Access) -> io::Result<UcxKey> {
        if !access.is_remote() {
            return Ok(UcxKey { memh, packed: Box::default() });
        }
        let (library, mut start, mut len) = (&self.context.library, ptr::null_mut(), 0);
        // SAFETY: the caller vouches for the handle. The bytes are copied before they are released.
        unsafe {
            self.as_result((library.rkey_pack)(self.context(), memh, &mut start, &mut len))?;
            let packed = slice::from_raw_parts(start, len).into();
            (library.rkey_buffer_release)(start);
            Ok(UcxKey { memh, packed })
        }
    }

    /// # Safety
    ///
    /// `memh` is a handle that this registrar has mapped, and this is its last use.
    unsafe fn unmap(&self, memh: *mut c_void) -> io::Result<()> {
        // SAFETY: the caller vouches for the handle.
        self.as_result(unsafe { (self.context.library.mem_unmap)(self.context(), memh) })
    }

    fn check_caller(&self) -> io::Result<()> {
        self.context.adoption.check_caller(&self.limits())
    }

    fn as_result(&self, status: UcsStatus) -> io::Result<()> {
        let kind = match status {
            0 => return Ok(()),
            abi::ERR_NO_MEMORY | abi::ERR_NO_RESOURCE | abi::ERR_EXCEEDS_LIMIT => {
                io::ErrorKind::OutOfMemory
            }
            _ => io::ErrorKind::Other,
        };
        Err(io::Error::new(kind, self.context.library.describe(status)))
    }
}

impl Registrar for Ucx {
    type Key = UcxKey;

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<UcxKey> {
        self.check_caller()?;
        let (params, mut memh) = (MapParams::new(start.as_ptr(), len, access), ptr::null_mut());
        // SAFETY: the context is alive, and the caller vouches for the range.
        match unsafe { (self.context.library.mem_map)(self.context(), &params, &mut memh) } {
            // UCX gives this one status for whatever a card answers, also at the memlock limit.
            abi::ERR_IO_ERROR if refusal::can_be_pinned(start, len, access) => {
                let message = "a device refused sound memory, so it seems to have no room";
                return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
            }
            status => self.as_result(status)?,
        }
        // SAFETY: the handle is new, and nothing else has it if packing fails.
        unsafe {
            self.pack(memh, access).map_err(|error| match self.unmap(memh) {
                Ok(()) => error,
                Err(undo) => left_registered(&error, &undo),
            })
        }
    }

    unsafe fn deregister(&self, _: NonNull<u8>, _: usize, key: UcxKey) -> io::Result<()> {
        self.check_caller()?;
        // SAFETY: the handle is one of ours, and its only key ends here.
        unsafe { self.unmap(key.memh) }
    }

    fn name(&self) -> &str {
        "UCX"
    }

    fn limits(&self) -> Limits {
        self.context.limits
    }
}

impl fmt::Debug for Ucx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ucx").field("context", &self.context()).finish_non_exhaustive()
    }
}

/// Leaves the remote key out, since whoever has it may reach the memory.
impl fmt::Debug for UcxKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UcxKey").field("memh", &self.memh).finish_non_exhaustive()
    }
}
