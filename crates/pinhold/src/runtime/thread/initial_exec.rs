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

pub(super) struct ThreadWord;

impl ThreadWord {
    #[inline(always)]
    pub(super) fn get(&self) -> [u32; 2] {
        let word: u64;
        // SAFETY: it reads the calling thread's copy of the variable above.
        unsafe {
            asm!(
                "mov {0}, qword ptr [rip + pinhold_current_thread@GOTTPOFF]",
                "mov {0}, qword ptr fs:[{0}]",
                out(reg) word,
                options(pure, readonly, nostack, preserves_flags),
            );
        }
        [word as u32, (word >> 32) as u32]
    }

    pub(super) fn set(&self, [low, high]: [u32; 2]) {
        // SAFETY: it writes the calling thread's copy of the variable above.
        unsafe {
            asm!(
                "mov {0}, qword ptr [rip + pinhold_current_thread@GOTTPOFF]",
                "mov qword ptr fs:[{0}], {1}",
                out(reg) _,
                in(reg) u64::from(high) << 32 | u64::from(low),
                options(nostack, preserves_flags),
            );
        }
    }
}
