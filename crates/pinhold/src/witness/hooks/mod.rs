//! Finding the hooks library, which tracks `malloc` and `mmap` for every copy of pinhold.

mod interface;

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{mem, ptr};

use super::seal::Seal;
use super::tracker::Tracker;
use crate::memory::remaps;
use crate::runtime::callback::say;
use crate::runtime::fork::PerProcess;
use interface::{CONNECT, Connect, REMAPS, RawSeal, Sealer};

/// It never changes, since hooks that are loaded later are of no use. Threads that race for it all
/// connect, to the same effect.
static SEALER: PerProcess<Option<Sealer>> = PerProcess::with(connect);

/// A range that the hooks track and that has all of `wanted`, and a seal on it.
pub(super) fn seal(wanted: &Range<usize>) -> Option<(Range<usize>, Seal)> {
    let RawSeal { word, value, start, end } = (*SEALER.get_or_inherit())?(wanted.start, wanted.end);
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
