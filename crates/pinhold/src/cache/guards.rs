//! The caller's memory together with a hold on its region.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::{Access, Hold, InFlight, Lent, Registrar};

/// Borrowed bytes that the device may read, with their key. It derefs to the bytes.
pub struct Source<'a, R: Registrar> {
    pub(super) hold: Hold<R>,
    pub(super) bytes: &'a [u8],
}

/// Borrowed bytes that the device may read and write, with their key. It derefs to the bytes.
pub struct Sink<'a, R: Registrar> {
    pub(super) hold: Hold<R>,
    pub(super) bytes: &'a mut [u8],
}

/// Memory with its key, for I/O that outlives any borrow. It derefs to the bytes.
pub struct Owned<T: OwnedBytes, R: Registrar> {
    pub(super) hold: Hold<R>,
    pub(super) memory: T,
}

macro_rules! guard {
    ([$($generics:tt)*] $type:ty, $name:literal, |$this:ident| $bytes:expr) => {
        impl<$($generics)* R: Registrar> $type {
            /// The key for the bytes. It stays valid while this lives, whatever the cache evicts.
            #[inline]
            pub fn key(&self) -> &R::Key {
                self.hold.key()
            }

            /// The hold on the region that the bytes lie in.
            #[inline]
            pub fn hold(&self) -> &Hold<R> {
                &self.hold
            }
        }

        impl<$($generics)* R: Registrar> Deref for $type {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                let $this = self;
                match $bytes {
                    [] => self.hold.empty_slice(),
                    bytes => bytes,
                }
            }
        }

        impl<$($generics)* R: Registrar> fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut guard = f.debug_struct($name);
                guard.field("start", &self.as_ptr()).field("len", &self.len()).finish()
            }
        }
    };
}

guard!([] Source<'_, R>, "Source", |this| this.bytes);
guard!([] Sink<'_, R>, "Sink", |this| &*this.bytes);
guard!([T: OwnedBytes,] Owned<T, R>, "Owned", |this| this.memory.as_ref());

impl<R: Registrar> Hold<R> {
    /// No bytes, at an address that the key is for. An empty slice's own may be anything.
    #[allow(clippy::mut_from_ref)] // It has no bytes to alias.
    fn empty_slice(&self) -> &mut [u8] {
        // SAFETY: any address but null will do for no bytes.
        unsafe { std::slice::from_raw_parts_mut(self.region().as_ptr().cast(), 0) }
    }
}

impl<R: Registrar> DerefMut for Sink<'_, R> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        if self.bytes.is_empty() { self.hold.empty_slice() } else { self.bytes }
    }
}

impl<T: OwnedBytes + AsMut<[u8]>, R: Registrar> DerefMut for Owned<T, R> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self.memory.as_mut() {
            [] => self.hold.empty_slice(),
            bytes => bytes,
        }
    }
}

// These make the borrow last until the drop, and not only until the guard's last use.
impl<R: Registrar> Drop for Source<'_, R> {
    #[inline(always)]
    fn drop(&mut self) {}
}

impl<R: Registrar> Drop for Sink<'_, R> {
    #[inline(always)]
    fn drop(&mut self) {}
}

impl<T: OwnedBytes, R: Registrar> Owned<T, R> {
    /// Lets go of the region, and gives the memory back.
    pub fn into_inner(self) -> T {
        self.memory
    }

    /// Keeps the memory and its region until the token is completed, even if its owner is dropped.
    pub fn in_flight(self) -> (Lent<Self>, InFlight)
    where
        T: Send + Sync + 'static,
    {
        InFlight::new(self)
    }
}

/// Owners whose bytes stay where they are when the owner moves: `Vec<u8>` and `Box<[u8]>`, which
/// the device may also write, and `Arc<[u8]>` and `bytes::Bytes`, which it may only read.
///
/// It is sealed. For other owners, see [`Domain::register`](crate::Domain::register).
pub trait OwnedBytes: AsRef<[u8]> + sealed::Sealed {}

pub(super) mod sealed {
    pub trait Sealed {
        #[doc(hidden)]
        const ACCESS: crate::Access;
    }
}

macro_rules! owned_bytes {
    ($type:ty, $access:ident) => {
        impl OwnedBytes for $type {}

        impl sealed::Sealed for $type {
            const ACCESS: Access = Access::$access;
        }
    };
}

owned_bytes!(Vec<u8>, LOCAL_WRITE);
owned_bytes!(Box<[u8]>, LOCAL_WRITE);
owned_bytes!(std::sync::Arc<[u8]>, LOCAL_READ);
#[cfg(feature = "bytes")]
owned_bytes!(bytes::Bytes, LOCAL_READ);
