//! A buffer's name in eight bytes, which is all that the pool stores for it.

use std::ptr::{self, NonNull};

use crate::domain::Region;

/// Buffers start at multiples of this many bytes, and a `Region` has the same alignment.
pub(super) const GRAIN: usize = 64;
const OFFSET_BITS: u32 = 22;
/// No buffer starts further into its slab than this.
pub(super) const MAX_OFFSET: usize = GRAIN << OFFSET_BITS;

/// The address of a slab's region in 42 bits, and an offset into the slab in 22.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BufferId(pub(super) u64);

impl BufferId {
    pub(super) fn new(region: &'static Region, offset: usize) -> Self {
        let address = ptr::from_ref(region).expose_provenance();
        assert!(address >> 48 == 0 && offset < MAX_OFFSET && offset.is_multiple_of(GRAIN));
        Self((((address / GRAIN) << OFFSET_BITS) | (offset / GRAIN)) as u64)
    }

    /// The address of the slab's region, which identifies the slab.
    #[inline(always)]
    pub(super) fn slab(self) -> usize {
        (self.0 >> OFFSET_BITS) as usize * GRAIN
    }

    #[inline(always)]
    pub(super) fn offset(self) -> usize {
        (self.0 % (1 << OFFSET_BITS)) as usize * GRAIN
    }

    /// The buffer's position in a slab whose buffers have `size` bytes.
    pub(super) fn index(self, size: usize) -> usize {
        self.offset() / size.max(1)
    }

    #[inline(always)]
    pub(super) fn region(self) -> &'static Region {
        // SAFETY: the pool follows only ids that `new` made, and regions are never freed.
        unsafe { &*ptr::with_exposed_provenance(self.slab()) }
    }

    /// The buffer's first byte, as long as its slab exists.
    #[inline(always)]
    pub(super) fn start(self) -> NonNull<u8> {
        // SAFETY: a region that was ever used starts at a mapped address, which is not null, and
        // is far enough from the end of the address space.
        unsafe { NonNull::new_unchecked(self.region().start().wrapping_add(self.offset())) }
    }
}
