//! Reaching the record of a block that the caller does not have, as a claim must.
//!
//! A slot's record lies in its slab. Once the slab is freed, a user's bytes may lie there and may
//! look like any record. So the slab must be kept while such a record is read or exchanged: by the
//! sub-pool's lock or, if the holder of that is stopped, by a hold, which is a hazard pointer.

use super::{Heap, Slab, Spot};
use crate::Result;
use crate::arena::format::cell::Word;
use crate::arena::format::state::{Kind, Ticket};
use crate::arena::format::{LINE, PAGE};
use crate::arena::shared::Client;
use crate::arena::shared::holds::{FROZEN, held_line};
use crate::arena::shared::lock::{Patience, unless_busy};
use crate::runtime::barrier;
use crate::sys::clock::now_ms;

/// In a sub-pool's `slabs_held`: a client may hold one of its slabs.
const SOME: u64 = 1;
/// The same, while the lock's holder looks whether that is still so.
const IN_DOUBT: u64 = 2;

/// What a hold on a slab names. A slab that ends while it is held becomes a frozen block there.
fn line_of(first_page: u32) -> u64 {
    (first_page as usize * PAGE / LINE) as u64 | FROZEN
}

impl<'a> Client<'a> {
    /// Runs `work` on the spot at `offset`, whose record is a true one until `work` returns. It
    /// does not wait for a stopped client, unless `hold` finds every hold taken.
    pub(crate) fn with_true_spot<T>(
        self,
        offset: usize,
        hold: impl FnOnce(u64) -> Result<&'a Word>,
        work: impl FnOnce(Option<Spot<'a>>) -> Result<T>,
    ) -> Result<T> {
        let (segment, sub_pool) = (self.segment, self.geometry.sub_pool_at(offset));
        let Some((spot, first)) = segment.spot(offset).and_then(|it| Some((it, it.slab?))) else {
            // The table of pages is never anything else. A slab that is there now is not the one.
            return work(segment.spot(offset).filter(|spot| spot.slab.is_none()));
        };
        if let Some(_locked) = unless_busy(self.heap(sub_pool, Patience::Brief))? {
            return work(segment.spot(offset));
        }
        let Ok(hold) = hold(line_of(first)) else {
            let _locked = self.heap(sub_pool, Patience::Full)?;
            return work(segment.spot(offset));
        };
        let head = &segment.sub_pools()[sub_pool];
        head.slabs_held.set(SOME);
        // Pairs with the fence in `keep_if_held`. Whoever ends the slab and misses the mark has
        // blanked all its records already. So a record that is not blank, in a slab that is there
        // afterwards, is in one whose end will see the mark.
        barrier::full();
        let is_in_use = spot.record.state().is_block();
        let is_same =
            |now: &Spot<'_>| now.slab == spot.slab && std::ptr::eq(now.record, spot.record);
        // One look can be torn, between a slab that missed the mark and the block that replaces it.
        // That slab is then gone, so the second look cannot be.
        let look = || segment.spot(offset).filter(is_same);
        let outcome = work(look().filter(|_| is_in_use).and_then(|_| look()));
        hold.set(0);
        head.littered.set(1);
        outcome
    }
}

impl Heap<'_> {
    /// For an empty slab that is on no list. If a client holds it, this makes it a frozen block,
    /// which a sweep frees once the hold is gone, and says so.
    #[inline]
    pub(super) fn keep_if_held(&self, slab: Slab<'_>) -> bool {
        barrier::full();
        matches!(self.head.slabs_held.get(), SOME | IN_DOUBT) && self.keep_after_scan(slab)
    }

    #[cold]
    fn keep_after_scan(&self, slab: Slab<'_>) -> bool {
        self.head.slabs_held.set(IN_DOUBT);
        // A client that takes its hold too late for the scan writes its mark after ours.
        barrier::full();
        let here = line_of(self.span.start)..line_of(self.span.end);
        let lines = self.client.holds().map(|(_, word)| held_line(word));
        let lines: Vec<_> = lines.filter(|line| here.contains(line)).collect();
        if lines.is_empty() {
            self.head.slabs_held.replace(IN_DOUBT, 0);
        }
        let is_held = lines.contains(&line_of(slab.first));
        if is_held {
            let ticket = Ticket::new(now_ms(), self.head.tickets.0.bump());
            slab.page.record.len.set(0);
            slab.page.record.set_state(Kind::Frozen.with(ticket.0));
            self.head.littered.set(1);
        }
        is_held
    }
}
