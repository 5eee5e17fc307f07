//! Taking back what nobody uses: garbage, and blocks idle on shelves.

use super::locked::Heap;
use crate::Result;
use crate::arena::format::{BlockState, ClientId, Kind, LINE, Lane, Ticket};
use crate::arena::shared::{Client, FROZEN, Patience, Protected, shelf, unless_busy};
use crate::sys::clock::{CLOCK_LAG_MS, now_ms};

/// A scan of this many hazards is worth making for a frozen block of any size.
const SHORT_SCAN: usize = 16 << 10;

impl Heap<'_> {
    /// Whether a sweep could find blocks that their owners or readers left behind.
    pub(crate) fn has_garbage(&self) -> bool {
        self.head.littered.get() != 0
            || self.head.swept_deaths.get() != self.client.header().census.deaths.get()
    }

    fn is_expired(&self, age: u64) -> bool {
        let timeout = self.client.geometry.claim_timeout_ms;
        timeout == 0 || age >= timeout.saturating_add(CLOCK_LAG_MS)
    }

    /// Frees garbage, and with `expire` also exports that nobody claimed in time. It walks the
    /// sub-pool only if it could find either, so asking a full arena again and again is cheap.
    pub(crate) fn sweep(&self, expire: bool) -> Result<()> {
        let now = now_ms();
        let expire = expire
            && self.head.tickets.0.get() != 0
            && self.is_expired(now.abs_diff(self.head.exports_since.get()));
        if !expire && !self.has_garbage() {
            return Ok(());
        }
        // If this client dies from here on, the repair calls for another sweep.
        self.head.swept_deaths.set(self.client.header().census.deaths.get());
        self.head.littered.replace(self.head.littered.get(), 0);
        self.release_orphan()?;
        let (mut garbage, mut frozen, mut oldest) = (Vec::new(), Vec::new(), 0);
        self.each_block(|spot, state| match state.kind() {
            Kind::Owned if !self.client.is_seated(ClientId(state.detail())) => {
                garbage.push((spot, state));
            }
            // The clock is read again, since exports go on however long this client is stopped.
            Kind::Exported => match Ticket(state.detail()).age(now_ms()) {
                age if expire && self.is_expired(age) => garbage.push((spot, state)),
                age => oldest = oldest.max(age),
            },
            Kind::Frozen => frozen.push((spot, state)),
            _ => {}
        })?;
        self.head.exports_since.set(now.saturating_sub(oldest));
        if !frozen.is_empty() {
            // The scan follows the walk, because a block gets its hazard before it is frozen.
            let protected = self.protected_frozen(|line| line & FROZEN != 0);
            garbage.extend(
                frozen.into_iter().filter(|(spot, _)| !protected.contains(spot.frozen_line())),
            );
        }
        for (spot, state) in garbage {
            // The block may have been claimed since, or exported by an owner that then left.
            if spot.record.change(state, BlockState::ABANDONED) {
                self.release(spot)?;
            }
        }
        Ok(())
    }

    /// Scans the hazards. If the scan gives no answer, it calls for another sweep.
    fn protected_frozen(&self, wanted: impl Fn(&u64) -> bool) -> Protected {
        let protected = self.client.protected_among(wanted);
        if matches!(protected, Protected::Unknown) {
            self.head.littered.set(1);
        }
        protected
    }
}

impl Client<'_> {
    /// Frees the frozen block on `line` if it has no view left. No view can be added meanwhile,
    /// because that needs the sub-pool's lock too.
    pub(crate) fn free_unless_viewed(self, line: u64) -> Result<()> {
        let offset = (line & !FROZEN) as usize * LINE;
        let Some(heap) = self.heap_or_litter(self.geometry.sub_pool_at(offset))? else {
            return Ok(());
        };
        let Some(spot) = heap.block(offset, Kind::Frozen) else { return Ok(()) };
        if self.scan_len() > SHORT_SCAN.max(spot.capacity / LINE) {
            // A scan for each of many views would be quadratic. A sweep makes one for them all.
            heap.head.littered.set(1);
            return Ok(());
        }
        let is_viewed = heap.protected_frozen(|other| *other == line).contains(line);
        if is_viewed { Ok(()) } else { heap.release(spot) }
    }

    /// Seizes and frees the blocks on a lane's shelves, and says whether no sub-pool was too busy.
    /// The lane's thread takes no part, so it may be stopped.
    pub(crate) fn clear_shelves(self, lane: &Lane, patience: Patience) -> Result<bool> {
        let mut stuck = Vec::new();
        shelf::begin_clearing(lane);
        for place in lane.shelves.as_flattened() {
            let word = place.get();
            if word == 0 {
                continue;
            }
            let sub_pool = self.geometry.sub_pool_at(word as usize);
            if stuck.contains(&sub_pool) {
                continue;
            }
            // Taking the lock also finishes a seizure that another client has begun.
            let Some(heap) = unless_busy(self.heap(sub_pool, patience))? else {
                stuck.push(sub_pool);
                continue;
            };
            let free = || heap.block(word as usize, Kind::Owned).map(|spot| heap.release(spot));
            shelf::seize(place, word, free).flatten().transpose()?;
        }
        if stuck.is_empty() {
            shelf::end_clearing(lane);
        }
        Ok(stuck.is_empty())
    }

    /// Clears the shelves that have been stocked since they were last cleared.
    pub(crate) fn clear_stocked_shelves(self, patience: Patience) -> Result<()> {
        let census = &self.header().census;
        let (stockings, mut is_whole) = (census.stockings.get(), true);
        if stockings != census.stockings_cleared.get() {
            for lane in self.used_lanes().iter().filter(|lane| shelf::may_be_stocked(lane)) {
                is_whole &= self.clear_shelves(lane, patience)?;
            }
            is_whole.then(|| census.stockings_cleared.set(stockings));
        }
        Ok(())
    }
}
