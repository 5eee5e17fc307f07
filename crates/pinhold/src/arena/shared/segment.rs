//! An arena's mappings. This is the one place that turns numbers into references, and it checks
//! each against the private copy of the geometry.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU8;
use std::time::Duration;

use crate::arena::format::{
    Geometry, Half, Header, Lane, MAX_ALIGN, PAGE, Page, Record, Seat, SubPool, Table, Tables,
    Trailer, Word, flag,
};
use crate::sys::map::SharedMapping;
use crate::{Error, ErrorKind, Result};

/// A structure of atomics, for which any bit pattern is valid.
///
/// # Safety
///
/// The type must have only atomics and padding.
pub(crate) unsafe trait AnyBits {}

macro_rules! any_bits {
    ($($name:ty),*) => {$(
        // SAFETY: the type has only atomics and padding.
        unsafe impl AnyBits for $name {}
    )*};
}

any_bits!(Word, Half, Header, SubPool, Lane, Page, Seat, Record, Table, Trailer, AtomicU8);

pub(crate) struct Segment {
    writable: SharedMapping,
    read_only: SharedMapping,
    pub(crate) geometry: Geometry,
    pub(crate) tables: Tables,
    /// This open file takes no byte lock, so it sees every client's, and keeps no client alive.
    pub(crate) file: File,
    /// How long to wait for a lock whose holder is alive.
    pub(crate) lock_timeout: Duration,
}

impl Segment {
    /// Maps a file that is as long as `geometry` says.
    pub(crate) fn map(file: File, geometry: Geometry, lock_timeout: Duration) -> io::Result<Self> {
        assert!(geometry.is_sound(), "every bound below rests on this");
        // hugetlbfs gives its page size as the block size.
        let align = (file.metadata()?.blksize() as usize).next_power_of_two().max(MAX_ALIGN);
        let map = |writable| {
            let mapping = SharedMapping::new(&file, geometry.size, align, writable)?;
            if geometry.has(flag::HUGE_PAGES) {
                // hugetlbfs needs no advice, and a kernel may refuse it there.
                let _ = mapping.prefer_huge_pages();
            }
            if !crate::settings::overrides().core_dump {
                // A kernel that refuses writes no dumps.
                let _ = mapping.keep_out_of_dumps();
            }
            io::Result::Ok(mapping)
        };
        let (writable, read_only) = (map(true)?, map(false)?);
        Ok(Self { writable, read_only, geometry, tables: geometry.tables(), file, lock_timeout })
    }

    #[inline]
    pub(crate) fn mapping(&self) -> &SharedMapping {
        &self.writable
    }

    /// Lets children inherit the mappings. libibverbs hides whatever is registered from children,
    /// which would then crash on the records in those pages. Shared pages need no hiding.
    pub(crate) fn pass_to_children(&self) {
        // The calls fail only where no page can have been hidden.
        let _ = (self.writable.pass_to_children(), self.read_only.pass_to_children());
    }

    /// The address of an offset in the writable mapping.
    #[inline(always)]
    pub(crate) fn address(&self, offset: usize) -> *mut u8 {
        self.writable.start().as_ptr().wrapping_add(offset)
    }

    #[inline(always)]
    pub(crate) fn read_only(&self) -> NonNull<u8> {
        self.read_only.start()
    }

    /// # Safety
    ///
    /// The range is aligned for `T`, and inside the arena.
    #[inline(always)]
    unsafe fn table<T: AnyBits>(&self, offset: usize, len: usize) -> &[T] {
        // SAFETY: the caller checked the range, any bits are a `T`, and `self` keeps the mapping.
        unsafe { std::slice::from_raw_parts(self.address(offset).cast(), len) }
    }

    /// Metadata that lies among the blocks.
    #[inline(always)]
    pub(crate) fn in_payload<T: AnyBits>(&self, offset: usize, len: usize) -> Result<&[T]> {
        self.in_rest(self.geometry.payload, offset, len)
    }

    /// Metadata that lies anywhere from `start` on.
    #[inline(always)]
    pub(crate) fn in_rest<T: AnyBits>(
        &self,
        start: usize,
        offset: usize,
        len: usize,
    ) -> Result<&[T]> {
        let size = self.geometry.size;
        if (start..size).contains(&offset)
            && len <= (size - offset) / size_of::<T>()
            && offset.is_multiple_of(align_of::<T>())
        {
            // SAFETY: the condition above checks the range and its alignment.
            Ok(unsafe { self.table(offset, len) })
        } else {
            Err(damaged())
        }
    }

    #[inline(always)]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: a sound geometry has room for each of its tables, and aligns them.
        unsafe { &self.table(0, 1)[0] }
    }

    /// The first page of the index.
    #[inline(always)]
    pub(crate) fn root(&self) -> &Table {
        // SAFETY: as in `header`.
        unsafe { &self.table(Tables::ROOT, 1)[0] }
    }

    #[inline(always)]
    pub(crate) fn sub_pools(&self) -> &[SubPool] {
        // SAFETY: as in `header`.
        unsafe { self.table(Tables::SUB_POOLS, self.geometry.sub_pools) }
    }

    pub(crate) fn lanes(&self) -> &[Lane] {
        // SAFETY: as in `header`.
        unsafe { self.table(self.tables.lanes, self.geometry.lanes) }
    }

    #[inline(always)]
    pub(crate) fn pages(&self) -> &[Page] {
        // SAFETY: as in `header`.
        unsafe { self.table(self.tables.pages, self.geometry.size / PAGE) }
    }

    #[inline(always)]
    pub(crate) fn directory(&self) -> &[Half] {
        // SAFETY: as in `header`.
        unsafe { self.table(self.tables.directory, 1 << self.tables.max_depth) }
    }

    /// The hazards that belong to no lane.
    pub(crate) fn spare_hazards(&self) -> &[Word] {
        // SAFETY: as in `header`.
        unsafe { self.table(self.tables.hazards, self.geometry.hazards) }
    }

    pub(crate) fn seats(&self) -> &[Seat] {
        // SAFETY: as in `header`.
        unsafe { self.table(self.tables.seats, self.geometry.seats) }
    }

    /// The lanes that were ever taken.
    pub(crate) fn used_lanes(&self) -> &[Lane] {
        first(self.lanes(), self.header().census.lanes_used.get())
    }

    /// The seats that were ever taken.
    pub(crate) fn used_seats(&self) -> &[Seat] {
        first(self.seats(), self.header().census.seats_used.get())
    }
}

/// The first `count` of `all`, or all of them.
pub(crate) fn first<T>(all: &[T], count: u64) -> &[T] {
    &all[..all.len().min(count as usize)]
}

/// The error for a number in shared memory that fails its check.
#[cold]
pub(crate) fn damaged() -> Error {
    Error::fixed(&(
        ErrorKind::Corrupt,
        "the arena's metadata is damaged, perhaps by a write outside a block. `pinhold arena \
         check` says where; remove the arena and create it again.",
    ))
}
