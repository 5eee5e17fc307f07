//! Evicting the values in one place, and taking that place for a new block.
//!
//! The place's sub-pools stay locked from the first removal until the block is made, so nobody else
//! takes the room. If the block cannot be made, nothing is evicted.

use std::ops::Range;
use std::thread;

use super::entry::Entry;
use super::survey::{Obstructed, Place, Survey};
use super::write::LockedKeys;
use crate::Result;
use crate::arena::format::{BlockState, Kind, PAGE, Word};
use crate::arena::heap::{Area, Shape};
use crate::arena::shared::{BRIEF, Patience, Protected, damaged, poll};

/// One more entry is evicted ahead of need for each this many hazards that a scan reads, so that a
/// put's share of the scans does not grow with the number of clients or views.
const HAZARDS_PER_ENTRY: usize = 128;
/// An entry counts once for each this many bytes, since copying them takes about as long.
const BYTES_PER_ENTRY: usize = 2048;
/// How many blocks the hand passes, at most, for each entry that it evicts ahead of need.
const BLOCKS_PER_ENTRY: usize = 32;
/// The old values in this many bytes, from a chosen slot on, are evicted with it.
const SLOT_BATCH: usize = PAGE;

/// What a block is for, as far as that bears on eviction.
#[derive(Clone, Copy, Default)]
pub(crate) struct Purpose<'k> {
    /// The key that the block will be stored under.
    pub(crate) key: Option<&'k [u8]>,
    /// The block that this key will need besides.
    pub(crate) key_block: Option<Shape>,
    /// Keys that start with this are not evicted.
    pub(crate) spared: Option<&'k [u8]>,
    /// For a block that will never move: the last place from this page down is evicted, however young.
    pub(crate) at_or_below: Option<u32>,
}

pub(crate) enum Eviction {
    /// The client has its block, at this offset.
    Made(usize),
    /// The place changed before it was locked, or tables had to go first. Another try may do.
    Lost,
    /// The survey found no place. A whole lap might.
    NoPlace,
    /// There is a place for the block, but then none for its key.
    Pointless,
}

/// An entry that is to be evicted, and its slot in the index.
pub(crate) struct Victim<'a> {
    slot: &'a Word,
    /// What the slot held.
    word: u64,
    entry: Entry<'a>,
    /// Whether the block cannot be made unless this entry goes.
    is_needed: bool,
}

impl<'a> LockedKeys<'a> {
    /// Makes a block by evicting. `lead` is the first page of a place that a lap has found.
    pub(crate) fn evict_for(
        &self,
        shape: Shape,
        purpose: &Purpose<'_>,
        lead: Option<u32>,
    ) -> Result<Eviction> {
        let protected = self.client.protected();
        let survey = Survey::new(self.client.segment, shape, &protected, purpose.spared);
        let lead = purpose.at_or_below.and_then(|page| survey.last_place(page)).or(lead);
        let place = lead.and_then(|first| survey.confirm(first)).or_else(|| survey.choose());
        if place.is_none() && lead.is_none() {
            return Ok(Eviction::NoPlace);
        }
        let further = self.further_blocks(purpose)?;
        let obstructed = || survey.obstructed(further.iter().flatten().map(|it| it.run()).sum());
        let Some(place) = place else {
            return match obstructed() {
                Some(run) => self.make_way(&survey, &run, shape).map(|()| Eviction::Lost),
                None if survey.obstructed(0).is_some() => Ok(Eviction::Pointless),
                None => Ok(Eviction::NoPlace),
            };
        };
        if !self.leaves_room(&survey, &place, further) {
            return match obstructed().filter(|run| run.empties_index) {
                Some(_) => self.evict_all().map(|()| Eviction::Lost),
                None => Ok(Eviction::Pointless),
            };
        }
        let mut victims = self.ahead_of_need(&survey, &place)?;
        let area = self.client.area(&place.pages)?;
        let Some(needed) = self.victims_in(&survey, &place)? else {
            drop(area);
            // The place may have an entry that was removed, and that only a collection frees.
            return self.collect_garbage().map(|()| Eviction::Lost);
        };
        victims.splice(..0, needed);
        let Some(blocks) = self.take_over(victims)? else { return Ok(Eviction::Lost) };

        let mut elsewhere = Vec::new();
        for offset in blocks {
            if !area.release(self.client.spot(offset).ok_or_else(damaged)?)? {
                elsewhere.push(offset);
            }
        }
        let mut made = area.take(shape)?;
        if made.is_none() && self.head.entries.get() > 0 {
            self.move_tables(&area, place.pages.start..place.pages.start + shape.run())?;
            made = area.take(shape)?;
        }
        drop(area);
        for offset in elsewhere {
            self.client.free(offset, self.client.id.owns())?;
        }
        made.map_or_else(|| self.tidy().map(|()| Eviction::Lost), |made| Ok(Eviction::Made(made)))
    }

    /// The blocks that a put needs besides: one for its key, and one for the index.
    fn further_blocks(&self, purpose: &Purpose<'_>) -> Result<[Option<Shape>; 2]> {
        let lacks_slot = purpose.key.map(|key| self.lacks_slot(key)).transpose()?;
        let table = lacks_slot.filter(|&lacks| lacks).map(|_| Shape::new(PAGE, PAGE));
        Ok([purpose.key_block, table])
    }

    /// Whether the `further` blocks can still be had once `place` is taken.
    fn leaves_room(&self, survey: &Survey<'_>, place: &Place, further: [Option<Shape>; 2]) -> bool {
        let mut spare = place.spare;
        further.into_iter().flatten().all(|shape| {
            let fits = spare >= shape.run();
            spare = spare.saturating_sub(if fits { shape.ample_run() } else { 0 });
            fits || self.client.may_have_room_outside(shape, &place.pages)
                || survey.beside(&place.pages, shape).first_place().is_some()
        })
    }

    /// Moves as many tables out of a run as the block needs, and evicts elsewhere for their pages.
    #[cold]
    fn make_way(&self, survey: &Survey<'_>, run: &Obstructed, shape: Shape) -> Result<()> {
        if run.empties_index {
            return self.evict_all();
        }
        // A removed entry would pass for a victim.
        self.collect_garbage()?;
        let area = self.client.area(&self.client.payload_pages())?;
        let may_stay = run.pages.len() - shape.run() as usize;
        let mut old_pages = Vec::new();
        for number in self.tables_in(&run.pages).skip(may_stay) {
            let mut page = area.take_page_outside(&run.pages)?;
            let beside = survey.beside(&run.pages, Shape::new(PAGE, PAGE));
            if page.is_none()
                && let Some(place) =
                    beside.choose().or_else(|| beside.confirm(beside.first_place()?))
                && let Some(victims) = self.victims_in(&beside, &place)?
            {
                self.discard(&area, victims)?;
                page = area.take_page_outside(&run.pages)?;
            }
            let Some(offset) = page else { break };
            old_pages.push(self.move_table(number, offset)?);
        }
        // They are freed last, since each search for a page would have to pass them.
        old_pages.into_iter().try_for_each(|page| area.release(page).map(drop))
    }

    /// Evicts every entry, which drops the tables, or none if one has a reader.
    #[cold]
    fn evict_all(&self) -> Result<()> {
        let (mut victims, mut cursor) = (Vec::new(), Some(0));
        while let Some(at) = cursor {
            cursor = self.scan(at, |slot, entry| {
                victims.push(Victim { slot, word: slot.get(), entry, is_needed: true });
            })?;
        }
        self.discard(&self.client.area(&self.client.payload_pages())?, victims)?;
        self.collect_garbage()
    }

    /// Evicts the victims, unless one has a reader. `arena` has all the sub-pools.
    fn discard(&self, arena: &Area<'_>, victims: Vec<Victim<'a>>) -> Result<()> {
        let release = |offset| arena.release(self.client.spot(offset).ok_or_else(damaged)?);
        self.take_over(victims)?.into_iter().flatten().try_for_each(|it| release(it).map(drop))
    }

    /// The victim that a block belongs to, unless its entry has left the index.
    pub(crate) fn victim(&self, state: BlockState, is_needed: bool) -> Result<Option<Victim<'a>>> {
        let found = self.lookup(Entry::at(self.client.segment, state.detail())?.key)?;
        let found = found.filter(|(_, entry)| entry.line == state.detail());
        Ok(found.map(|(slot, entry)| Victim { slot, word: slot.get(), entry, is_needed }))
    }

    /// The victims in a place whose sub-pools are locked, or `None` if not all of it can be freed.
    fn victims_in(&self, survey: &Survey<'_>, place: &Place) -> Result<Option<Vec<Victim<'a>>>> {
        let (segment, mut victims) = (self.client.segment, Vec::new());
        let ripe = survey.ripe_age().min(place.ticks());
        let first = segment.start_of(place.pages.start, u32::MAX).ok_or_else(damaged)?;
        for extent in segment.chain_from(first).take_while(|extent| extent.first < place.pages.end)
        {
            let is_foreign = matches!(extent.state.kind(), Kind::Blank | Kind::Tail);
            let blocks = segment.blocks_of(extent).filter(|_| !is_foreign);
            let Some(blocks) = blocks else { return Ok(None) };
            for (spot, state) in blocks {
                if state == BlockState::INDEX {
                    continue;
                }
                if let Some(slot) = place.slot.filter(|&slot| slot != spot.offset) {
                    // Small values go a few at a time, so that the next puts need no survey.
                    let is_near = spot.offset > slot && spot.bytes().end <= slot + SLOT_BATCH;
                    if is_near && survey.is_value_of_age(spot, state, ripe) {
                        victims.extend(self.victim(state, false)?);
                    }
                    continue;
                }
                let victim = survey.evictable(state).map(|_| self.victim(state, true));
                let Some(victim) = victim.transpose()?.flatten() else { return Ok(None) };
                victims.push(victim);
            }
        }
        Ok(Some(victims))
    }

    /// More victims from under the hand, if scans are long and `place` has few.
    fn ahead_of_need(&self, survey: &Survey<'_>, place: &Place) -> Result<Vec<Victim<'a>>> {
        let (segment, mut victims) = (self.client.segment, Vec::new());
        let count = |bytes: usize| (bytes / BYTES_PER_ENTRY).max(1);
        let own = count(if place.slot.is_some() { 0 } else { place.pages.len() * PAGE });
        let most = (segment.scan_len() / HAZARDS_PER_ENTRY).min(count(segment.geometry.size / 256));
        let mut wanted = most.saturating_sub(own);
        if wanted == 0 {
            return Ok(victims);
        }
        let (hand, ripe) = (survey.hand(), survey.ripe_age().min(place.ticks()));
        // The lock keeps the slabs, so that their records are real ones.
        let sub_pool = segment.geometry.sub_pool_at(hand as usize * PAGE);
        let heap = self.client.heap(sub_pool, Patience::Full)?;
        let mut passes = wanted * BLOCKS_PER_ENTRY;
        for extent in heap.extents_from(hand) {
            let extent = extent?;
            for (spot, state) in heap.blocks_in(extent)? {
                if survey.is_value_of_age(spot, state, ripe)
                    && let Some(victim) = self.victim(state, false)?
                {
                    victims.push(victim);
                    wanted = wanted.saturating_sub(count(spot.capacity));
                }
                passes = passes.saturating_sub(1);
            }
            if wanted == 0 || passes == 0 {
                self.head.hand.set(extent.end().into());
                return Ok(victims);
            }
        }
        self.head.hand.set(heap.span.end.into());
        Ok(victims)
    }

    /// Takes the victims out of the index, makes their blocks the client's, and returns those. If a
    /// needed victim has a reader, all go back into the index.
    pub(crate) fn take_over(&self, mut victims: Vec<Victim<'a>>) -> Result<Option<Vec<usize>>> {
        // An entry comes twice if both its blocks are in the place, or if the hand has met it too.
        victims.retain(|victim| victim.slot.get() != 0 && (victim.slot.set(0), true).1);
        let is_blocked = |protected: &Protected| {
            victims.iter().any(|victim| victim.is_needed && protected.contains(victim.entry.line))
        };
        // A reader that came since the survey is most likely about to leave, and no more can come.
        let scan = || Some(self.client.protected()).filter(|protected| !is_blocked(protected));
        let protected = scan().or_else(|| poll(BRIEF, |_| thread::yield_now(), scan));
        victims.retain(|victim| {
            let stays = protected.as_ref().is_none_or(|lines| lines.contains(victim.entry.line));
            stays.then(|| victim.slot.set(victim.word)).is_none()
        });
        self.head.entries.add(-(victims.len() as i64));
        self.head.evictions.add(victims.len() as i64);
        let mut blocks = Vec::with_capacity(2 * victims.len());
        // The value's block goes first, because a repair finds it through the key's. Once owned,
        // the blocks can be freed in any order.
        for Victim { entry, .. } in &victims {
            for offset in entry.blocks() {
                let spot = self.client.spot(offset);
                let spot = spot.filter(|spot| spot.record.state() == entry.state());
                spot.ok_or_else(damaged)?.record.set_state(self.client.id.owns());
                blocks.push(offset);
            }
        }
        Ok(protected.map(|_| blocks))
    }

    /// The numbers of the tables that lie in `pages`.
    fn tables_in(&self, pages: &Range<u32>) -> impl Iterator<Item = usize> {
        let is_inside = |number: &usize| pages.contains(&self.client.directory()[*number].get());
        self.client.table_numbers().skip(1).filter(is_inside)
    }

    /// Moves the tables in `pages` to other free pages of the area, as long as there are any.
    pub(crate) fn move_tables(&self, area: &Area<'_>, pages: Range<u32>) -> Result<()> {
        for number in self.tables_in(&pages) {
            let Some(offset) = area.take_page_outside(&pages)? else { break };
            area.release(self.move_table(number, offset)?)?;
        }
        Ok(())
    }
}
