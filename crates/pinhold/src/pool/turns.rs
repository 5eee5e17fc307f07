//! Sharing a budget: when a request stands behind those that wait, and what a pool gives up.

use std::ptr;

use super::stock::Stock;
use crate::domain::{Arrival, Need, Tenant};

/// Which free buffers a request may take.
pub(super) enum Admission {
    Any,
    /// This earlier waiter needs room, which comes only if this pool's slabs fall idle. So the
    /// request may take only buffers of slabs that are in use anyway.
    Backfill(Arrival),
    /// An earlier waiter wants a buffer of the same class.
    None,
}

impl Stock {
    pub(super) fn admission(&self, class: usize, arrival: Arrival) -> Admission {
        let within_reserve = || {
            let reserve = self.account.reserve();
            let free = (0..self.classes.len()).map(|c| self.in_depots(c) * self.classes[c].size);
            let out = self.account.pinned().saturating_sub(free.sum());
            self.account.pinned() <= reserve || out + self.classes[class].size <= reserve
        };
        if self.device().budget.queue().has_earlier_in(self.wait_list(class), arrival) {
            return Admission::None;
        }
        let applies = |_: &Arrival| {
            !self.settings.keep_keys && (self.is_behind_its_own(arrival) || !within_reserve())
        };
        self.first_in_need(arrival).filter(applies).map_or(Admission::Any, Admission::Backfill)
    }

    /// Whether a request that does not wait would get a free buffer of the class.
    pub(super) fn has_free(&self, class: usize) -> bool {
        let seems_free = self.seems_free(class);
        if !seems_free || !self.device().budget.queue().is_occupied() {
            return seems_free;
        }
        let mut locked = self.books();
        match self.admission(class, Arrival::LAST) {
            Admission::Any => true,
            Admission::Backfill(waiter) => {
                self.bins_of(class).any(|bin| locked.shelf_to_backfill_from(bin, waiter).is_some())
            }
            Admission::None => false,
        }
    }

    /// The first earlier waiter that needs room which this pool could give.
    fn first_in_need(&self, arrival: Arrival) -> Option<Arrival> {
        self.device().budget.queue().first_hungry(self.domain.id, arrival, |_| true)
    }

    /// Whether an earlier waiter of this pool needs room. Not even the reserve lets a request pass.
    fn is_behind_its_own(&self, arrival: Arrival) -> bool {
        let queue = self.device().budget.queue();
        queue.first_hungry(self.domain.id, arrival, |pool| pool == self.id()).is_some()
    }

    /// Returns the unused reserve, after giving up idle slabs if that can raise it to `cost`.
    fn room_in_reserve(&self, cost: usize) -> usize {
        let account = &*self.account;
        if cost > account.unused_reserve() && cost <= account.reserve() {
            self.device().budget.giving_up(|| {
                let bytes = account.pinned().saturating_sub(account.reserve() - cost);
                self.give_up(&Need { bytes, domain: None, account })
            });
        }
        account.unused_reserve()
    }

    /// The most that a request which needs `cost` may register, or `None` if it must stand back.
    pub(super) fn allowance(&self, cost: usize, arrival: Arrival) -> Option<usize> {
        if self.first_in_need(arrival).is_none() {
            return Some(self.account.ceiling());
        }
        let room = (!self.is_behind_its_own(arrival)).then(|| self.room_in_reserve(cost));
        room.filter(|&room| cost <= room)
    }
}

impl Tenant for Stock {
    fn give_up(&self, need: &Need<'_>) -> usize {
        // Inside its reserve, a pool gives way only to its own other classes.
        let spare = match ptr::eq(need.account, &*self.account) {
            true => usize::MAX,
            false => self.account.pinned().saturating_sub(self.account.reserve()),
        };
        if spare == 0 || self.settings.keep_keys || !self.device().can_help(need) {
            return 0;
        }
        loop {
            let idle = self.books().remove_idle(need.bytes, spare);
            // A slab that a lookup holds frees nothing yet, so another slab has to go.
            if let (cost, true) = self.end_slabs(idle) {
                return cost.min(spare);
            }
        }
    }
}
