//! Who took a buffer from a checked pool, and when.

use std::ffi::CStr;
use std::time::Instant;

/// The thread is described at once, because it may have ended by the time that anyone asks.
#[derive(Clone, Copy)]
pub(super) struct Taker {
    pub(super) thread_id: u32,
    thread_name: [u8; 16],
    pub(super) time: Instant,
}

impl Taker {
    /// The calling thread, now.
    pub(super) fn current() -> Self {
        let mut name = [0u8; 16];
        // SAFETY: the buffer has the length that the call is told, and `gettid` has no arguments.
        let thread_id = unsafe {
            libc::pthread_getname_np(libc::pthread_self(), name.as_mut_ptr().cast(), name.len());
            libc::syscall(libc::SYS_gettid) as u32
        };
        Self { thread_id, thread_name: name, time: Instant::now() }
    }

    pub(super) fn thread_name(&self) -> String {
        let name = CStr::from_bytes_until_nul(&self.thread_name).unwrap_or_default();
        // The kernel may have cut the name inside a character.
        name.to_bytes().utf8_chunks().map(|chunk| chunk.valid()).collect()
    }
}
