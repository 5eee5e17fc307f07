//! Regions, as they lie in memory.
//!
//! Regions are type-stable memory: never freed, only used again, so any pointer to one may be read
//! at any time. What is read counts only once the region is kept, because then it cannot change.

use std::alloc::{Layout, handle_alloc_error};
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::{ptr, slice};

use super::device::{Device, Pinned};
use super::erased::ErasedKey;
use crate::memory::hazard::{FIRST_OWN_FLAG, Life};
use crate::memory::placement::huge_pages;
use crate::sys::map::Mapping;
use crate::sys::sync::atomic;
use crate::witness::{Seal, Uncached, Witness};
use crate::{Access, Result};

/// The region's witness has no seal, so a hit must ask the kernel or a driver.
pub(super) const SLOW: u64 = FIRST_OWN_FLAG;
/// The region is an entry with remote access, so it serves only requests for its very rights.
pub(super) const STRICT: u64 = FIRST_OWN_FLAG << 1;
/// The region also serves only requests for its very range.
pub(super) const EXACT: u64 = FIRST_OWN_FLAG << 2;
const ACCESS_SHIFT: u32 = 8;

/// `access` as it stands among the flags of a region's [`Life`].
#[inline]
pub(super) const fn access_flags(access: Access) -> u64 {
    (access.0 as u64) << ACCESS_SHIFT
}

pub(super) const ALL_RIGHTS: u64 = access_flags(Access(u8::MAX));

/// All that a hit reads, in one cache line. Its address is below 2^48, as `mmap`'s are.
///
/// Every field but `life` is Relaxed: it is written before `Life::open` publishes it, and is
/// trusted only after `life` was acquired.
#[repr(C, align(64))]
pub(crate) struct Region {
    pub(super) life: Life,
    start: AtomicPtr<u8>,
    end: AtomicUsize,
    /// The number of its domain or, if it has a witness, a number that its owner chose.
    scope: AtomicU64,
    /// Its seal. A region without one points at its own `seal_value`, which always agrees.
    seal_word: AtomicPtr<atomic::AtomicU64>,
    seal_value: atomic::AtomicU64,
    key: KeyCell,
}

/// The rest of a region.
pub(super) struct Body {
    pub(super) device: Arc<Device>,
    pub(super) pinned: Pinned,
    /// A number that means something to the region's owner.
    pub(super) tag: usize,
    pub(super) witness: Option<Witness>,
    /// It serves only requests for its very range.
    pub(super) is_exact: bool,
    /// Why it is in no table, if it was made for one use.
    pub(super) uncached: OnceLock<Uncached>,
    /// Its place in its owner's CLOCK, if the owner has one.
    pub(super) place: AtomicU64,
}

/// A small key moves here for the region's life, which saves a hit a cache miss. Its box is left
/// untouched until the key moves back. For a larger key, the cell has the key's address.
#[repr(transparent)]
struct KeyCell(UnsafeCell<MaybeUninit<[u64; 2]>>);

// SAFETY: it is written only while nobody can keep the region, and keys are `Sync`.
unsafe impl Sync for KeyCell {}

impl KeyCell {
    const fn fits(size: usize, align: usize) -> bool {
        size <= size_of::<Self>() && align <= align_of::<Self>()
    }

    /// The address of the key in `boxed`, and its size if it fits.
    fn parts(boxed: &mut ErasedKey) -> (*mut u8, Option<usize>) {
        let (size, align) = (size_of_val(&**boxed), align_of_val(&**boxed));
        (ptr::from_mut(&mut **boxed).cast(), Self::fits(size, align).then_some(size))
    }

    /// # Safety
    ///
    /// Nobody else uses the cell, and `boxed` is neither used nor dropped before `move_back`.
    unsafe fn move_in(&self, boxed: &mut ErasedKey) {
        // SAFETY: the cell has room for the key or for a pointer, and is the caller's.
        unsafe {
            match Self::parts(boxed) {
                (key, Some(size)) => key.copy_to_nonoverlapping(self.0.get().cast(), size),
                (key, None) => self.0.get().cast::<*mut u8>().write(key),
            }
        }
    }

    /// # Safety
    ///
    /// Nobody else uses the cell, and `boxed` is what `move_in` got.
    unsafe fn move_back(&self, boxed: &mut ErasedKey) {
        if let (key, Some(size)) = Self::parts(boxed) {
            // SAFETY: the cell has this key, with whatever its users have changed inside it.
            unsafe { key.copy_from_nonoverlapping(self.0.get().cast(), size) };
        }
    }
}

const PER_SHEET: usize = 56;

/// Regions with the pointers to their bodies, for which their own lines have no room.
#[repr(C, align(4096))]
struct Sheet {
    regions: [Region; PER_SHEET],
    bodies: [AtomicPtr<Body>; PER_SHEET],
}

const _: () = assert!(cfg!(loom) || size_of::<Region>() == 64 && size_of::<Sheet>() == 4096);

/// Maps more regions. Once there are many, further ones lie in huge pages, so that a hit on any of
/// them is less likely to wait for the page tables.
fn add_sheets(addresses: &mut Vec<usize>) {
    /// The bytes of all sheets so far. Relaxed: it only chooses the size of pages.
    static MAPPED: AtomicUsize = AtomicUsize::new(0);
    let (small, huge) = (Layout::new::<[Sheet; 16]>(), huge_pages());
    let pages = (huge.transparent && MAPPED.load(Relaxed) >= huge.size)
        .then(|| Mapping::transparent_huge(huge.size, huge.size).ok())
        .flatten()
        .or_else(|| Mapping::anonymous(small.size()).ok())
        .unwrap_or_else(|| handle_alloc_error(small));
    // SAFETY: the mapping is leaked, and zeroes are sheets. `body_pointer` needs it exposed.
    let sheets: &[Sheet] = unsafe {
        let first = ptr::with_exposed_provenance(pages.start().expose_provenance().get());
        slice::from_raw_parts(first, pages.len() / size_of::<Sheet>())
    };
    MAPPED.fetch_add(pages.len(), Relaxed);
    std::mem::forget(pages);
    let regions = sheets.iter().flat_map(|sheet| &sheet.regions);
    addresses.extend(regions.rev().map(|region| ptr::from_ref(region).addr()));
}

impl Region {
    fn body_pointer(&self) -> &AtomicPtr<Body> {
        let address = ptr::from_ref(self).addr();
        let offset = address % align_of::<Sheet>();
        // SAFETY: every region lies in a sheet, which is aligned to its size and never freed.
        let sheet = unsafe { &*ptr::with_exposed_provenance::<Sheet>(address - offset) };
        &sheet.bodies[offset / size_of::<Self>()]
    }

    /// Starts a region's life, with one share that the caller must own.
    pub(super) fn begin(body: Body, scope: u64) -> &'static Self {
        // SAFETY: spares are addresses from `add_sheets`, which has exposed and leaked them.
        let region: &Self =
            unsafe { &*ptr::with_exposed_provenance(body.device.spares.take(add_sheets)) };
        let Pinned { start, len, access, .. } = body.pinned;
        let (mut flags, seal) = match body.witness.as_ref() {
            Some(&Witness::Tracked(seal)) => (0, seal),
            witness => (witness.map_or(0, |_| SLOW), Seal { word: &region.seal_value, value: 0 }),
        };
        if body.witness.is_some() && access.is_remote() {
            flags |= if body.is_exact { STRICT | EXACT } else { STRICT };
        }
        region.start.store(start.as_ptr(), Relaxed);
        region.end.store(start.addr().get() + len, Relaxed);
        region.scope.store(scope, Relaxed);
        region.seal_word.store(ptr::from_ref(seal.word).cast_mut(), Relaxed);
        region.seal_value.store(seal.value, Relaxed);
        let body = Box::into_raw(Box::new(body));
        // SAFETY: the region was spare, and only `end` touches the boxed key again.
        unsafe { region.key.move_in(&mut (*body).pinned.key) };
        region.body_pointer().store(body, Relaxed);
        region.life.begin(flags | access_flags(access));
        region
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> *mut u8 {
        self.start.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn range(&self) -> Range<usize> {
        self.start().addr()..self.end.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn covers(&self, range: &Range<usize>) -> bool {
        // One load after the other, so that a hit from C has the registers that it needs.
        self.start().addr() <= range.start && range.end <= self.end.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn is_at(&self, range: &Range<usize>) -> bool {
        self.start().addr() == range.start && range.end == self.end.load(Relaxed)
    }

    pub(crate) fn overlaps(&self, range: &Range<usize>) -> bool {
        crate::memory::overlap(&self.range(), range)
    }

    #[inline(always)]
    pub(crate) fn scope(&self) -> u64 {
        self.scope.load(Relaxed)
    }

    pub(crate) fn access(&self) -> Access {
        Access((self.life.load() >> ACCESS_SHIFT) as u8)
    }

    /// # Safety
    ///
    /// The region is kept.
    #[inline(always)]
    pub(super) unsafe fn seal(&self) -> Seal {
        // SAFETY: `begin` has pointed it at a word that is never freed.
        let word = unsafe { &*self.seal_word.load(Relaxed) };
        Seal { word, value: self.seal_value.load(Relaxed) }
    }

    /// # Safety
    ///
    /// The region is kept while the body is used.
    pub(super) unsafe fn body(&self) -> &Body {
        // SAFETY: only `end` frees it.
        unsafe { &*self.body_pointer().load(Relaxed) }
    }

    /// # Safety
    ///
    /// The region is kept while the key is used, and `K` is its registrar's key type.
    #[inline(always)]
    pub(crate) unsafe fn key<K>(&self) -> &K {
        let cell = self.key.0.get();
        // SAFETY: by the contract, the cell has a `K` or its address, by the same test as here.
        unsafe {
            if KeyCell::fits(size_of::<K>(), align_of::<K>()) {
                &*cell.cast()
            } else {
                *cell.cast::<&K>()
            }
        }
    }

    /// Deregisters the region and makes the `Region` spare.
    ///
    /// # Safety
    ///
    /// Its `Life` has chosen the caller to end it.
    #[cold]
    pub(super) unsafe fn end(&'static self) -> Result<()> {
        // SAFETY: nothing keeps the region any more, so the body from `begin` is the caller's.
        let Body { device, pinned, .. } = unsafe {
            self.body().device.check_process()?;
            let mut body = Box::from_raw(self.body_pointer().load(Relaxed));
            self.key.move_back(&mut body.pinned.key);
            *body
        };
        device.spares.give(ptr::from_ref(self).addr());
        device.unpin(pinned)
    }
}
