//! A flight from its start to its end, and the room that it books in the cache.

use std::mem;
use std::sync::Condvar;

use super::entries::{Entries, LockedEntries};
use super::flight::{Flight, Miss, Width};
use crate::memory::mappings::{self, Step};

/// A cache may have this many entries however scarce mappings are.
const FEW: usize = 64;

/// One thread's flight. Dropping this ends the flight, so the cache's lock must be free by then.
pub(super) struct Booking<'a> {
    entries: &'a Entries,
    serial: u64,
}

impl<'a> Booking<'a> {
    pub(super) fn start(locked: &mut LockedEntries<'a>, miss: &Miss, width: &Width) -> Self {
        let serial = locked.serial();
        locked.list.flights.push(Flight::new(serial, miss, width));
        Self { entries: locked.entries, serial }
    }

    fn index(&self, locked: &LockedEntries<'_>) -> usize {
        let index = locked.list.flights.iter().position(|flight| flight.serial == self.serial);
        index.expect("only its own thread ends a flight")
    }

    /// Evicts until the flight fits the cache's limits, and books it. False means that it cannot.
    pub(super) fn book(&self, cost: usize) -> bool {
        self.book_evicting(cost, (0, 0))
    }

    /// The same, but the flight must also fit the budget and the registrar, with nothing taken from
    /// their other users. So a whole block that cannot fit evicts nothing.
    pub(super) fn book_within_budget(&self, cost: usize) -> bool {
        let (device, account) = (&self.entries.domain.device, &self.entries.domain.account);
        let regions = (device.regions() + 1).saturating_sub(device.limits.max_regions());
        self.book_evicting(cost, (regions, cost.saturating_sub(account.room())))
    }

    /// Evicts at least that many entries and bytes.
    fn book_evicting(&self, cost: usize, (least_regions, least_bytes): (usize, usize)) -> bool {
        let (entries, device) = (self.entries, &self.entries.domain.device);
        let may_grow = entries.settings.max_regions != usize::MAX
            || !device.limits.may_split_mappings
            || mappings::allows(Step::Region);
        let mut locked = entries.lock();
        let index = self.index(&locked);
        locked.list.flights[index].cost = None;
        let booked = locked.list.flights.iter().filter_map(|flight| flight.cost);
        let (count, bytes) = booked.fold((1, cost), |(n, sum), it| (n + 1, it.saturating_add(sum)));
        // The bound is fixed when mappings become scarce. Eviction takes whole batches, so a bound
        // that followed the length would empty the cache.
        let stopped_at = locked.list.stopped_at.unwrap_or(locked.len().max(FEW));
        locked.list.stopped_at = (!may_grow).then_some(stopped_at);
        let max_regions = if may_grow { entries.settings.max_regions } else { stopped_at };
        let regions = (locked.len() + count).saturating_sub(max_regions);
        let bytes = locked
            .list
            .clock
            .bytes()
            .saturating_add(bytes)
            .saturating_sub(entries.settings.max_bytes);
        let bytes = bytes.max(cost.saturating_sub(device.room_to_share()));
        let fits = locked.make_room(regions.max(least_regions), bytes.max(least_bytes));
        locked.list.flights[index].cost = fits.then_some(cost);
        locked.finish();
        fits
    }

    /// Ends the flight, and returns whether its result may be kept.
    pub(super) fn finish(self, locked: &mut LockedEntries<'_>) -> bool {
        !mem::ManuallyDrop::new(self).end(locked).spoiled
    }

    fn end(&self, locked: &mut LockedEntries<'_>) -> Flight {
        self.entries.changed.wake(Condvar::notify_all);
        let index = self.index(locked);
        locked.list.flights.swap_remove(index)
    }
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        self.end(&mut self.entries.lock());
    }
}
