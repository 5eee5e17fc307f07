//! An asymmetric fence: free for the hot side, a system call for the rare side.
//!
//! A [`light`] on one thread and a [`heavy`] on another order memory as two sequentially
//! consistent fences would, provided that [`is_asymmetric`]. Where it is not, the hot side must
//! use [`full`].

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::callback::say;
use crate::sys::sync::atomic::fence;

const UNKNOWN: u8 = 0;
const OFFERED: u8 = 1;
const REFUSED: u8 = 2;
const WITHDRAWN: u8 = 3;

// A forked child inherits the kernel's registration along with this.
static MEMBARRIER: AtomicU8 = AtomicU8::new(UNKNOWN);

#[cfg(loom)]
fn membarrier(_: libc::c_int) -> bool {
    super::model::interrupt_all();
    true
}

#[cfg(not(loom))]
fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Whether a hot path may start to rely on [`light`]. A path that has started may always go on.
pub(crate) fn is_asymmetric() -> bool {
    if cfg!(loom) {
        return true;
    }
    // Relaxed: the load at the end decides.
    if MEMBARRIER.load(Relaxed) == UNKNOWN {
        let works = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
            && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
        let answer = if works { OFFERED } else { REFUSED };
        let set = MEMBARRIER.compare_exchange(UNKNOWN, answer, Release, Relaxed);
        if set.is_ok() && !works {
            say!(
                Info,
                "gets and hits are slower without membarrier. Allow it, on Linux 4.14 or later."
            );
        }
    }
    // Acquire and Release: a thread that reads `OFFERED` comes after the registration.
    MEMBARRIER.load(Acquire) == OFFERED
}

/// The hot side's half.
#[inline(always)]
pub(crate) fn light() {
    #[cfg(loom)]
    super::model::light();
    // SeqCst: the compiler keeps the order of a store and a load. `heavy` makes the processor keep it.
    std::sync::atomic::compiler_fence(SeqCst);
}

/// An ordinary sequentially consistent fence, which pairs with itself and with [`heavy`].
#[inline]
pub(crate) fn full() {
    fence(SeqCst);
}

/// The rare side's half.
pub(crate) fn heavy() {
    full();
    // Relaxed: `REFUSED` is final, and publishes nothing.
    if !is_asymmetric() && MEMBARRIER.load(Relaxed) == REFUSED {
        return;
    }
    if !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        // A seccomp filter came after hot paths began to rely on the call. All that it does is to
        // flush other processors' pending stores, which they do by themselves within microseconds.
        // Relaxed: an exchange keeps the word's release sequence, and publishes nothing new.
        if MEMBARRIER.swap(WITHDRAWN, Relaxed) != WITHDRAWN {
            say!(Warn, "membarrier is now refused, which slows eviction. Allow it in the filter.");
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    full();
}
