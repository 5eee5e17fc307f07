//! Every kind of registrar behind one type, whose keys C can read.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pinhold::registrar::{Limits, Mlock, MlockKey, Uring, UringKey, Verbs, VerbsKey};
use pinhold::{Access, Registrar};

use crate::arguments::{Growing, access_bits, flags, or_unlimited, required, string};
use crate::ordering::{Handoff, in_registrar};
use crate::status::Outcome;

/// `pinhold_key`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PublicKey {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    handle: *mut c_void,
    lkey: u32,
    rkey: u32,
    index: u32,
}

impl PublicKey {
    fn blank(start: NonNull<u8>, len: usize) -> Self {
        Self { start: start.as_ptr(), len, handle: ptr::null_mut(), lkey: 0, rkey: 0, index: 0 }
    }
}

#[repr(C)]
pub(crate) struct Key {
    pub(crate) public: PublicKey,
    own: Own,
}

enum Own {
    Verbs(VerbsKey),
    Uring(UringKey),
    Mlock(MlockKey),
    Callers,
}

// SAFETY: a key's pointers are only handed to C, which the header allows on any thread.
unsafe impl Send for Key {}
// SAFETY: as above.
unsafe impl Sync for Key {}

impl From<PublicKey> for Key {
    fn from(public: PublicKey) -> Self {
        Self { public, own: Own::Callers }
    }
}

type Register = unsafe extern "C" fn(*mut c_void, u32, &mut PublicKey) -> c_int;
type Deregister = unsafe extern "C" fn(*mut c_void, &PublicKey) -> c_int;
type Release = unsafe extern "C" fn(*mut c_void);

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
}

// SAFETY: the struct's fields are words that may be 0.
unsafe impl Growing for Description {}

pub(crate) struct Callbacks {
    context: *mut c_void,
    register: Register,
    deregister: Deregister,
    release: Option<Release>,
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

pub(crate) enum Any {
    Verbs(Verbs),
    Uring(Uring),
    Mlock(Mlock),
    Callbacks(Callbacks),
}

impl Registrar for Any {
    type Key = Key;

    unsafe fn register(&self, start: NonNull<u8>, len: usize, access: Access) -> io::Result<Key> {
        let mut public = PublicKey::blank(start, len);
        // SAFETY: the caller keeps the same contract.
        let own = unsafe {
            match self {
                Self::Verbs(verbs) => {
                    let key = verbs.register(start, len, access)?;
                    (public.handle, public.lkey, public.rkey) = (key.mr(), key.lkey(), key.rkey());
                    Own::Verbs(key)
                }
                Self::Uring(ring) => {
                    let key = ring.register(start, len, access)?;
                    public.index = key.index().into();
                    Own::Uring(key)
                }
                Self::Mlock(mlock) => Own::Mlock(mlock.register(start, len, access)?),
                Self::Callbacks(it) => {
                    let register = || (it.register)(it.context, access_bits(access), &mut public);
                    as_result(in_registrar(Handoff::Nothing, register))?;
                    // The function may have assigned a whole key.
                    (public.start, public.len) = (start.as_ptr(), len);
                    Own::Callers
                }
            }
        };
        Ok(Key { public, own })
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: Key) -> io::Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe {
            match (self, key.own) {
                (Self::Verbs(verbs), Own::Verbs(key)) => verbs.deregister(start, len, key),
                (Self::Uring(ring), Own::Uring(key)) => ring.deregister(start, len, key),
                (Self::Mlock(mlock), Own::Mlock(key)) => mlock.deregister(start, len, key),
                (Self::Callbacks(it), _) => as_result(in_registrar(Handoff::Calls, || {
                    (it.deregister)(it.context, &key.public)
                })),
                _ => unreachable!("a key comes back to the registrar that made it"),
            }
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Verbs(verbs) => verbs.name(),
            Self::Uring(ring) => ring.name(),
            Self::Mlock(mlock) => mlock.name(),
            Self::Callbacks(callbacks) => &callbacks.name,
        }
    }

    fn limits(&self) -> Limits {
        match self {
            Self::Verbs(verbs) => verbs.limits(),
            Self::Uring(ring) => ring.limits(),
            Self::Mlock(mlock) => mlock.limits(),
            Self::Callbacks(callbacks) => callbacks.limits,
        }
    }

    // With one ring, each kind costs the pages that a region touches, which is the default.
}
