//! Extents, which are runs of pages: segregated best fit, splitting and merging.
//!
//! An extent is marked free only while it is on a list. It is blank while it is cut or joined, so
//! no page inside an extent ever has a state, and a repair takes a blank extent for a free one.

use std::ops::Range;

use super::locked::Heap;
use crate::Result;
use crate::arena::format::{BINS, BlockState, Half, Page, SubPool};

/// Lengths below this have a bin each. Above it, each power of two has eight.
const EXACT: u32 = 256;
/// How far a search usually goes down a list, which aligned blocks can fill with useless gaps.
const TRIES: usize = 16;

#[inline(always)]
pub(crate) fn bin_of(pages: u32) -> usize {
    if pages < EXACT {
        return pages as usize;
    }
    let power = pages.ilog2();
    (EXACT + (power - EXACT.ilog2()) * 8 + (pages >> (power - 3) & 7)) as usize
}

/// The first bin from `from` on that is not empty. Without the lock, that is only a hint.
#[inline(always)]
pub(crate) fn filled_bin(sub_pool: &SubPool, from: usize) -> Option<usize> {
    let mut mask = u64::MAX << (from % 64);
    for word in from / 64..BINS / 64 {
        match sub_pool.filled[word].get() & mask {
            0 => mask = u64::MAX,
            bits => return Some(word * 64 + bits.trailing_zeros() as usize),
        }
    }
    None
}

impl<'a> Heap<'a> {
    /// Puts an extent at the front of a list.
    #[inline(always)]
    pub(super) fn link(&self, list: &Half, first: u32, page: &Page) -> Result<()> {
        let next = list.get();
        page.next.set(next);
        page.previous.set(0);
        if next != 0 {
            self.page(next)?.previous.set(first);
        }
        list.set(first);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn unlink(&self, list: &Half, page: &Page) -> Result<()> {
        let (next, previous) = (page.next.get(), page.previous.get());
        if next != 0 {
            self.page(next)?.previous.set(previous);
        }
        if previous == 0 { list } else { &self.page(previous)?.next }.set(next);
        Ok(())
    }

    /// Puts a blank extent on its list, and marks it free.
    #[inline(always)]
    pub(super) fn list(&self, first: u32, pages: u32) -> Result<()> {
        debug_assert!(
            pages > 0 && first + pages <= self.span.end,
            "an extent is inside its sub-pool"
        );
        let (page, bin) = (self.page(first)?, bin_of(pages));
        self.page(first + pages - 1)?.head.set(first);
        self.link(&self.head.bins[bin], first, page)?;
        let filled = &self.head.filled[bin / 64];
        filled.set(filled.get() | 1 << (bin % 64));
        page.record.set_state(BlockState::FREE);
        Ok(())
    }

    /// Takes a free extent off its list, marks it blank, and returns its length.
    #[inline(always)]
    pub(super) fn unlist(&self, first: u32) -> Result<u32> {
        let page = self.page(first)?;
        let pages = self.length(first, page)?;
        if page.record.state() != BlockState::FREE {
            return Err(self.damaged());
        }
        page.record.set_state(BlockState::BLANK);
        let bin = bin_of(pages);
        self.unlink(&self.head.bins[bin], page)?;
        let filled = &self.head.filled[bin / 64];
        filled.set(filled.get() & !(u64::from(self.head.bins[bin].get() == 0) << (bin % 64)));
        Ok(pages)
    }

    /// Cuts a blank extent of `pages` in two, at `keep`.
    #[inline(always)]
    fn split(&self, first: u32, pages: u32, keep: u32) -> Result<()> {
        debug_assert!((1..pages).contains(&keep), "a split leaves no part empty");
        self.page(first + keep)?.pages.set(pages - keep);
        self.page(first)?.pages.set(keep);
        Ok(())
    }

    /// Takes the pages `start..start + wanted` out of the free extent at `first`, as a blank one.
    #[inline(always)]
    pub(super) fn carve(&self, first: u32, start: u32, wanted: u32) -> Result<()> {
        let (pages, before) = (self.unlist(first)?, start.wrapping_sub(first));
        let Some(after) = pages.checked_sub(before).and_then(|rest| rest.checked_sub(wanted))
        else {
            return Err(self.damaged());
        };
        if before > 0 {
            self.split(first, pages, before)?;
            self.list(first, before)?;
        }
        if after > 0 {
            self.split(start, wanted + after, wanted)?;
            self.list(start + wanted, after)?;
        }
        Ok(())
    }

    /// Makes a blank extent of `wanted` pages in the shortest free extent where `place` finds a
    /// start. Unless the search is `thorough`, it tries only the first few extents of each list.
    #[inline]
    pub(super) fn take_pages(
        &self,
        wanted: u32,
        thorough: bool,
        place: impl Fn(Range<u32>) -> Option<u32>,
    ) -> Result<Option<u32>> {
        let mut from = bin_of(wanted);
        // The steps are bounded, because damage can turn a list into a ring.
        let mut steps = self.span.len();
        while let Some(bin) = filled_bin(self.head, from) {
            let (mut first, mut tried) = (self.head.bins[bin].get(), 0);
            while first != 0 && (thorough || tried < TRIES) {
                let page = self.page(first)?;
                if let Some(start) = place(first..first + self.length(first, page)?) {
                    return self.carve(first, start, wanted).map(|()| Some(start));
                }
                steps = steps.checked_sub(1).ok_or_else(|| self.damaged())?;
                (first, tried) = (page.next.get(), tried + 1);
            }
            from = bin + 1;
        }
        Ok(None)
    }

    /// The free extent that ends where page `end` starts.
    #[inline(always)]
    pub(super) fn free_before(&self, end: u32) -> Option<u32> {
        self.client.free_ending_at(end).filter(|&first| first >= self.span.start)
    }

    /// Frees a blank extent, and merges it with free neighbours.
    #[inline]
    pub(super) fn release_pages(&self, mut first: u32) -> Result<()> {
        let mut end = first + self.length(first, self.page(first)?)?;
        if end < self.span.end && self.page(end)?.record.state() == BlockState::FREE {
            end += self.unlist(end)?;
        }
        if let Some(before) = self.free_before(first) {
            self.unlist(before)?;
            first = before;
        }
        self.list_as_one(first..end)
    }

    /// Makes a run of blank extents, or a new sub-pool, one free extent.
    #[inline(always)]
    pub(crate) fn list_as_one(&self, Range { start, end }: Range<u32>) -> Result<()> {
        self.page(start)?.pages.set(end - start);
        self.list(start, end - start)
    }
}
