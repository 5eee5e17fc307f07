//! The hot paths' thread-local at a fixed distance from the thread pointer, for `libpinhold`.
//!
//! In a shared library on x86-64, `thread_local!` calls `__tls_get_addr` at each use, which doubles
//! the cost of a hit. This takes one more load instead. The price is that the library's
//! thread-locals must fit the room that glibc keeps for libraries loaded with `dlopen`, so only a
//! build with `--cfg initial_exec` does it.

use std::arch::{asm, global_asm};

global_asm!(
    ".pushsection .tbss.pinhold_current_thread,\"awT\",@nobits",
    ".globl pinhold_current_thread",
    ".hidden pinhold_current_thread",
    ".type pinhold_current_thread,@tls_object",
    ".size pinhold_current_thread,8",
    ".balign 8",
    "pinhold_current_thread: .zero 8",
    ".popsection",
);

/// The distance of the variable from the thread pointer.
#[inline(always)]
fn distance() -> usize {
    let distance;
    // SAFETY: it reads a word that the loader wrote once.
    unsafe {
        asm!(
            "mov {0}, qword ptr [rip + pinhold_current_thread@GOTTPOFF]",
            out(reg) distance,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    distance
}

#[inline(always)]
pub(super) fn load<const WHICH: usize>() -> u32 {
    const { assert!(WHICH < 2) };
    let number: u64;
    // SAFETY: it reads half of the calling thread's copy of the variable, and clears the upper half
    // of the register.
    unsafe {
        asm!(
            "mov {0:e}, dword ptr fs:[{1} + {2}]",
            lateout(reg) number,
            in(reg) distance(),
            const WHICH * 4,
            options(pure, readonly, nostack, preserves_flags),
        );
        std::hint::assert_unchecked(number <= u32::MAX.into());
    }
    number as u32
}

pub(super) fn store([low, high]: [u32; 2]) {
    // SAFETY: it writes the calling thread's copy of the variable.
    unsafe {
        asm!(
            "mov qword ptr fs:[{0}], {1}",
            in(reg) distance(),
            in(reg) u64::from(high) << 32 | u64::from(low),
            options(nostack, preserves_flags),
        );
    }
}
