//! Each thread's last error.
//!
//! The error is kept under a POSIX key, because Rust's thread-locals end too early: before `atexit`
//! handlers, the destructors of static objects and those of other keys, all of which may call the
//! library.

use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// One block from `calloc`, so that the key's destructor is `free`, which outlives any `dlclose`.
struct Last {
    /// The message ends in a NUL. A longer message, which only a very long path makes, is cut.
    message: [u8; 2048],
    errno: c_int,
}

const NO_KEY: libc::pthread_key_t = !0;
/// A forked child could find a `OnceLock` locked. Acquire and AcqRel publish the new key.
static KEY: AtomicU32 = AtomicU32::new(NO_KEY);

/// The POSIX key, or `None` if the process has used up its keys.
fn key() -> Option<libc::pthread_key_t> {
    let mut key = KEY.load(Acquire);
    // SAFETY: `key` is valid for writing, and no thread has a value for one that lost the race.
    unsafe {
        if key == NO_KEY {
            (libc::pthread_key_create(&mut key, Some(libc::free)) == 0).then_some(())?;
            if let Err(first) = KEY.compare_exchange(NO_KEY, key, AcqRel, Acquire) {
                libc::pthread_key_delete(std::mem::replace(&mut key, first));
            }
        }
    }
    Some(key)
}

/// This thread's record, if the thread has failed before.
fn last() -> Option<*mut Last> {
    // SAFETY: the key is never deleted.
    let last = unsafe { libc::pthread_getspecific(key()?) };
    (!last.is_null()).then_some(last.cast())
}

pub(crate) fn record(message: &dyn Display, errno: c_int) {
    let first = || {
        let key = key()?;
        // SAFETY: the key is never deleted, a zeroed `Last` is valid, and a refused block is ours.
        unsafe {
            let new = libc::calloc(1, size_of::<Last>());
            if new.is_null() || libc::pthread_setspecific(key, new) != 0 {
                libc::free(new);
                return None;
            }
            Some(new.cast())
        }
    };
    let Some(last) = last().or_else(first) else { return };
    // SAFETY: only this thread reaches the record, and formatting calls no function of the
    // header's.
    let last = unsafe { &mut *last };
    let [room @ .., _] = &mut last.message;
    // If the message does not fit, the array's last byte, which stays 0, ends it.
    _ = write!(&mut room[..], "{message}\0");
    last.errno = errno;
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn pinhold_last_error() -> *const c_char {
    // SAFETY: only this thread reaches the record, and `record` has filled it.
    last().map_or(c"".as_ptr(), |last| unsafe { (*last).message.as_ptr().cast() })
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_last_errno() -> c_int {
    // SAFETY: only this thread reaches the record.
    last().map_or(0, |last| unsafe { (*last).errno })
}
