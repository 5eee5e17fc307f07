//! UCX's registration cache, from either of two packages.

use std::env;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::ptr::NonNull;

use anyhow::{Context, Result};
use peers::Shim;

use crate::buffers::Span;
use crate::subject::{Limits, Subject};

/// Where UCX comes from. Both have one soname and hook `munmap`, so a process loads only one.
#[derive(Clone, Copy, PartialEq)]
pub enum Package {
    CondaForge,
    Debian,
}

pub struct Ucx {
    cache: NonNull<c_void>,
    version: String,
    visit: unsafe extern "C" fn(NonNull<c_void>, *const Span, usize),
    registrations: extern "C" fn() -> usize,
}

// SAFETY: UCX's cache is thread-safe if it is made for as many threads as use it.
unsafe impl Sync for Ucx {}

impl Ucx {
    /// A cache without limits, as UCX has by default. That spares its hits the LRU list.
    pub fn unlimited(package: Package, threads: usize) -> Result<Self> {
        Self::new(package, Limits { regions: usize::MAX, bytes: usize::MAX }, threads)
    }

    /// A cache that `threads` threads will share. It lasts as long as the process.
    pub fn new(package: Package, limits: Limits, threads: usize) -> Result<Self> {
        let mut flags = Vec::new();
        if package == Package::CondaForge {
            let fix = "conda-forge's UCX is not installed: put micromamba on PATH";
            let prefix = env::var("PEERS_UCX").ok().context(fix)?;
            flags.extend([format!("-I{prefix}/include"), format!("-L{prefix}/lib")]);
            flags.push(format!("-Wl,-rpath,{prefix}/lib"));
        }
        // Its calls skip the procedure linkage table, as pinhold's header has pinhold's do.
        flags.extend(["-fno-plt", "-lucs", "-lucm"].map(String::from));
        let flags: Vec<_> = flags.iter().map(OsStr::new).collect();
        let shim =
            Shim::load("ucx.c", include_str!("ucx.c"), &flags, "apt-get install libucx-dev")?;

        type Create = extern "C" fn(usize, usize, usize) -> Option<NonNull<c_void>>;
        // SAFETY: these are the signatures in the shim, whose version is a string constant.
        unsafe {
            let version = shim.function::<extern "C" fn() -> *const c_char>("version")?();
            let cache = shim.function::<Create>("create")?(limits.regions, limits.bytes, threads);
            Ok(Self {
                cache: cache.context("UCX cannot make a cache")?,
                version: CStr::from_ptr(version).to_string_lossy().into(),
                visit: shim.function("visit")?,
                registrations: shim.function("registrations")?,
            })
        }
    }
}

impl Subject for Ucx {
    fn name(&self) -> String {
        format!("UCX {}", self.version)
    }

    fn visit(&self, spans: &[Span]) {
        // SAFETY: the cache is never destroyed, and the shim reads just these spans.
        unsafe { (self.visit)(self.cache, spans.as_ptr(), spans.len()) }
    }

    fn registrations(&self) -> usize {
        (self.registrations)()
    }
}
