//! Telling ThreadSanitizer what the library's calls order, in a program that has it.
//!
//! The sanitizer sees none of the library's own synchronisation. So it is told to ignore all that
//! happens inside a call, and is told of each handoff separately: of a buffer, an arena's bytes, a
//! key, and a registrar's regions. Other calls order nothing, so the program's own races are still
//! found.

#[path = "../../pinhold/src/sys/sanitizer.rs"]
#[macro_use]
mod sanitizer;

use std::ffi::c_void;
use std::hash::{DefaultHasher, Hasher};
use std::mem::transmute;

use sanitizer::{begin_ignoring, end_ignoring};

#[inline(always)]
pub(crate) fn is_watched() -> bool {
    !weak!("__tsan_acquire").is_null()
}

fn call_on(function: *const c_void, object: *const u8) {
    type OnObject = Option<extern "C" fn(*const u8)>;
    // SAFETY: it is null, or one of the sanitizer's functions that only take note of an address.
    if let Some(function) = unsafe { transmute::<*const c_void, OnObject>(function) } {
        function(object);
    }
}

/// What this thread has done comes before every later [`acquire`] of that address.
fn release(object: *const u8) {
    call_on(weak!("__tsan_release"), object);
}

fn acquire(object: *const u8) {
    call_on(weak!("__tsan_acquire"), object);
}

/// Addresses for the sanitizer to hang its clocks on. They are never read or written.
#[repr(align(8))]
struct Clocks<const N: usize>([u64; N]);

// They are `mut` so that they lie in writable memory, each at an address of its own.
static mut ONE_EACH: Clocks<2> = Clocks([0; _]);
static mut PAGES: Clocks<1024> = Clocks([0; _]);
static mut KEYS: Clocks<256> = Clocks([0; _]);

fn clock<const N: usize>(clocks: *const Clocks<N>, index: usize) -> *const u8 {
    clocks.cast::<u64>().wrapping_add(index % N).cast()
}

/// Something that threads hand to each other through the library.
#[derive(Clone, Copy)]
pub(crate) enum Handoff<'a> {
    Nothing,
    /// All that threads did before their calls. A region's end comes after all of it.
    Calls,
    /// All that registrars did, and what came before the making of objects. Every call's end comes
    /// after all of it.
    Regions,
    Buffer(*const u8),
    /// An offset in an arena, and a length.
    Bytes(usize, usize),
    Key(&'a [u8]),
    AllKeys,
}

impl Handoff<'_> {
    #[cold]
    #[inline(never)]
    fn each_clock(self, mut visit: impl FnMut(*const u8)) {
        match self {
            Self::Nothing => {}
            Self::Calls => visit(clock(&raw const ONE_EACH, 0)),
            Self::Regions => visit(clock(&raw const ONE_EACH, 1)),
            Self::Buffer(start) => visit(start),
            Self::Bytes(offset, len) => {
                let pages = (offset >> 12..=(offset + len.max(1) - 1) >> 12).take(1024);
                pages.for_each(|page| visit(clock(&raw const PAGES, page)));
            }
            Self::Key(key) => {
                let mut hasher = DefaultHasher::new();
                hasher.write(key);
                visit(clock(&raw const KEYS, hasher.finish() as usize));
            }
            Self::AllKeys => (0..256).for_each(|index| visit(clock(&raw const KEYS, index))),
        }
    }

    /// Call this before the step that lets other threads have the thing.
    #[inline(always)]
    pub(crate) fn release(self) {
        if is_watched() {
            self.each_clock(release);
        }
    }

    /// Call this after the step that got the thing.
    #[inline(always)]
    pub(crate) fn acquire(self) {
        if is_watched() {
            self.each_clock(acquire);
        }
    }

    /// Runs a step that both reads and changes the thing.
    #[inline(always)]
    pub(crate) fn change<T>(self, step: impl FnOnce() -> T) -> T {
        self.release();
        let result = step();
        self.acquire();
        result
    }
}

/// Runs the body of one of the library's functions, which does not unwind.
#[inline(always)]
pub(crate) fn in_library<T>(body: impl FnOnce() -> T) -> T {
    if is_watched() {
        begin_ignoring();
        Handoff::Calls.release();
    }
    let result = body();
    if is_watched() {
        Handoff::Regions.acquire();
        end_ignoring();
    }
    result
}

/// Runs a function of the program's, from inside the library.
pub(crate) fn in_program<T>(function: impl FnOnce() -> T) -> T {
    end_ignoring();
    let result = function();
    begin_ignoring();
    result
}

/// Runs a registrar's callback, which comes after `earlier` and after earlier callbacks.
pub(crate) fn in_registrar<T>(earlier: Handoff<'_>, callback: impl FnOnce() -> T) -> T {
    earlier.acquire();
    Handoff::Regions.acquire();
    let result = in_program(callback);
    Handoff::Regions.release();
    result
}
