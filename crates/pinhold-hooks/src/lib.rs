//! `libpinhold_hooks.so` stands in front of the C library's `malloc` and `mmap` families, passes
//! every call on, and tells each copy of pinhold in the process when memory loses its pages.
//!
//! It tracks two things: heap blocks of 4 KiB and more, and private anonymous mappings that were
//! made through it. What glibc maps for itself, such as thread stacks, is never seen and so never
//! tracked. Nothing here allocates.

// The exported functions have the contracts of the C library's.
#![allow(clippy::missing_safety_doc)]

#[path = "../../pinhold/src/witness/ranges.rs"]
#[allow(dead_code)] // Our tables are statics.
mod ranges;
#[path = "../../pinhold/src/witness/seal.rs"]
mod seal;

#[path = "../../pinhold/src/witness/hooks/interface.rs"]
#[allow(dead_code)] // The other side looks the name up.
mod interface;

mod listeners;
mod next;
mod objects;
mod table;
mod tracking;

mod heap;
mod lookups;
mod mappings;
mod order;

use std::ffi::c_char;
use std::ptr;

use interface::{Connect, Listener, RawSeal, Sealer};

#[unsafe(no_mangle)]
extern "C" fn pinhold_hooks_connect_v1(
    listener: Listener,
    reason: &mut *const c_char,
) -> Option<Sealer> {
    order::check();
    let refusal = tracking::why_given_up().or_else(|| {
        (!listeners::add(listener)).then_some(c"the process has too many copies of pinhold.")
    });
    match refusal {
        Some(refusal) => *reason = refusal.as_ptr(),
        None => return Some(seal),
    }
    None
}

const _: Connect = pinhold_hooks_connect_v1;

extern "C" fn seal(start: usize, end: usize) -> RawSeal {
    match tracking::seal(&(start..end)) {
        Some((range, seal)) => RawSeal {
            word: seal.word.as_ptr(),
            value: seal.value,
            start: range.start,
            end: range.end,
        },
        None => {
            let reason = tracking::why_given_up().map_or(0, |it| it.as_ptr().expose_provenance());
            RawSeal { word: ptr::null(), value: reason as u64, start: 0, end: 0 }
        }
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        // Before the program has threads, if no call has done it yet.
        next::find_all();
        let _ = (next::first_free(), next::first_realloc());
        // SAFETY: the handler only changes atomics and wakes threads.
        unsafe { libc::pthread_atfork(None, None, Some(tracking::in_forked_child)) };
    }
    on_load
};
