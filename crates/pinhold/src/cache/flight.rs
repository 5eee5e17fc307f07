//! Registrations that are under way. They count against the limits, and misses that one will serve
//! wait for it.

use std::mem;
use std::ops::Range;

use super::entries::Locked;
use super::plan::{Miss, overlap, pages, within};
use super::shared::Shared;
use crate::memory::map_count::{self, Step};
use crate::{Access, Result};

/// A cache may have this many entries however scarce mappings are.
const FEW: usize = 64;

pub(super) struct Flight {
    serial: u64,
    range: Range<usize>,
    /// The part of it that was needed. Nobody waits for the rest, which is only a guess.
    least: Range<usize>,
    access: Access,
    /// What it has booked against the limits, once it has.
    cost: Option<usize>,
    /// The range was invalidated meanwhile, so the result must not be kept.
    spoiled: bool,
}

impl Flight {
    pub(super) fn spoil_if_in(&mut self, range: &Range<usize>) {
        self.spoiled |= overlap(&self.range, range);
    }

    fn will_serve(&self, miss: &Miss) -> bool {
        match self.access.is_remote() {
            true => self.access == miss.access && self.range == miss.asked,
            false => self.access.can_stand_in_for(miss.access) && within(&miss.asked, &self.least),
        }
    }
}

impl<'a> Locked<'a> {
    /// Gives the lock back if no flight will serve `miss` or is in its way. Otherwise it waits for
    /// that flight's end.
    pub(super) fn unless_in_flight(self, miss: &Miss) -> Result<Option<Self>> {
        let exclusive = !self.shared.domain.device.limits.allows_overlap();
        let in_the_way = |flight: &&Flight| {
            flight.will_serve(miss)
                || exclusive && overlap(&pages(&flight.range), &pages(&miss.asked))
        };
        let Some(serial) = self.entries.flights.iter().find(in_the_way).map(|f| f.serial) else {
            return Ok(Some(self));
        };
        self.sleep(|entries| entries.flights.iter().any(|flight| flight.serial == serial))?;
        Ok(None)
    }

    /// Starts a flight. The lock must be released before the result is dropped.
    pub(super) fn take_off(&mut self, miss: &Miss, range: Range<usize>) -> Landing<'a> {
        let (serial, least, access) = (self.serial(), miss.least.clone(), miss.access);
        let flight = Flight { serial, range, least, access, cost: None, spoiled: false };
        self.entries.flights.push(flight);
        Landing { shared: self.shared, serial }
    }
}

/// Ends a flight when dropped, however its thread leaves.
pub(super) struct Landing<'a> {
    shared: &'a Shared,
    serial: u64,
}

impl Landing<'_> {
    fn index(&self, locked: &Locked<'_>) -> usize {
        let index = locked.entries.flights.iter().position(|flight| flight.serial == self.serial);
        index.expect("only its own thread lands a flight")
    }

    /// Evicts until the flight fits the limits, and books it. False means that it cannot.
    pub(super) fn book(&self, cost: usize) -> bool {
        let (shared, device) = (self.shared, &self.shared.domain.device);
        let may_grow = shared.max_regions != usize::MAX
            || !device.limits.may_split_mappings()
            || map_count::allows(Step::Entry);
        let mut locked = shared.lock();
        let booked = locked.entries.flights.iter().filter_map(|flight| flight.cost);
        let (count, bytes) = booked.fold((1, cost), |(n, sum), it| (n + 1, it.saturating_add(sum)));
        // Eviction takes whole batches, so a bound that followed the length would empty the cache.
        let stopped_at = locked.entries.stopped_at.unwrap_or(locked.len().max(FEW));
        locked.entries.stopped_at = (!may_grow).then_some(stopped_at);
        let max_regions = if may_grow { shared.max_regions } else { stopped_at };
        let regions = (locked.len() + count).saturating_sub(max_regions);
        let bytes = locked.entries.bytes.saturating_add(bytes).saturating_sub(shared.max_bytes);
        let bytes = bytes.max(cost.saturating_sub(device.room_to_share()));
        let fits = locked.make_room(regions, bytes);
        let index = self.index(&locked);
        locked.entries.flights[index].cost = fits.then_some(cost);
        // What fails to deregister is logged and counted, and is no fault of this flight.
        let _ = locked.finish();
        fits
    }

    /// Ends the flight, and returns whether its result may be kept.
    pub(super) fn land(self, locked: &mut Locked<'_>) -> bool {
        !mem::ManuallyDrop::new(self).end(locked).spoiled
    }

    fn end(&self, locked: &mut Locked<'_>) -> Flight {
        locked.wake_sleepers();
        let index = self.index(locked);
        locked.entries.flights.swap_remove(index)
    }
}

impl Drop for Landing<'_> {
    fn drop(&mut self) {
        self.end(&mut self.shared.lock());
    }
}
