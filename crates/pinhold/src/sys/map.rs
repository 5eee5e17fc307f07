//! Memory mappings.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};

use super::{check, page_size};

/// Makes the pages of any mapping present, as pinning them would. It needs Linux 5.14.
pub(crate) fn populate(pages: &Range<usize>, for_writing: bool) -> io::Result<()> {
    let advice = if for_writing { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: the advice changes no contents, and the kernel checks the range.
    check(unsafe { libc::madvise(ptr::without_provenance_mut(pages.start), pages.len(), advice) })
        .map(drop)
}

/// Whole pages, unmapped on drop. Its own constructors give private, zeroed memory.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it only owns an address range, and gives no access to the bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// # Safety
    ///
    /// `at` is null, or with `MAP_FIXED` the start of `len` bytes that may be replaced.
    unsafe fn map(
        at: *mut u8,
        len: usize,
        protection: c_int,
        flags: c_int,
        fd: c_int,
    ) -> io::Result<Self> {
        // SAFETY: by the contract, the new mapping disturbs nothing.
        let start = unsafe { libc::mmap(at.cast(), len, protection, flags, fd, 0) };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        Ok(Self {
            start: start.ok_or_else(io::Error::last_os_error)?,
            len: len.next_multiple_of(page_size()),
        })
    }

    fn with_flags(len: usize, flags: c_int) -> io::Result<Self> {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks the address.
        unsafe { Self::map(ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1) }
    }

    /// Ordinary pages. They are kept out of transparent huge pages, which would make a sparse
    /// table resident, and would be charged whole to whoever pins a part.
    pub(crate) fn anonymous(len: usize) -> io::Result<Self> {
        let mapping = Self::with_flags(len, 0)?;
        // A kernel without huge pages refuses, and then there is nothing to avoid.
        let _ = mapping.advise(libc::MADV_NOHUGEPAGE);
        Ok(mapping)
    }

    /// `len` bytes of whole pages, in transparent huge pages of `huge` bytes as far as they fill
    /// those and the kernel has any.
    pub(crate) fn transparent_huge(len: usize, huge: usize) -> io::Result<Self> {
        let wide = Self::with_flags(len.saturating_add(huge), 0)?;
        let (start, total) = (wide.start, wide.len);
        std::mem::forget(wide);
        let head = start.addr().get().next_multiple_of(huge) - start.addr().get();
        // SAFETY: `head < huge`, so the three parts lie inside the mapping and do not overlap.
        let (aligned, tail) = unsafe { (start.add(head), start.add(head + len)) };
        drop(Self { start, len: head });
        drop(Self { start: tail, len: total - head - len });
        let mapping = Self { start: aligned, len };
        mapping.prefer_huge_pages()?;
        Ok(mapping)
    }

    /// Pages of `huge` bytes, which divides `len`, from those that the administrator set aside.
    pub(crate) fn reserved_huge(len: usize, huge: usize) -> io::Result<Self> {
        let size = (huge.ilog2() as c_int) << libc::MAP_HUGE_SHIFT;
        Self::with_flags(len, libc::MAP_HUGETLB | size)
    }

    /// Makes every page present, or fails where touching one would have raised a signal. It needs
    /// Linux 5.14.
    pub(crate) fn populate(&self) -> io::Result<()> {
        self.advise(libc::MADV_POPULATE_WRITE)
    }

    pub(crate) fn prefer_huge_pages(&self) -> io::Result<()> {
        self.advise(libc::MADV_HUGEPAGE)
    }

    /// Undoes any `MADV_DONTFORK`.
    pub(crate) fn pass_to_children(&self) -> io::Result<()> {
        self.advise(libc::MADV_DOFORK)
    }

    pub(crate) fn keep_out_of_dumps(&self) -> io::Result<()> {
        self.advise(libc::MADV_DONTDUMP)
    }

    /// Gives forked children zeroes in its place. Reserved huge pages do not allow that.
    pub(crate) fn wipe_on_fork(&self) -> io::Result<()> {
        self.advise(libc::MADV_WIPEONFORK)
    }

    fn advise(&self, advice: c_int) -> io::Result<()> {
        self.advise_on(0..self.len, advice)
    }

    fn advise_on(&self, bytes: Range<usize>, advice: c_int) -> io::Result<()> {
        assert!(bytes.end <= self.len);
        let start = self.start.as_ptr().wrapping_add(bytes.start);
        // SAFETY: the range is ours, and no advice in this file changes its contents.
        check(unsafe { libc::madvise(start.cast(), bytes.len(), advice) }).map(drop)
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is ours, and whoever used its bytes kept `self` alive meanwhile.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

/// A shared mapping of a whole file.
pub(crate) struct SharedMapping {
    file: ManuallyDrop<Mapping>,
    /// The addresses in which an aligned start was found. Unmapping them unmaps the file too.
    _reserved: Mapping,
}

impl SharedMapping {
    /// Maps `len` bytes at a multiple of `align`, which is at least a page.
    pub(crate) fn new(file: &File, len: usize, align: usize, writable: bool) -> io::Result<Self> {
        let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the kernel picks the first address. Less than `align` of that reservation is
        // skipped, which leaves `len` bytes for the file to replace.
        unsafe {
            let reserved = Mapping::map(ptr::null_mut(), len + align, libc::PROT_NONE, flags, -1)?;
            let start = reserved.start.add(reserved.start.align_offset(align)).as_ptr();
            let flags = libc::MAP_SHARED | libc::MAP_FIXED;
            let file = Mapping::map(start, len, protection, flags, file.as_raw_fd())?;
            Ok(Self { file: ManuallyDrop::new(file), _reserved: reserved })
        }
    }

    /// Does what [`Mapping::populate`] does, for some of the bytes.
    pub(crate) fn populate_part(&self, bytes: Range<usize>) -> io::Result<()> {
        self.advise_on(bytes, libc::MADV_POPULATE_WRITE)
    }

    /// Takes pages out of this process's page tables. They stay in the file, with their contents.
    pub(crate) fn unmap_pages(&self, bytes: Range<usize>) -> io::Result<()> {
        self.advise_on(bytes, libc::MADV_DONTNEED)
    }

    /// Moves pages into transparent huge pages. It needs Linux 6.1.
    pub(crate) fn collapse(&self, bytes: Range<usize>) -> io::Result<()> {
        const MADV_COLLAPSE: c_int = 25;
        let collapse = || self.advise_on(bytes.clone(), MADV_COLLAPSE);
        // The kernel gives up on a page that is locked for a moment, and keeps what it has done.
        let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        (0..8).fold(collapse(), |last, _| match last {
            Err(error) if is_busy(&error) => collapse(),
            last => last,
        })
    }
}

impl Deref for SharedMapping {
    type Target = Mapping;

    #[inline(always)]
    fn deref(&self) -> &Mapping {
        &self.file
    }
}
