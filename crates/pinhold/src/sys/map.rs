//! Memory mappings.

use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};

use super::{check, page_size};

/// Makes anybody's pages present, as pinning them would. It needs Linux 5.14.
pub(crate) fn populate(pages: &Range<usize>, for_writing: bool) -> io::Result<()> {
    let advice = if for_writing { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: the advice changes no contents, and the kernel checks the range.
    check(unsafe { libc::madvise(ptr::without_provenance_mut(pages.start), pages.len(), advice) })
        .map(drop)
}

/// Whole pages of private, zeroed memory, unmapped on drop.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it only owns an address range, and gives no access to the bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn with_flags(len: usize, flags: libc::c_int) -> io::Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new mapping at an address that the kernel picks disturbs nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        match NonNull::new(start.cast()) {
            Some(first) if start != libc::MAP_FAILED => {
                Ok(Self { start: first, len: len.next_multiple_of(page_size()) })
            }
            _ => Err(io::Error::last_os_error()),
        }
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
        mapping.advise(libc::MADV_HUGEPAGE)?;
        Ok(mapping)
    }

    /// Pages of `huge` bytes, which divides `len`, from those that the administrator set aside.
    pub(crate) fn reserved_huge(len: usize, huge: usize) -> io::Result<Self> {
        let size = (huge.ilog2() as libc::c_int) << libc::MAP_HUGE_SHIFT;
        Self::with_flags(len, libc::MAP_HUGETLB | size)
    }

    /// Makes every page present, or fails where touching one would have raised a signal.
    pub(crate) fn populate(&self) -> io::Result<()> {
        self.advise(libc::MADV_POPULATE_WRITE)
    }

    pub(crate) fn keep_out_of_dumps(&self) -> io::Result<()> {
        self.advise(libc::MADV_DONTDUMP)
    }

    /// Gives forked children zeroes in its place. Reserved huge pages do not allow that.
    pub(crate) fn wipe_on_fork(&self) -> io::Result<()> {
        self.advise(libc::MADV_WIPEONFORK)
    }

    fn advise(&self, advice: libc::c_int) -> io::Result<()> {
        // SAFETY: the range is ours, and no advice in this file changes its contents.
        check(unsafe { libc::madvise(self.start.as_ptr().cast(), self.len, advice) }).map(drop)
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
