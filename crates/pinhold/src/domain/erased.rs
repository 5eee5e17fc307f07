//! A registrar without its type, so that everything above it is compiled once.

use std::any::Any;
use std::io;
use std::ptr::NonNull;

use crate::{Access, Registrar};

pub(crate) type ErasedKey = Box<dyn Any + Send + Sync>;

pub(super) trait AnyRegistrar: Any + Send + Sync {
    /// # Safety
    ///
    /// As for [`Registrar::register`].
    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<ErasedKey>;

    /// # Safety
    ///
    /// As for [`Registrar::deregister`].
    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: ErasedKey) -> io::Result<()>;

    fn cost(&self, start: usize, len: usize) -> usize;
}

impl<R: Registrar> AnyRegistrar for R {
    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<ErasedKey> {
        // SAFETY: the caller keeps the same contract.
        let key = unsafe { Registrar::register(self, start, len, access) }?;
        Ok(Box::new(key))
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: ErasedKey) -> io::Result<()> {
        let key = key.downcast::<R::Key>().expect("the key came from `register`");
        // SAFETY: the caller keeps the same contract.
        unsafe { Registrar::deregister(self, start, len, *key) }
    }

    fn cost(&self, start: usize, len: usize) -> usize {
        Registrar::cost(self, start, len)
    }
}
