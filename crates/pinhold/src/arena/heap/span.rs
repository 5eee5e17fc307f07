//! Blocks that go on from one sub-pool into the next ones.
//!
//! The first extent has the block's record, and each later extent is a tail at the start of its
//! sub-pool. Tails are made before the record and freed after it. A tail that no record reaches is
//! an *orphan*, and is free space. Locks are taken in the order of the sub-pools.

use std::borrow::Borrow;
use std::ops::Range;

use super::locked::Heap;
use super::spot::Spot;
use super::take::Shape;
use crate::Result;
use crate::arena::format::{BlockState, Kind};
use crate::arena::shared::{Client, Patience};

impl Client<'_> {
    /// Makes a block out of a free run that crosses borders between these sub-pools, if there is
    /// one.
    pub(crate) fn take_spanning(
        self,
        shape: Shape,
        sub_pools: Range<usize>,
        patience: Patience,
    ) -> Result<Option<usize>> {
        if sub_pools.len() < 2 {
            return Ok(None);
        }
        take_across(shape, sub_pools.map(|sub_pool| self.heap(sub_pool, patience)))
    }
}

/// The same for neighbouring sub-pools that `heaps` locks in turn, or that are locked already.
pub(super) fn take_across<'a, H: Borrow<Heap<'a>>>(
    shape: Shape,
    heaps: impl Iterator<Item = Result<H>>,
) -> Result<Option<usize>> {
    if !shape.has_own_extent() || shape.pages() == 1 {
        return Ok(None);
    }
    // The sub-pools that the present free run touches, and the run's first page.
    let mut run: Vec<H> = Vec::new();
    let mut first = 0u32;
    for locked in heaps {
        let locked = locked?;
        let heap = locked.borrow();
        heap.release_orphan()?;
        let page = heap.page(heap.span.start)?;
        let is_free = page.record.state() == BlockState::FREE;
        let free = if is_free { heap.length(heap.span.start, page)? } else { 0 };
        let start = first.next_multiple_of(shape.align);
        let (end, free_end) = (start + shape.pages(), heap.span.start + free);
        let is_open = run.first().is_some_and(|first| start < first.borrow().span.end);
        if is_open && end > heap.span.start && end <= free_end {
            let run: Vec<_> = run.iter().map(H::borrow).chain([heap]).collect();
            return join(&run, first, start, shape).map(Some);
        }
        if !is_open || free_end < heap.span.end {
            run.clear();
            let Some(last) = heap.free_before(heap.span.end) else { continue };
            first = last;
        }
        run.push(locked);
    }
    Ok(None)
}

fn join(run: &[&Heap<'_>], first: u32, start: u32, shape: Shape) -> Result<usize> {
    let end = start + shape.pages();
    for heap in &run[1..] {
        let tail = heap.span.start;
        heap.carve(tail, tail, end.min(heap.span.end) - tail)?;
        heap.page(tail)?.record.set_state(Kind::Tail.with(start.into()));
    }
    run[0].carve(first, start, run[0].span.end - start)?;
    run[0].commit(start, shape.len)
}

impl Heap<'_> {
    /// Frees the tails, in later sub-pools, of a block that was just freed here.
    #[cold]
    pub(super) fn release_tails(&self, spot: Spot<'_>) -> Result<()> {
        let at = |offset| self.client.geometry.sub_pool_at(offset);
        for sub_pool in at(spot.offset) + 1..=at(spot.bytes().end - 1) {
            self.client.heap_or_litter(sub_pool)?.map_or(Ok(()), |heap| heap.release_orphan())?;
        }
        Ok(())
    }

    pub(super) fn release_orphan(&self) -> Result<()> {
        if self.has_orphan()? {
            self.page(self.span.start)?.record.set_state(BlockState::BLANK);
            self.release_pages(self.span.start)?;
        }
        Ok(())
    }
}
