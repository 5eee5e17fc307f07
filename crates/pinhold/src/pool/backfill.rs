//! Backfilling: which free buffers a request may take while an earlier waiter needs room.
//!
//! The waiter needs slabs to fall idle. A slab is *busy* while it has a buffer out that no request
//! got by passing the waiter, and only busy slabs give their free buffers to later requests. So
//! long-lived buffers starve nobody, and a slab drains at most one buffer's lifetime later than if
//! all requests had stood back.

use super::books::LockedBooks;
use super::depot::Shelf;
use super::id::BufferId;
use super::stock::Bin;
use crate::Result;
use crate::domain::Arrival;

impl LockedBooks<'_> {
    fn is_in_busy_slab(&mut self, id: BufferId) -> bool {
        self.slab_of(id).is_some_and(|slab| slab.idle + slab.backfilled.len() < slab.buffers)
    }

    /// The shelf of `bin` whose next buffer may pass `waiter`, if there is one. Buffers that may not
    /// are set aside, so each is looked at once.
    pub(super) fn shelf_to_backfill_from(&mut self, bin: &Bin, waiter: Arrival) -> Option<Shelf> {
        self.count_idle();
        if self.books.passed != Some(waiter) {
            self.end_backfilling();
            self.books.passed = Some(waiter);
        }
        let top = |shelf| bin.depot.take(shelf, &mut [BufferId::default()]).first().copied();
        while let Some(id) = top(Shelf::Returned) {
            if self.is_in_busy_slab(id) {
                bin.depot.give_one(Shelf::Returned, id);
                return Some(Shelf::Returned);
            }
            bin.depot.give_one(Shelf::Draining, id);
        }
        // A slab's fresh buffers are taken in order, so only the next one is looked at. Those from
        // idle threads are in no order, and may have to wait for the slab of the next one to drain.
        let fresh = top(Shelf::Fresh)?;
        bin.depot.give_one(Shelf::Fresh, fresh);
        self.is_in_busy_slab(fresh).then_some(Shelf::Fresh)
    }

    /// Takes a buffer of `bin` for a request that passes `waiter`.
    pub(super) fn backfill(&mut self, bin: &Bin, waiter: Arrival) -> Result<Option<BufferId>> {
        let Some(shelf) = self.shelf_to_backfill_from(bin, waiter) else { return Ok(None) };
        let taken = self.take_from(bin, &[shelf])?;
        Ok(taken.inspect(|&id| _ = self.slab_of(id).map(|slab| slab.backfilled.insert(id))))
    }
}
