//! What `libpinhold_hooks.so` and the copies of pinhold in a process share. Both compile this file.
//!
//! They may be of different releases, so nothing here ever changes. A new interface gets a new
//! symbol, and the hooks go on exporting the old ones.

use std::ffi::{CStr, c_char};

/// The name of the hooks' [`Connect`].
pub(crate) const CONNECT: &CStr = c"pinhold_hooks_connect_v1";

/// The name of an `AtomicU64` that changes before each call that may move sealed memory to another
/// address. Older hooks lack it.
pub(crate) const REMAPS: &CStr = c"pinhold_hooks_remaps_v1";

/// Makes the hooks call a listener from now on, and returns the way to ask for seals. If the hooks
/// cannot be relied on, it returns null and sets the reason, which stays valid for good. Connecting
/// one listener again changes nothing.
pub(crate) type Connect = extern "C" fn(Listener, reason: &mut *const c_char) -> Option<Sealer>;

/// The hooks call a listener with a range after they broke its seal. It runs inside `free` and
/// `munmap`, so it must not allocate, lock, map or unmap.
pub(crate) type Listener = extern "C" fn(start: usize, end: usize);

/// Seals the memory from `start` to `end`, if the hooks track all of it.
pub(crate) type Sealer = extern "C" fn(start: usize, end: usize) -> RawSeal;

#[repr(C)]
pub(crate) struct RawSeal {
    /// An atomic that is never unmapped, or null if the memory is not tracked. While an acquiring
    /// load of it gives `value`, the memory has the pages that it had. It has no value twice.
    pub(crate) word: *const u64,
    /// Without a word it is 0 or, if the hooks have given up since `Connect`, the reason's address.
    pub(crate) value: u64,
    /// The most that may be registered under the seal.
    pub(crate) start: usize,
    pub(crate) end: usize,
}
