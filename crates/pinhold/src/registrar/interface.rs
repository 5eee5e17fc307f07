//! The trait that every registrar implements.

use std::io;
use std::marker::PhantomData;
use std::ptr::NonNull;

use super::access::Access;
use super::limits::Limits;

/// Pins memory and makes it known to a device.
///
/// A domain calls these methods on slow paths only, from any thread that its [`Limits`] allow, and
/// holds no lock that a hit or a free needs. It turns a panic into an error. A registrar may
/// allocate and free memory, and drop any of the library's objects. If it asks for memory of a
/// budget that is waiting for it, directly or through another registrar or thread, it gets an
/// error.
pub trait Registrar: Send + Sync + 'static {
    /// What the device needs to be told in order to use a region.
    type Key: Send + Sync + 'static;

    /// Registers `len` bytes at `start`, which need not be aligned. `len` is never 0.
    ///
    /// An error of the kind [`OutOfMemory`](io::ErrorKind::OutOfMemory),
    /// [`QuotaExceeded`](io::ErrorKind::QuotaExceeded),
    /// [`StorageFull`](io::ErrorKind::StorageFull) or [`WouldBlock`](io::ErrorKind::WouldBlock)
    /// means that there is no room: the domain gives up idle regions and tries again. After an
    /// error or a panic, nothing may be left registered.
    ///
    /// # Safety
    ///
    /// The range is mapped, and whoever owns it allows `access` until the key is deregistered.
    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<Self::Key>;

    /// Ends a registration. The range may have been unmapped, or mapped and registered again.
    ///
    /// After an error or a panic the region stays charged to the budget, and memory that pinhold
    /// owns is never used again.
    ///
    /// # Safety
    ///
    /// `key` came from this registrar's `register` for the same `start` and `len`.
    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: Self::Key) -> io::Result<()>;

    /// A short name for messages.
    fn name(&self) -> &str {
        "the registrar"
    }

    /// What this registrar can take. A domain asks once, when it is built.
    fn limits(&self) -> Limits {
        Limits::default()
    }

    /// The bytes that a region at the address `start` costs against the budget: by default, the
    /// pages that it touches. A domain may ask about a page-aligned range that is not mapped yet.
    fn cost(&self, start: usize, len: usize) -> usize {
        crate::sys::page_span(start, len).len()
    }
}

/// Marks a type that reads untyped keys as `R::Key`. It is invariant, because a subtype of `R` may
/// have another key. This must not compile:
///
/// ```compile_fail
/// # use std::{io, ptr::NonNull};
/// # use pinhold::{Access, Hold, Registrar};
/// struct Of<K>(K);
///
/// impl<K: Copy + Send + Sync + 'static> Registrar for Of<K> {
///     type Key = K;
/// #   unsafe fn register(&self, _: NonNull<u8>, _: usize, _: Access) -> io::Result<K> { Ok(self.0) }
/// #   unsafe fn deregister(&self, _: NonNull<u8>, _: usize, _: K) -> io::Result<()> { Ok(()) }
/// }
///
/// fn widen(hold: Hold<Of<fn(&u8)>>) -> Hold<Of<fn(&'static u8)>> { hold }
/// ```
pub(crate) type Typed<R> = PhantomData<fn(R) -> R>;
