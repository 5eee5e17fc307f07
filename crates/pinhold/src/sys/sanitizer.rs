//! ThreadSanitizer's interface, in a program that has it.
//!
//! It sees none of this library's locks and atomics, but it does see its calls to `malloc`, `memcpy`
//! and the like, and would take them for races. `libpinhold` compiles this file too.

use std::ffi::c_void;
use std::mem::transmute;

/// The address of a function that the process may lack, or null. The linker fills it in.
macro_rules! weak {
    ($name:literal) => {{
        #[allow(unused_mut, unused_assignments)]
        let mut address: *const c_void = std::ptr::null();
        // SAFETY: it only reads the symbol's entry in the global offset table, which is constant.
        #[allow(unused_unsafe)]
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!(
                concat!(".weak ", $name),
                concat!("mov {0}, qword ptr [rip + ", $name, "@GOTPCREL]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!(
                concat!(".weak ", $name),
                concat!("adrp {0}, :got:", $name),
                concat!("ldr {0}, [{0}, :got_lo12:", $name, "]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        address
    }};
}

fn call(function: *const c_void) {
    // SAFETY: it is null, or one of the sanitizer's functions that take no argument.
    if let Some(function) = unsafe { transmute::<*const c_void, Option<extern "C" fn()>>(function) }
    {
        function();
    }
}

/// Has the calling thread's accesses ignored until [`end_ignoring`]. The two nest.
pub(crate) fn begin_ignoring() {
    call(weak!("__tsan_ignore_thread_begin"));
}

pub(crate) fn end_ignoring() {
    call(weak!("__tsan_ignore_thread_end"));
}
