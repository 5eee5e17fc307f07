//! Finding the hooks library, which tracks `malloc` and `mmap` for every copy of pinhold.

mod interface;

use std::ffi::{CStr, c_char, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::{mem, ptr};

use super::seal::Seal;
use super::tracker::Tracker;
use crate::memory::remaps;
use crate::runtime::callback::say;
use interface::{CONNECT, Connect, REMAPS, RawSeal, Sealer};

/// A range that the hooks track and that has all of `wanted`, and a seal on it.
pub(super) fn seal(wanted: &Range<usize>) -> Option<(Range<usize>, Seal)> {
    let RawSeal { word, value, start, end } = sealer()(wanted.start, wanted.end);
    // SAFETY: it is null, or an atomic that stays. Under loom there are no hooks.
    let word = unsafe { word.cast::<crate::sys::sync::atomic::AtomicU64>().as_ref() };
    if word.is_none() && value != 0 {
        // SAFETY: the hooks have given up, and that is their reason.
        unsafe { warn(ptr::with_exposed_provenance(value as usize)) };
    }
    Some((start..end, Seal { word: word?, value }))
}

/// Says once why the hooks are not used.
///
/// # Safety
///
/// `reason` is a C string.
unsafe fn warn(reason: *const c_char) {
    // Relaxed: it guards no data. The load keeps later requests from writing to it.
    static SAID: AtomicBool = AtomicBool::new(false);
    if !SAID.load(Relaxed) && !SAID.swap(true, Relaxed) {
        // SAFETY: by the contract.
        let reason = unsafe { CStr::from_ptr(reason) }.to_string_lossy();
        say!(Warn, "libpinhold_hooks.so is loaded, but not used: {reason}");
    }
}

/// The answer never changes, since hooks that are loaded later are of no use. There is no `Once`,
/// which a fork could leave locked: threads that race here all connect, to the same effect.
fn sealer() -> Sealer {
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // Acquire and Release: whoever asks for a seal comes after the listener was added.
    // SAFETY: it is null or the `Sealer` that is stored below.
    let found = unsafe { mem::transmute::<*mut c_void, Option<Sealer>>(FOUND.load(Acquire)) };
    found.unwrap_or_else(|| {
        let sealer = connect().unwrap_or(seal_nothing);
        FOUND.store(sealer as *mut c_void, Release);
        sealer
    })
}

extern "C" fn seal_nothing(_: usize, _: usize) -> RawSeal {
    RawSeal { word: ptr::null(), value: 0, start: 0, end: 0 }
}

extern "C" fn listen(start: usize, end: usize) {
    Tracker::report(start..end);
}

#[cold]
fn connect() -> Option<Sealer> {
    // SAFETY: a symbol of that name has that type, in every release.
    let connect: Option<Connect> =
        unsafe { mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, CONNECT.as_ptr())) };
    // SAFETY: as above, and the hooks are never unloaded.
    let count =
        unsafe { libc::dlsym(libc::RTLD_DEFAULT, REMAPS.as_ptr()).cast::<AtomicU64>().as_ref() };
    count.into_iter().for_each(remaps::include);
    // The hooks call `listen` for good, so the caller has made this library stay loaded.
    let connect = connect.filter(|_| Tracker::prepare());
    // SAFETY: it only clears this thread's last error, which the program must not take for its own.
    unsafe { libc::dlerror() };
    let mut reason = c"".as_ptr();
    let sealer = connect?(listen, &mut reason);
    match sealer {
        Some(_) => say!(Debug, "the hooks track malloc and mmap"),
        // SAFETY: it is a string that stays.
        None => unsafe { warn(reason) },
    }
    sealer
}
