//! Keeping a slab alive for a claim that cannot get the sub-pool's lock.
//!
//! A slot's record lies in its slab. Once the slab is freed, a user's bytes may lie there and look
//! like any record. So the claim puts a hazard on the slab, and marks the sub-pool. Whoever ends a
//! slab scans the hazards only if it sees that mark.

use super::locked::Heap;
use super::spot::{Slab, Spot};
use crate::arena::format::{Kind, LINE, PAGE, Ticket, Word};
use crate::arena::shared::{Client, FROZEN, hazard_line};
use crate::runtime::barrier;
use crate::sys::clock::now_ms;

/// The mark in a sub-pool's `slab_hazards`: a client may have a hazard on one of its slabs.
const SOME: u64 = 1;
/// The mark while the lock's holder checks whether such a hazard is left.
const IN_DOUBT: u64 = 2;

/// The line that a hazard on a slab names. If the slab ends meanwhile, it becomes a frozen block.
pub(crate) fn slab_line(first_page: u32) -> u64 {
    (first_page as usize * PAGE / LINE) as u64 | FROZEN
}

impl<'a> Client<'a> {
    /// Runs `work` on the slot at `spot`, or on `None` if that is free or gone, without the lock.
    /// `hazard` names the slot's slab, and is cleared afterwards.
    pub(crate) fn with_slab_kept<T>(
        self,
        spot: Spot<'a>,
        hazard: &Word,
        work: impl FnOnce(Option<Spot<'a>>) -> T,
    ) -> T {
        let head = &self.segment.sub_pools()[self.geometry.sub_pool_at(spot.offset)];
        head.slab_hazards.set(SOME);
        // This pairs with the fence in `keep_if_protected`. Whoever ends the slab and misses the
        // mark has blanked all its records already. So if the record is in use, and the slab is
        // still there afterwards, the client that ends the slab will see the mark.
        barrier::full();
        let is_in_use = spot.record.state().is_block();
        let is_same =
            |now: &Spot<'_>| now.slab == spot.slab && std::ptr::eq(now.record, spot.record);
        // The first look can be torn between a slab that missed the mark and the block that
        // replaces it. That slab is then gone, so the second look cannot be torn.
        let look = || self.segment.spot(spot.offset).filter(is_same);
        let outcome = work(look().filter(|_| is_in_use).and_then(|_| look()));
        hazard.set(0);
        head.littered.set(1);
        outcome
    }
}

impl Heap<'_> {
    /// Says whether a hazard protects a slab that is empty and on no list. If so, the slab becomes
    /// a frozen block, which a sweep frees once the hazard is gone.
    #[inline]
    pub(super) fn keep_if_protected(&self, slab: Slab<'_>) -> bool {
        // This pairs with the fence in `with_slab_kept`.
        barrier::full();
        matches!(self.head.slab_hazards.get(), SOME | IN_DOUBT) && self.keep_after_scan(slab)
    }

    #[cold]
    fn keep_after_scan(&self, slab: Slab<'_>) -> bool {
        self.head.slab_hazards.set(IN_DOUBT);
        // A client that takes its hazard too late for the scan writes `SOME` after this mark.
        barrier::full();
        let here = slab_line(self.span.start)..slab_line(self.span.end);
        let lines = self.client.hazards().map(|(_, word)| hazard_line(word));
        let lines: Vec<_> = lines.filter(|line| here.contains(line)).collect();
        if lines.is_empty() {
            self.head.slab_hazards.replace(IN_DOUBT, 0);
        }
        let is_protected = lines.contains(&slab_line(slab.first));
        if is_protected {
            let ticket = Ticket::new(now_ms(), self.head.tickets.0.bump());
            slab.page.record.len.set(0);
            slab.page.record.set_state(Kind::Frozen.with(ticket.0));
            self.head.littered.set(1);
        }
        is_protected
    }
}
