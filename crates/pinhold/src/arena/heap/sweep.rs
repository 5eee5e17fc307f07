//! Taking back what nobody uses: garbage, and blocks idle on shelves.

use super::Heap;
use crate::Result;
use crate::arena::format::LINE;
use crate::arena::format::layout::Lane;
use crate::arena::format::state::{ClientId, Kind, State, Ticket};
use crate::arena::shared::Client;
use crate::arena::shared::census::SEIZED;
use crate::arena::shared::holds::{FROZEN, Held};
use crate::arena::shared::lock::{Patience, unless_busy};
use crate::sys::clock::{CLOCK_LAG_MS, now_ms};

/// A scan of this many holds is worth making for a frozen block of any size.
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
            // Not `now`: exports go on meanwhile, however long this client is stopped.
            Kind::Exported => match Ticket(state.detail()).age(now_ms()) {
                age if expire && self.is_expired(age) => garbage.push((spot, state)),
                age => oldest = oldest.max(age),
            },
            Kind::Frozen => frozen.push((spot, state)),
            _ => {}
        })?;
        self.head.exports_since.set(now.saturating_sub(oldest));
        if !frozen.is_empty() {
            // Only now: a block is held before it is frozen.
            let held = self.frozen_held(|line| line & FROZEN != 0);
            garbage
                .extend(frozen.into_iter().filter(|(spot, _)| !held.contains(spot.frozen_line())));
        }
        for (spot, state) in garbage {
            // It may have been claimed since, or exported by an owner that then left.
            if spot.record.change(state, State::ABANDONED) {
                self.release(spot)?;
            }
        }
        Ok(())
    }

    /// Frees the frozen block at `offset` if it has no view left. New views need this lock.
    pub(crate) fn release_unless_viewed(&self, offset: usize) -> Result<()> {
        let Some(spot) = self.block(offset, Kind::Frozen) else { return Ok(()) };
        if self.client.scan_len() > SHORT_SCAN.max(spot.capacity / LINE) {
            // A scan for each of many views would be quadratic. A sweep makes one for them all.
            self.head.littered.set(1);
            return Ok(());
        }
        let line = spot.frozen_line();
        let is_viewed = self.frozen_held(|held| *held == line).contains(line);
        if is_viewed { Ok(()) } else { self.release(spot) }
    }

    /// A scan, which the next sweep repeats if it gave no answer.
    fn frozen_held(&self, wanted: impl Fn(&u64) -> bool) -> Held {
        let held = self.client.held_among(wanted);
        if matches!(held, Held::Unknown) {
            self.head.littered.set(1);
        }
        held
    }
}

impl Client<'_> {
    /// Frees the blocks on a lane's shelves, and says whether it could reach them all. The
    /// lane's thread needs to do nothing, so it may be stopped.
    pub(crate) fn clear_shelves(self, lane: &Lane, patience: Patience) -> Result<bool> {
        let mut stuck = Vec::new();
        for place in lane.shelves.as_flattened() {
            let word = place.get();
            if word == 0 {
                continue;
            }
            let sub_pool = self.geometry.sub_pool_at(word as usize);
            if stuck.contains(&sub_pool) {
                continue;
            }
            // Taking the lock also settles a place that is seized already.
            let Some(heap) = unless_busy(self.heap(sub_pool, patience))? else {
                stuck.push(sub_pool);
                continue;
            };
            if word & SEIZED == 0 && place.replace(word, word | SEIZED) {
                let spot = heap.block(word as usize, Kind::Owned);
                let released = spot.map_or(Ok(()), |spot| heap.release(spot));
                place.set(0);
                released?;
            }
        }
        Ok(stuck.is_empty())
    }
}
