//! Tracking: memory whose owner says so before it is freed. One tracker serves the process.

use std::alloc::{GlobalAlloc, Layout};
use std::ops::Range;
use std::ptr::NonNull;

use super::log::{ENDINGS, Log};
use super::ranges::{OnDemand, RangeTable};
use super::seal::{SHORTEST, Seal};
use crate::memory::remaps;
use crate::{Error, ErrorKind, Result};

/// All zeroes is an empty tracker.
#[repr(C)]
pub(crate) struct Tracker {
    /// The ranges that ended while they were sealed.
    pub(crate) log: Log,
    heap: RangeTable,
    /// These are kept apart from the heap's, because a declared range may be a heap block or a part of one.
    declared: RangeTable,
}

// SAFETY: zeroes are an empty log and empty tables.
static TRACKER: OnDemand<Tracker> = unsafe { OnDemand::new() };

impl Tracker {
    /// The tracker, if anything was ever tracked.
    pub(crate) fn get() -> Option<&'static Self> {
        TRACKER.get()
    }

    /// A tracked range that has all of `wanted`, and a seal on it.
    pub(super) fn seal(wanted: &Range<usize>) -> Option<(Range<usize>, Seal)> {
        Self::get().and_then(|own| own.declared.seal(wanted).or_else(|| own.heap.seal(wanted)))
    }

    /// Makes sure that there is a log for [`Tracker::report`].
    pub(super) fn prepare() -> bool {
        TRACKER.get_or_map().is_some()
    }

    /// Logs that a seal on `range` was broken. It neither allocates, locks nor waits.
    pub(super) fn report(range: Range<usize>) {
        if let Some(tracker) = Self::get() {
            tracker.log.push(range);
            ENDINGS.ring();
        }
    }

    #[inline]
    fn track(table: impl FnOnce(&Self) -> &RangeTable, start: *const u8, len: usize) -> bool {
        let range = start.addr()..start.addr().saturating_add(len);
        TRACKER.get_or_map().is_some_and(|tracker| table(tracker).insert(range))
    }

    /// It runs inside `free`, so it neither allocates, locks nor waits.
    #[inline]
    fn untrack(table: impl FnOnce(&Self) -> &RangeTable, start: usize, may_remap: bool) {
        if let Some(range) = Self::get().and_then(|tracker| table(tracker).remove(start)) {
            may_remap.then(remaps::note);
            Self::report(range);
        }
    }
}

/// A global allocator that tells caches of a block's end, which gives heap buffers of 4 KiB and
/// more the fast hit. Smaller blocks pass straight through.
///
/// ```
/// use std::alloc::System;
/// use pinhold::TrackingAllocator;
///
/// #[global_allocator]
/// static HEAP: TrackingAllocator<System> = TrackingAllocator::new(System);
/// # fn main() {}
/// ```
///
/// It sees only what passes through it. Unsafe code that replaces pages inside a live block, or
/// releases blocks behind its back, must call [`Cache::invalidate`](crate::Cache::invalidate).
#[derive(Debug, Default)]
pub struct TrackingAllocator<A>(A);

impl<A> TrackingAllocator<A> {
    /// Wraps `inner`, which does the allocating.
    pub const fn new(inner: A) -> Self {
        Self(inner)
    }
}

#[inline(always)]
fn allocate(len: usize, inner: impl FnOnce() -> *mut u8) -> *mut u8 {
    if len < SHORTEST { inner() } else { allocate_tracked(len, inner) }
}

// Out of line, so that a small block costs one comparison and a jump to the inner allocator.

#[inline(never)]
fn allocate_tracked(len: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    let block = allocate();
    if !block.is_null() && len >= SHORTEST {
        // A block that cannot be tracked merely gets a slower witness.
        Tracker::track(|tracker| &tracker.heap, block, len);
    }
    block
}

#[inline(never)]
fn untrack_then<T>(block: *mut u8, len: usize, may_remap: bool, release: impl FnOnce() -> T) -> T {
    if len >= SHORTEST {
        Tracker::untrack(|tracker| &tracker.heap, block.addr(), may_remap);
    }
    release()
}

// SAFETY: every call goes to `A` with the caller's arguments, and tracking does not unwind.
unsafe impl<A: GlobalAlloc> GlobalAlloc for TrackingAllocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        allocate(layout.size(), move || unsafe { self.0.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        allocate(layout.size(), move || unsafe { self.0.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        let release = move || unsafe { self.0.dealloc(block, layout) };
        if layout.size() < SHORTEST {
            release()
        } else {
            untrack_then(block, layout.size(), false, release)
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        let resize = move || unsafe { self.0.realloc(block, layout, len) };
        if layout.size().max(len) < SHORTEST {
            return resize();
        }
        let resized = allocate_tracked(len, || untrack_then(block, layout.size(), true, resize));
        if resized.is_null() {
            allocate_tracked(layout.size(), || block);
        }
        resized
    }
}

/// The caller's word that some memory stays until this is dropped, which gives it the fast hit in
/// every cache. It suits mapped files, shared memory and other allocators' blocks.
///
/// Making and dropping one neither allocates nor locks, so an allocator may do both.
#[derive(Debug)]
#[must_use = "the range is tracked only until this is dropped"]
pub struct TrackedRange {
    start: usize,
}

impl TrackedRange {
    /// Declares `len` bytes at `start`: from 4 KiB to 1 TiB.
    ///
    /// # Safety
    ///
    /// The range stays mapped to the same pages until the result is dropped. A cache may register
    /// any part of it, also beyond what it is asked for.
    pub unsafe fn new(start: NonNull<u8>, len: usize) -> Result<Self> {
        match Tracker::track(|tracker| &tracker.declared, start.as_ptr(), len) {
            true => Ok(Self { start: start.addr().get() }),
            false => Err(Error::fixed(&(
                ErrorKind::InvalidInput,
                "cannot track that range. It must be 4 KiB to 1 TiB long, lie below 2^48, and not \
                 start in the same 4 KiB as another that is declared.",
            ))),
        }
    }
}

impl Drop for TrackedRange {
    fn drop(&mut self) {
        Tracker::untrack(|tracker| &tracker.declared, self.start, true);
    }
}
