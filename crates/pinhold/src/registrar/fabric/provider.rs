//! What a libfabric provider asks of its memory regions.

use std::ffi::CStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::{self, FiInfo};
use crate::registrar::limits::Limits;
use crate::{Error, ErrorKind, Result};

/// The core providers that copy through the kernel, and pin nothing.
const PIN_NOTHING: [&str; 5] = ["tcp", "net", "sockets", "udp", "shm"];

pub(super) struct Provider {
    /// Such as "libfabric (verbs;ofi_rxm)".
    pub(super) name: String,
    pub(super) limits: Limits,
    /// Whether a peer names a byte by its address, and not by its offset in the region.
    pub(super) uses_addresses: bool,
    /// The width of a key, if choosing keys is up to us.
    key_bits: Option<u32>,
}

impl Provider {
    /// # Safety
    ///
    /// `info` is null or an `fi_info`.
    pub(super) unsafe fn of(info: *const FiInfo) -> Result<Self> {
        // SAFETY: each pointer in an `fi_info` is null or valid.
        let parts = unsafe { info.as_ref() }.and_then(|info| unsafe {
            let name = info.fabric_attr.as_ref()?.prov_name.as_ref()?;
            Some((info.domain_attr.as_ref()?, CStr::from_ptr(name).to_string_lossy()))
        });
        let (domain, provider) = parts.ok_or_else(|| {
            Error::invalid(
                "the fi_info is null, or names no provider. Give the one that fi_domain was given.",
            )
        })?;
        let mode = match domain.mr_mode {
            abi::MR_BASIC => abi::MR_VIRT_ADDR | abi::MR_PROV_KEY,
            mode => mode,
        };
        let name = format!("libfabric ({provider})");
        for (is_needed, need) in [
            (mode & abi::MR_ENDPOINT != 0, "each region bound to an endpoint (FI_MR_ENDPOINT)"),
            (mode & abi::MR_RAW != 0 || domain.mr_key_size > 8, "raw keys (FI_MR_RAW)"),
        ] {
            if is_needed {
                let message = format!(
                    "{name} needs {need}, which pinhold does not do. Leave that mode out of the \
                     hints for fi_getinfo, or write a registrar that takes those steps."
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
        let mut limits = Limits::default();
        if provider.split(';').next().is_some_and(|core| PIN_NOTHING.contains(&core)) {
            limits = limits.without_memlock().without_splits().without_verbs();
        }
        if domain.threading != abi::THREAD_SAFE {
            limits = limits.on_this_thread_only();
        }
        // A provider that has no remote access states no size.
        let key_bytes = if domain.mr_key_size == 0 { 8 } else { domain.mr_key_size as u32 };
        let key_bits = (mode & abi::MR_PROV_KEY == 0).then_some(8 * key_bytes);
        Ok(Self { name, limits, uses_addresses: mode & abi::MR_VIRT_ADDR != 0, key_bits })
    }

    /// A key to request, unless the provider chooses. Keys count up through the upper half of their
    /// range. That leaves the lower half to the program, and a revoked key opens no later region.
    pub(super) fn fresh_key(&self) -> Option<u64> {
        /// Registrars may share a domain. Relaxed: the number only has to be new.
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let half = 1 << (self.key_bits? - 1);
        Some(half | (NEXT.fetch_add(1, Relaxed) % half))
    }
}
