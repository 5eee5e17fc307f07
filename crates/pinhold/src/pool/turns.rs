//! Sharing a budget: when a request stands behind those that wait, and what a pool gives up.

use std::ptr;

use super::stock::Stock;
use crate::domain::{Arrival, Need, Tenant, WaitListId};

impl Stock {
    /// What names this pool in the budget's queue.
    pub(super) fn id(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    pub(super) fn lane(&self, class: usize) -> WaitListId {
        (self.id(), class)
    }

    /// Whether a free buffer of the class must be left for, or to drain for, an earlier waiter.
    pub(super) fn must_stand_back(&self, class: usize, ticket: Arrival) -> bool {
        let queue = self.device().budget.queue();
        let within_reserve = || {
            let reserve = self.account.reserve();
            let free = (0..self.classes.len()).map(|c| self.in_depots(c) * self.classes[c].size);
            let out = self.account.pinned().saturating_sub(free.sum());
            self.account.pinned() <= reserve || out + self.classes[class].size <= reserve
        };
        queue.has_earlier_in(self.lane(class), ticket)
            || !self.settings.keep_keys
                && self.is_behind_any(ticket)
                && (self.is_behind_its_own(ticket) || !within_reserve())
    }

    /// Whether an earlier waiter needs room that this pool could give.
    fn is_behind_any(&self, ticket: Arrival) -> bool {
        self.device().budget.queue().has_earlier_hungry(self.domain.id, ticket, |_| true)
    }

    /// Whether an earlier waiter of this pool needs room. The reserve is no way past that one.
    fn is_behind_its_own(&self, ticket: Arrival) -> bool {
        let queue = self.device().budget.queue();
        queue.has_earlier_hungry(self.domain.id, ticket, |pool| pool == self.id())
    }

    /// The unused reserve, after idle slabs were given up to make it `cost` if they can.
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
    pub(super) fn allowance(&self, cost: usize, ticket: Arrival) -> Option<usize> {
        if !self.is_behind_any(ticket) {
            return Some(self.account.ceiling());
        }
        let room = (!self.is_behind_its_own(ticket)).then(|| self.room_in_reserve(cost));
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
        self.shrink(need.bytes, spare).min(spare)
    }
}
