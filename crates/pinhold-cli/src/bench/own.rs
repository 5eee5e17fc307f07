//! The buffer that an application would have of its own.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use anyhow::Result;
use pinhold::TrackedRange;

use crate::limits::page_size;

/// Heap memory that starts on a page, as a pool's buffers do, and shares no page with other data.
///
/// It is tracked, as it would be under `TrackingAllocator`. Declaring it gives the same figures in
/// any program that carries this command, whatever its allocator.
pub(super) struct OwnBuffer {
    /// This field is first, so that it is dropped before `block`.
    _tracked: TrackedRange,
    block: Vec<u8>,
    bytes: Range<usize>,
}

impl OwnBuffer {
    pub(super) fn new(len: usize) -> Result<Self> {
        let pages = len.next_multiple_of(page_size());
        let mut block = vec![0u8; pages + page_size()];
        let start = block.as_ptr().addr().wrapping_neg() % page_size();
        // io_uring charges a whole huge page for any part of one, which a small limit cannot bear.
        // SAFETY: the pages lie inside `block`, and this advice changes no contents.
        unsafe { libc::madvise(block[start..].as_mut_ptr().cast(), pages, libc::MADV_NOHUGEPAGE) };
        // SAFETY: the pages lie inside `block`, which never grows and outlives the declaration.
        let _tracked =
            unsafe { TrackedRange::new(NonNull::from(&mut block[start..]).cast(), pages) }?;
        Ok(Self { _tracked, block, bytes: start..start + len })
    }
}

impl Deref for OwnBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.block[self.bytes.clone()]
    }
}

impl DerefMut for OwnBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.block[self.bytes.clone()]
    }
}
