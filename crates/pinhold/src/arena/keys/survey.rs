//! Choosing a place whose values are to be evicted. A survey takes no lock and frees nothing.
//!
//! A place is one slot, or a run of extents, that has room for the new block. Its age is the
//! harmonic mean of its bytes' ages. So free bytes cost nothing, and a few values that are in use
//! do not protect many that are not.
//!
//! The choice is CLOCK with times in place of reference bits, and then sampled LRU. The hand goes
//! round in the order of addresses, and stops at a place that was last used no later than the
//! horizon. If it finds none nearby, the oldest of some random places is taken. The horizon moves
//! towards the time of each choice. So the work depends on the block's size, not on the arena's.

use std::cell::Cell;
use std::ops::Range;

use super::entry::Glimpse;
use crate::arena::format::{BlockState, Kind, PAGE, hash};
use crate::arena::heap::{Extent, Shape, Spot};
use crate::arena::shared::{Protected, Segment};

/// The most places that the hand looks at, and the most that are looked at in all.
const HAND_LOOKS: u64 = 16;
const LOOKS: u64 = 64;
/// After each this many looks, a place that is one tick younger will do.
const LOOKS_PER_TICK: u64 = 8;
/// Places with many blocks get fewer looks. The hand stops after this many blocks, and the random
/// looks after four times as many, once they have found `FEWEST_SAMPLES` places.
const HAND_BLOCKS: usize = 1024;
const FEWEST_SAMPLES: usize = 8;
/// The hand's places are young if a random place is this many times as old.
const YOUNG: f64 = 4.0;
/// How many pages a random look goes back, at least, for the start of an extent.
const REACH: u32 = 256;

pub(crate) struct Place {
    pub(super) pages: Range<u32>,
    /// The offset of the only block that has to go, if that is a slot.
    pub(super) slot: Option<usize>,
    /// The pages that remain once the block has its own. Tables only move, and so do not count.
    pub(super) spare: u32,
    /// In ticks of the clock. It is infinite if the place is free.
    age: f64,
}

/// A run that is long enough for a block only if tables leave it.
pub(super) struct Obstructed {
    pub(super) pages: Range<u32>,
    /// Whether the arena has too few other pages for the tables, so that the whole index must go.
    pub(super) empties_index: bool,
}

/// A search for a place for one block.
#[derive(Clone)]
pub(crate) struct Survey<'a> {
    segment: &'a Segment,
    shape: Shape,
    protected: &'a Protected,
    /// Keys that start with this are not evicted.
    spared: Option<&'a [u8]>,
    /// Pages that are meant for another block.
    taken: Range<u32>,
    now: u64,
    visits: Cell<usize>,
}

impl<'a> Survey<'a> {
    pub(crate) fn new(
        segment: &'a Segment,
        shape: Shape,
        protected: &'a Protected,
        spared: Option<&'a [u8]>,
    ) -> Self {
        let now = segment.header().reader.clock.get();
        Self { segment, shape, protected, spared, taken: 0..0, now, visits: Cell::new(0) }
    }

    /// The search for a further block, once `pages` are taken.
    pub(super) fn beside(&self, pages: &Range<u32>, shape: Shape) -> Self {
        Self { shape, taken: pages.clone(), visits: Cell::new(0), ..self.clone() }
    }

    /// The entry that a block belongs to, if that may be evicted.
    pub(super) fn evictable(&self, state: BlockState) -> Option<Glimpse<'a>> {
        self.visits.set(self.visits.get() + 1);
        let line = state.detail();
        let is_unread = state.kind() == Kind::Keyed && !self.protected.contains(line);
        let entry = is_unread.then(|| Glimpse::at(self.segment, line))??;
        (!self.spared.is_some_and(|prefix| entry.key_starts_with(prefix))).then_some(entry)
    }

    /// The ticks since an entry's last use. A time in the future is damage, and counts as long ago.
    fn age_of(&self, entry: &Glimpse<'_>) -> u64 {
        self.now.checked_sub(entry.used()).unwrap_or(self.now)
    }

    /// Whether a block is a value that may be evicted, and that has at least that `age`.
    pub(super) fn is_value_of_age(&self, spot: Spot<'_>, state: BlockState, age: u64) -> bool {
        let entry = self.evictable(state);
        entry.is_some_and(|entry| entry.value().start == spot.offset && self.age_of(&entry) >= age)
    }

    /// The age from which the hand evicts.
    pub(super) fn ripe_age(&self) -> u64 {
        self.now.saturating_sub(self.segment.header().writer.horizon.get())
    }

    /// What evicting a block loses: its bytes, by their recency. A key takes its value with it,
    /// which is counted here unless the value starts in `near`, where it is counted by itself.
    fn loss(&self, spot: Spot<'_>, state: BlockState, near: &Range<usize>) -> Option<f64> {
        let entry = self.evictable(state)?;
        let value = entry.value();
        let is_counted = value.start == spot.offset || near.contains(&value.start);
        let bytes = spot.capacity + if is_counted { 0 } else { value.len() };
        Some(bytes as f64 / (self.age_of(&entry) as f64 + 1.0))
    }

    /// The oldest slot of a slab of the block's own class, or the first that is ripe.
    fn slot_in(&self, extent: Extent) -> Option<Place> {
        let (mut best, ripe) = (None::<(usize, f64)>, self.ripe_age() as f64 - 0.5);
        for (spot, state) in self.segment.blocks_of(extent)? {
            let Some(loss) = self.loss(spot, state, &(0..0)) else { continue };
            let age = spot.capacity as f64 / loss - 1.0;
            if best.is_none_or(|(_, oldest)| age > oldest) {
                best = Some((spot.offset, age));
            }
            if age >= ripe {
                break;
            }
        }
        let pages = extent.first..extent.end();
        best.map(|(offset, age)| Place { pages, slot: Some(offset), spare: 0, age })
    }

    /// The bytes of an extent that can be evicted or are free, and what evicting them loses.
    fn weigh(&self, extent: Extent, near: &Range<usize>) -> Option<(usize, f64)> {
        let (mut bytes, mut loss) = (extent.pages as usize * PAGE, 0.0);
        match extent.state.kind() {
            Kind::Blank | Kind::Tail => return None,
            // Moving a table is about as bad as evicting a page that is in use.
            Kind::Index => return Some((0, PAGE as f64)),
            Kind::Slab => bytes = self.segment.slab(extent.first)?.capacity(),
            _ => {}
        }
        for (spot, state) in self.segment.blocks_of(extent)? {
            loss += self.loss(spot, state, near)?;
        }
        Some((bytes, loss))
    }

    /// The place of `wanted` pages that starts with the extent at `first`, or with free pages just
    /// before it. Otherwise the error is the first page where a place could start.
    fn place_at(&self, first: u32, wanted: u32) -> Result<Place, u32> {
        let (segment, payload) = (self.segment, self.segment.payload_pages());
        let head = segment.extent_at(first).ok_or(payload.end)?;
        if self.shape.lies_in(head.state) && !self.taken.contains(&first) {
            return self.slot_in(head).ok_or(head.end());
        }
        let is_usable = |free: &u32| payload.contains(free) && !self.taken.contains(free);
        let free = segment.free_ending_at(first).filter(is_usable);
        let sub_pool_of = |page: u32| segment.geometry.sub_pool_at(page as usize * PAGE);
        // A slab cannot span sub-pools.
        let can_reach = |from: u32, to: u32| {
            self.shape.has_own_extent() || sub_pool_of(from) == sub_pool_of(to)
        };
        let start = free.filter(|&free| can_reach(free, first)).unwrap_or(first);
        // A table at the start adds no room, and its cost would hide the values behind it.
        if head.state == BlockState::INDEX && start == first {
            return Err(head.end());
        }
        let near = start as usize * PAGE..(start as usize + wanted as usize) * PAGE;
        let (mut room, mut bytes, mut loss) = (0, 0, 0.0);
        for extent in segment.chain_from(start) {
            if !can_reach(start, extent.first) {
                return Err(extent.first.max(first + 1));
            }
            let weight = self.weigh(extent, &near).filter(|_| !self.taken.contains(&extent.first));
            let (its_bytes, its_loss) = weight.ok_or(extent.end().max(first + 1))?;
            (bytes, loss) = (bytes + its_bytes, loss + its_loss);
            room += if its_bytes == 0 { 0 } else { extent.pages };
            // A value that crosses the border may have room for a slab on its far side.
            let reaches =
                || can_reach(start, start + wanted - 1) || !can_reach(start, extent.end() - wanted);
            if room >= wanted && reaches() {
                // A slab is as long as there is room for, up to its ample length.
                let spare = room.checked_sub(self.shape.ample_run()).unwrap_or(room - wanted);
                let (pages, age) = (start..extent.end(), bytes as f64 / loss - 1.0);
                return Ok(Place { pages, slot: None, spare, age });
            }
        }
        Err(payload.end)
    }

    /// The first page of the extent under the hand.
    pub(super) fn hand(&self) -> u32 {
        let hand = u32::try_from(self.segment.header().writer.hand.get()).ok();
        let start = hand.and_then(|hand| self.segment.start_of(hand, u32::MAX));
        start.unwrap_or(self.segment.payload_pages().start)
    }

    /// The place at a random page, if there is one.
    fn sample(&self, seed: u64, look: u64, wanted: u32) -> Option<Place> {
        let payload = self.segment.payload_pages();
        let page = payload.start + (hash(seed, &look.to_le_bytes()) % payload.len() as u64) as u32;
        let first = self.segment.start_of(page, REACH.max(wanted.saturating_mul(4)))?;
        self.place_at(first, wanted).ok()
    }

    /// Looks at a bounded number of places, and returns the best. The caller has the keys locked.
    pub(super) fn choose(&self) -> Option<Place> {
        let (head, payload) = (&self.segment.header().writer, self.segment.payload_pages());
        let (wanted, ripe, mut hand) = (self.shape.ample_run(), self.ripe_age(), self.hand());
        let seed = head.evictions.get() ^ u64::from(hand) << 32;
        let (mut by_hand, mut sampled, mut samples) = (None::<Place>, None::<Place>, 0);
        for look in 0..LOOKS {
            let (place, best) = if look < HAND_LOOKS && self.visits.get() < HAND_BLOCKS {
                let place = self.place_at(hand, wanted);
                hand = place.as_ref().map_or_else(|&next| next, |place| place.pages.end);
                hand = if hand < payload.end { hand } else { payload.start };
                (place.ok(), &mut by_hand)
            } else {
                (self.sample(seed, look, wanted).inspect(|_| samples += 1), &mut sampled)
            };
            if place.as_ref().map(|place| place.age) > best.as_ref().map(|best| best.age) {
                *best = place;
            }
            let is_spent = samples >= FEWEST_SAMPLES && self.visits.get() >= 4 * HAND_BLOCKS;
            let will_do = ripe.saturating_sub(look / LOOKS_PER_TICK);
            if is_spent || best.as_ref().is_some_and(|best| best.ticks() >= will_do) {
                break;
            }
        }
        let best = match (by_hand, sampled) {
            (Some(own), Some(other)) if other.age > own.age => {
                // What the hand passes stays for another lap, so it passes few old places.
                hand = if own.age * YOUNG < other.age { hand } else { own.pages.end };
                Some(other)
            }
            (Some(own), _) => {
                // The hand stays on a slab, which may have more old slots.
                hand = if own.slot.is_some() { own.pages.start } else { own.pages.end };
                Some(own)
            }
            (None, other) => other,
        };
        head.hand.set(hand.into());
        let age = best.as_ref()?.ticks();
        // One stray value that is very old says little about the rest.
        let ripe = if age > ripe { ripe.saturating_add(1) } else { age.midpoint(ripe) };
        head.horizon.set(self.now.saturating_sub(ripe));
        best
    }

    /// The smallest place that starts at page `first`, if there still is one.
    pub(super) fn confirm(&self, first: u32) -> Option<Place> {
        let place = self.place_at(first, self.shape.run()).ok()?;
        self.segment.header().writer.hand.set(place.pages.end.into());
        Some(place)
    }

    /// Goes round the whole arena if need be, and returns the first page of a place, however young,
    /// or of an obstructed run. `None` means that evicting cannot make room for the block.
    pub(crate) fn lap(&self) -> Option<u32> {
        self.first_place().or_else(|| self.obstructed(0).map(|run| run.pages.start))
    }

    /// The first page of the first place from the hand on.
    pub(super) fn first_place(&self) -> Option<u32> {
        let (hand, payload) = (self.hand(), self.segment.payload_pages());
        [hand..payload.end, payload.start..hand].into_iter().find_map(|mut pages| {
            while !pages.is_empty() {
                match self.place_at(pages.start, self.shape.run()) {
                    Ok(_) => return Some(pages.start),
                    Err(next) => pages.start = next,
                }
            }
            None
        })
    }

    /// The first page of the last place that starts at `page` or before.
    #[cold]
    pub(super) fn last_place(&self, page: u32) -> Option<u32> {
        let start_of = |page: u32| self.segment.start_of(page, u32::MAX);
        std::iter::successors(start_of(page), |first| start_of(first.checked_sub(1)?))
            .find(|&first| self.place_at(first, self.shape.run()).is_ok())
    }

    /// The first run that has room for the block without its tables, if those can leave it and
    /// `extra` pages remain. This reads the whole arena.
    pub(super) fn obstructed(&self, extra: u32) -> Option<Obstructed> {
        let (segment, wanted) = (self.segment, self.shape.run());
        if segment.depth() == 0 || !self.shape.has_own_extent() || self.spared.is_some() {
            return None;
        }
        let mut start = segment.payload_pages().start;
        let (mut pages, mut room, mut tables) = (None, 0, 0);
        for extent in segment.chain_from(start) {
            match self.weigh(extent, &(0..0)) {
                None => start = extent.end(),
                Some((0, _)) => tables += extent.pages,
                Some(_) => room += extent.pages,
            }
            pages = pages.or((extent.end() - start >= wanted).then(|| start..extent.end()));
        }
        let empties_index = room < wanted + extra;
        let can_empty = || room + tables >= wanted + extra && !self.protected.has_entries();
        pages
            .filter(|_| !empties_index || can_empty())
            .map(|pages| Obstructed { pages, empties_index })
    }
}

impl Place {
    pub(super) fn ticks(&self) -> u64 {
        self.age.round() as u64
    }
}
