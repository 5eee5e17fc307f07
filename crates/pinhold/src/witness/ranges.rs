//! A table of tracked ranges, which is safe to change from inside an allocator: it takes no lock,
//! and its only memory comes straight from the kernel.
//!
//! There is an entry for each 4 KiB of address space, for the range that starts there. No range is
//! shorter than that, so two start in one place only if they overlap. To find a range from an
//! address inside it, we look back to the last multiple of 256 KiB, where any range that crosses
//! has left a signpost to its start.
//!
//! The hooks library compiles this file too, so it uses nothing of this crate but `seal.rs`.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::seal::{RangeEntry, SHORTEST, Seal};

/// Memory from this address on gets no witness. `mmap` goes there only when told to.
pub(super) const ADDRESS_LIMIT: usize = 1 << 48;
/// Longer ranges are not tracked, because their signposts would take long to write.
pub(super) const LONGEST: usize = 1 << 40;

pub(super) const STRETCH: usize = 64 * SHORTEST;
pub(super) const LEAF_SPAN: usize = 1 << 30;

#[repr(C)]
pub(super) struct RangeLeaf {
    entries: [RangeEntry; LEAF_SPAN / SHORTEST],
    /// Relaxed: signposts are hints and are never cleared, so the entry that one leads to is checked.
    signposts: [AtomicUsize; LEAF_SPAN / STRETCH],
}

impl RangeLeaf {
    #[inline(always)]
    pub(super) fn entry(&self, address: usize) -> &RangeEntry {
        &self.entries[address % LEAF_SPAN / SHORTEST]
    }

    pub(super) fn signpost(&self, address: usize) -> &AtomicUsize {
        &self.signposts[address % LEAF_SPAN / STRETCH]
    }
}

/// A `T` in pages that are mapped at first need and never unmapped. Untouched pages take no memory.
#[repr(transparent)]
pub(super) struct OnDemand<T>(AtomicPtr<T>);

impl<T: Sync> OnDemand<T> {
    /// # Safety
    ///
    /// All zeroes is a `T`.
    pub(super) const unsafe fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline(always)]
    pub(super) fn get(&self) -> Option<&'static T> {
        // SAFETY: it is null or points to zeroed pages that stay. Acquire: pairs with `map`.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    #[inline(always)]
    pub(super) fn get_or_map(&self) -> Option<&'static T> {
        self.get().or_else(|| self.map())
    }

    /// These are raw system calls, because a hooked `mmap` would track the pages, and come back here.
    #[cold]
    fn map(&self) -> Option<&'static T> {
        let (len, protection) = (size_of::<T>(), libc::PROT_READ | libc::PROT_WRITE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the mapping is new, and is unmapped only if it was never shared.
        unsafe {
            let start = libc::syscall(libc::SYS_mmap, 0usize, len, protection, flags, -1, 0usize);
            if start != -1 {
                libc::syscall(libc::SYS_madvise, start, len, libc::MADV_NOHUGEPAGE);
                let new = ptr::with_exposed_provenance_mut(start as usize);
                // Release: pairs with `get`, which also serves a thread that loses the race.
                if self.0.compare_exchange(ptr::null_mut(), new, Release, Relaxed).is_err() {
                    libc::syscall(libc::SYS_munmap, start, len);
                }
            }
        }
        self.get()
    }
}

/// All zeroes is an empty table.
#[repr(C)]
pub(super) struct RangeTable([OnDemand<RangeLeaf>; ADDRESS_LIMIT / LEAF_SPAN]);

impl RangeTable {
    #[inline(always)]
    pub(super) fn leaf(&self, address: usize) -> Option<&'static RangeLeaf> {
        self.0.get(address / LEAF_SPAN)?.get()
    }

    /// Returns whether the range is now tracked. It is not if its length or address is out of
    /// bounds, if another starts in the same 4 KiB, or if there is no memory for the table.
    #[inline]
    pub(super) fn insert(&self, range: Range<usize>) -> bool {
        if !(SHORTEST..=LONGEST).contains(&range.len()) || range.end > ADDRESS_LIMIT {
            return false;
        }
        let leaf = |address: usize| self.0[address / LEAF_SPAN].get_or_map();
        if !leaf(range.start).is_some_and(|leaf| leaf.entry(range.start).begin(&range)) {
            return false;
        }
        for border in ((range.start + 1).next_multiple_of(STRETCH)..range.end).step_by(STRETCH) {
            if let Some(leaf) = leaf(border) {
                leaf.signpost(border).store(range.start, Relaxed);
            }
        }
        true
    }

    /// Ends the range that starts at `start`, if there is one. Returns it if it was sealed.
    #[inline]
    pub(super) fn remove(&self, start: usize) -> Option<Range<usize>> {
        self.leaf(start)?.entry(start).end(start)
    }

    /// A range that has all of `wanted`, and a seal on it.
    pub(super) fn seal(&self, wanted: &Range<usize>) -> Option<(Range<usize>, Seal)> {
        let (leaf, address) = (self.leaf(wanted.start)?, wanted.start);
        let nearby = (0..=address % STRETCH / SHORTEST).map(|back| address - back * SHORTEST);
        let mut places = nearby.chain([leaf.signpost(address).load(Relaxed)]);
        places.find_map(|place| self.leaf(place)?.entry(place).seal(place, wanted))
    }
}
