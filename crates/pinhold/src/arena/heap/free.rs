//! Freeing a block.

use super::locked::Heap;
use super::spot::Spot;
use crate::Result;
use crate::arena::format::{BlockState, PAGE};
use crate::arena::shared::{Client, Patience, unless_busy};

impl Client<'_> {
    /// Frees the block at `offset` if it is in `state`, and says whether it was. If the sub-pool is
    /// busy, this marks the record for a sweep without the lock. So the block must be known to
    /// exist, since otherwise the mark could land in a user's bytes.
    #[inline]
    pub(crate) fn free(self, offset: usize, state: BlockState) -> Result<bool> {
        if let Some(was) = self.free_unless_busy(offset, state)? {
            return Ok(was);
        }
        let spot = self.segment.spot(offset);
        let abandoned = spot.is_some_and(|spot| spot.record.change(state, BlockState::ABANDONED));
        self.sub_pools()[self.geometry.sub_pool_at(offset)].littered.set(1);
        Ok(abandoned)
    }

    /// Frees a block that may be gone already. `None` means that its sub-pool was busy.
    #[inline]
    pub(crate) fn free_unless_busy(self, offset: usize, state: BlockState) -> Result<Option<bool>> {
        let heap = self.heap(self.geometry.sub_pool_at(offset), Patience::Brief);
        let Some(heap) = unless_busy(heap)? else { return Ok(None) };
        let spot = self.segment.spot(offset).filter(|spot| spot.record.state() == state);
        spot.map(|spot| heap.release(spot)).transpose().map(|freed| Some(freed.is_some()))
    }
}

impl Heap<'_> {
    /// Frees a block that nobody can use any more.
    #[inline]
    pub(super) fn release(&self, spot: Spot<'_>) -> Result<()> {
        self.release_head(spot)?;
        if spot.bytes().end > self.span.end as usize * PAGE {
            self.release_tails(spot)?;
        }
        Ok(())
    }

    /// Frees the part of a block that lies in this sub-pool. Its tails become orphans.
    #[inline]
    pub(super) fn release_head(&self, spot: Spot<'_>) -> Result<()> {
        spot.record.set_state(BlockState::BLANK);
        match spot.slab {
            Some(first) => self.release_slot(first, spot.offset),
            None => self.release_pages((spot.offset / PAGE) as u32),
        }
    }
}
