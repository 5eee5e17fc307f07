//! The installed `libpinhold.so`, which the shim brings in through `dlopen`.

use std::env;
use std::ffi::{CStr, OsStr, c_char};

use anyhow::{Context, Result, bail, ensure};
use peers::{Shim, Side};

use crate::buffers::{Span, in_order, tracked};
use crate::subject::{Limits, Subject};

const NAME: &str = "pinhold from C";

#[derive(Clone, Copy)]
pub struct Library {
    is_remote: bool,
    visit: unsafe extern "C" fn(*const Span, usize, bool),
    registrations: extern "C" fn() -> usize,
    get_and_put: extern "C" fn(usize, usize) -> usize,
    allocate_and_free: extern "C" fn(usize, usize, usize) -> usize,
}

impl Library {
    /// Makes a pool and a cache, and checks that the hooks are at work.
    pub fn new(limits: Limits) -> Result<Self> {
        let fix = "run it through `cargo xtask peers c`";
        let prefix = env::var("PEERS_PINHOLD").context(fix)?;
        let flags = [
            "-D_GNU_SOURCE".into(),
            format!("-I{prefix}/include"),
            format!("-L{prefix}/lib"),
            format!("-Wl,-rpath,{prefix}/lib"),
            "-lpinhold".into(),
        ];
        let flags: Vec<_> = flags.iter().map(OsStr::new).collect();
        let shim = Shim::load("calls.c", include_str!("calls.c"), &flags, fix)?;
        // SAFETY: these are the signatures in the shim, whose error is null or a string.
        unsafe {
            let create: extern "C" fn(usize, usize) -> *const c_char = shim.function("create")?;
            if let Some(error) = create(limits.regions, limits.bytes).as_ref() {
                bail!("{}", CStr::from_ptr(error).to_string_lossy());
            }
            let library = Self {
                is_remote: false,
                visit: shim.function("visit")?,
                registrations: shim.function("registrations")?,
                get_and_put: shim.function("get_and_put")?,
                allocate_and_free: shim.function("allocate_and_free")?,
            };
            library.visit(&in_order(&tracked(1)));
            let hits = shim.function::<extern "C" fn() -> usize>("tracked_hits")?();
            ensure!(hits > 0, "the hooks are not at work: {fix}");
            Ok(library)
        }
    }

    /// The same cache, asked for keys that let a peer read.
    pub fn remote(self) -> Self {
        Self { is_remote: true, ..self }
    }

    /// Each of `threads` threads takes a buffer of `size` bytes and puts it back.
    pub fn pool(&self, size: usize, threads: usize) -> Side<'_> {
        Side::new(NAME, threads, move |_| move |count| (self.get_and_put)(size, count))
    }

    /// `malloc` and `free` of `size` bytes: through the hooks, and straight to the C library.
    pub fn heaps(&self, size: usize) -> [Side<'_>; 2] {
        [(0, "the hooks"), (1, "glibc alone")].map(|(heap, name)| {
            Side::one(name, move || move |count| (self.allocate_and_free)(heap, size, count))
        })
    }
}

impl Subject for Library {
    fn name(&self) -> String {
        NAME.into()
    }

    fn visit(&self, spans: &[Span]) {
        // SAFETY: the shim reads just these spans.
        unsafe { (self.visit)(spans.as_ptr(), spans.len(), self.is_remote) }
    }

    fn registrations(&self) -> usize {
        (self.registrations)()
    }
}
