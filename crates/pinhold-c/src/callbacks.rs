//! A registrar that is made of the caller's functions.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pinhold::registrar::{Limits, Mlock};
use pinhold::{Access, Registrar};

use crate::arguments::{Growing, access_bits, flags, or_unlimited, required, string};
use crate::key::PublicKey;
use crate::ordering::{Handoff, in_registrar};
use crate::status::Outcome;

type Register = unsafe extern "C" fn(*mut c_void, u32, &mut PublicKey) -> c_int;
type Deregister = unsafe extern "C" fn(*mut c_void, &PublicKey) -> c_int;
type Release = unsafe extern "C" fn(*mut c_void);
type Cost = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> usize;

/// `pinhold_registrar`.
#[repr(C)]
pub(crate) struct Description {
    struct_size: usize,
    context: *mut c_void,
    register_region: Option<Register>,
    deregister_region: Option<Deregister>,
    release: Option<Release>,
    name: *const c_char,
    max_region_len: usize,
    max_regions: usize,
    flags: u64,
    region_cost: Option<Cost>,
}

// SAFETY: the struct's fields are words that may be 0.
unsafe impl Growing for Description {}

pub(crate) struct Callbacks {
    context: *mut c_void,
    register: Register,
    deregister: Deregister,
    release: Option<Release>,
    cost: Option<Cost>,
    /// Whether the domain was built. Relaxed: only `drop` reads it, with exclusive access.
    in_use: AtomicBool,
    name: String,
    limits: Limits,
}

// SAFETY: the header says that callbacks run on any thread, and at once.
unsafe impl Send for Callbacks {}
// SAFETY: as above.
unsafe impl Sync for Callbacks {}

impl Callbacks {
    /// # Safety
    ///
    /// The name and the functions in `given` are as the header says.
    pub(crate) unsafe fn new(given: Description) -> Outcome<Self> {
        let [one_thread, no_overlap, no_memlock] = flags(given.flags, "registrar->flags")?;
        let mut limits = Limits::default()
            .with_max_region_len(or_unlimited(given.max_region_len))
            .with_max_regions(or_unlimited(given.max_regions));
        limits = if one_thread { limits.on_this_thread_only() } else { limits };
        limits = if no_overlap { limits.without_overlap() } else { limits };
        limits = if no_memlock { limits.without_memlock() } else { limits };
        // SAFETY: the caller guarantees that the name is NULL or a C string.
        let name = unsafe { string(given.name) }.unwrap_or(c"the registrar").to_string_lossy();
        Ok(Self {
            context: given.context,
            register: required(given.register_region, "registrar->register_region")?,
            deregister: required(given.deregister_region, "registrar->deregister_region")?,
            release: given.release,
            cost: given.region_cost,
            in_use: AtomicBool::new(false),
            name: name.replace(char::is_control, "?"),
            limits,
        })
    }

    /// Notes that the domain was built, so that `drop` calls `release`.
    pub(crate) fn mark_in_use(&self) {
        self.in_use.store(true, Relaxed);
    }
}

impl Drop for Callbacks {
    fn drop(&mut self) {
        if let Some(release) = self.release.filter(|_| *self.in_use.get_mut()) {
            // SAFETY: this is the last callback, as the header says.
            in_registrar(Handoff::Calls, || unsafe { release(self.context) });
        }
    }
}

/// Accepts a negative `errno` too, as liburing and the kernel give them.
fn as_result(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.saturating_abs())) }
}

impl Registrar for Callbacks {
    type Key = PublicKey;

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        how: Access,
    ) -> io::Result<PublicKey> {
        let mut key = PublicKey::blank(start, len);
        // SAFETY: the caller keeps the contract that the header gives the function.
        let register = || unsafe { (self.register)(self.context, access_bits(how), &mut key) };
        as_result(in_registrar(Handoff::Nothing, register))?;
        // The function may have assigned a whole key.
        Ok(PublicKey { start: start.as_ptr(), len, ..key })
    }

    unsafe fn deregister(&self, _: NonNull<u8>, _: usize, key: PublicKey) -> io::Result<()> {
        // SAFETY: the key is one that the caller's other function has filled.
        as_result(in_registrar(Handoff::Calls, || unsafe { (self.deregister)(self.context, &key) }))
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn cost(&self, start: usize, len: usize) -> usize {
        // Without a function, a region costs its pages, as it does with `mlock`.
        let Some(cost) = self.cost else { return Mlock::new().cost(start, len) };
        let start = ptr::without_provenance(start);
        // SAFETY: the header says that the function must not follow the address.
        in_registrar(Handoff::Nothing, || unsafe { cost(self.context, start, len) })
    }
}
