//! A hold on a region, as callers see it.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;

use super::in_flight::{InFlight, Lent};
use super::share::RawHold;
use crate::registrar::Typed;
use crate::witness::Uncached;
use crate::{Access, Registrar};

/// Keeps one region registered, and gives its key. It can be sent to another thread.
///
/// It does not keep the caller's memory allocated, nor a pool buffer from being used again.
pub struct Hold<R: Registrar> {
    pub(super) held: RawHold,
    _registrar: Typed<R>,
}

impl<R: Registrar> Hold<R> {
    /// # Safety
    ///
    /// The region belongs to a domain whose registrar is an `R`.
    #[inline(always)]
    pub(crate) unsafe fn new(held: RawHold) -> Self {
        Self { held, _registrar: PhantomData }
    }

    /// The region's key.
    #[inline]
    pub fn key(&self) -> &R::Key {
        // SAFETY: `self` keeps the region, and `new`'s caller vouched for the type.
        unsafe { self.held.key() }
    }

    /// The whole region, which may be larger than what was asked for.
    pub fn region(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.held.first_byte(), self.held.range().len())
    }

    /// What the device may do with the region.
    pub fn access(&self) -> Access {
        self.held.access()
    }

    /// What the whole region costs against the budget. An adopted region costs nothing.
    pub fn cost(&self) -> usize {
        self.held.cost()
    }

    /// Why a cache registered the region for this one use, if it did.
    pub fn uncached(&self) -> Option<Uncached> {
        self.held.uncached()
    }

    /// Keeps the region registered until the token is completed, even if its owner is dropped. To
    /// keep the memory too, give both to [`InFlight::new`].
    pub fn in_flight(self) -> (Lent<Self>, InFlight) {
        InFlight::new(self)
    }
}

impl<R: Registrar> fmt::Debug for Hold<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut hold = f.debug_struct("Hold");
        hold.field("region", &self.region()).field("access", &self.access()).finish()
    }
}
