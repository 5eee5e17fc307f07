//! Whether every call comes to us first.
//!
//! The dynamic linker binds a name to the first object that defines it, in the order of loading.
//! If we came after the C library, or after another allocator, that one is called instead.

use std::ffi::CStr;

use crate::next::NAMES;
use crate::objects::Object;
use crate::tracking;

/// Those of our functions that are not in `NAMES`.
const ALIASES: [&CStr; 7] = [
    c"dlsym",
    c"cfree",
    c"free_sized",
    c"free_aligned_sized",
    c"reallocarray",
    c"mmap64",
    c"process_madvise",
];

/// Gives tracking up if some calls would not pass through us.
pub(crate) fn check() {
    let found = Object::first_to_define(NAMES.iter().copied().chain(ALIASES));
    if let Some((holder, function)) = found {
        tracking::give_up(format_args!(
            "{:?} has its own {function:?} and was loaded first, so the hooks miss calls. Put them \
             first in LD_PRELOAD, or link them before any allocator.",
            holder.title()
        ));
    }
}
