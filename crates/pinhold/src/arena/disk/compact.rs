//! Getting space back by whole segments: compaction, and eviction.
//!
//! Both move what is still needed of a segment to the end of the log, sync that, and only then delete
//! the segment. Each step is an ordinary record, so a keeper may die at any point.

use std::cmp::Reverse;

use super::annex::{KeeperState, SEGMENT_OVERHEAD};
use super::catalog::Listed;
use super::files;
use super::folder::SegmentPart;
use super::keeper::Keeper;
use super::log::{Effect, LockedLog};
use super::record::{RecordAddress, RecordHead, SegmentId, charge_of, sum_of};
use super::scan::{SegmentReader, Summary};
use super::tier::Tier;
use crate::Result;
use crate::arena::shared::Patience;

/// What becomes of the live values of a segment.
#[derive(Clone, Copy)]
enum Fate<'a> {
    Moved,
    /// Only the spared keys stay, and as in CLOCK those that were used since the segment was written.
    Evicted {
        spared: Option<&'a [u8]>,
    },
}

/// A segment, and the segments that there were when it was chosen.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    slot: usize,
    id: SegmentId,
    all: &'a [(usize, SegmentId)],
}

impl Candidate<'_> {
    /// The kills of a record that are still needed, because their targets outlast this segment.
    fn needed(&self, head: &RecordHead<'_>) -> impl Iterator<Item = RecordAddress> {
        head.kills.into_iter().flatten().filter(|kill| {
            let found = self.all.binary_search_by_key(&kill.segment(), |(_, id)| id.number);
            kill.segment() != self.id.number && found.is_ok()
        })
    }
}

impl Tier {
    /// The key that has a digest, if memory has it. This reads all of memory's keys.
    fn key_in_memory(&self, listed: &Listed<'_>) -> Result<Option<Vec<u8>>> {
        let catalog = self.catalog();
        let is_it = |key: &Result<Vec<u8>>| {
            !key.as_ref().is_ok_and(|it| catalog.digest(it) != listed.digest)
        };
        self.memory.keys().find(is_it).transpose()
    }
}

impl LockedLog<'_> {
    /// Removes a key whose record is damaged, and counts it. The key itself may be lost too.
    pub(super) fn drop_damaged(&self, listed: Listed<'_>, key: Option<&[u8]>) -> Result<()> {
        let found = if key.is_none() { self.tier.key_in_memory(&listed)? } else { None };
        let effect = Effect::Removes(listed, key.or(found.as_deref()));
        self.append(RecordHead::note([Some(listed.address()), None]), &[], effect)?;
        self.catalog.annex.header.traffic.damaged.bump();
        Ok(())
    }
}

impl<'a> Keeper<'a> {
    /// The bytes of a segment that are no live value. Some may be kills that are still needed.
    fn garbage(&self, slot: usize) -> usize {
        let about = &self.catalog.annex.slots[slot];
        about.charge.get().saturating_sub(about.live.get()) as usize
    }

    /// The most that compacting a segment would write.
    fn cost(&self, candidate: &Candidate<'_>) -> Result<usize> {
        let (summary, mut kills) = (self.tier.summary(candidate.slot, candidate.id)?, 0usize);
        for head in summary.heads() {
            let count = candidate.needed(&head).count();
            // A live value takes one kill along.
            let is_live = count > 0 && self.live(candidate.id, &head)?.is_some();
            kills += count - usize::from(is_live);
        }
        let live = self.catalog.annex.slots[candidate.slot].live.get() as usize;
        Ok(live.saturating_add(kills.div_ceil(2) * charge_of(0, 0)))
    }

    fn live(&self, id: SegmentId, head: &RecordHead<'_>) -> Result<Option<Listed<'a>>> {
        let Some(key) = head.key else { return Ok(None) };
        self.catalog.find_at(self.catalog.digest(key), RecordAddress::new(id.number, head.offset))
    }

    /// Whether the disk has room for `cost` more bytes, in up to two new segments.
    fn affords(&self, cost: usize) -> bool {
        let used = self.catalog.annex.header.log.used();
        cost == 0 || used.saturating_add(cost + 2 * SEGMENT_OVERHEAD) <= self.tier.settings.size
    }

    /// Compacts the segment that gains the most, or nearly. Says whether any would gain `least`.
    pub(super) fn compact_best(&self, least: usize) -> Result<bool> {
        let (all, slots) = (self.tier.segments(), self.catalog.annex.slots);
        let charge = |slot: usize| slots[slot].charge.get() as usize;
        // Merging a short segment into another gains its overhead.
        let is_short = |slot: usize| charge(slot) < self.tier.settings.segment_len / 4;
        let bonus = |slot: usize| if is_short(slot) { SEGMENT_OVERHEAD } else { 0 };
        let mut hopes =
            Vec::from_iter(all.iter().map(|&it| (self.garbage(it.0) + bonus(it.0), it)));
        hopes.sort_by_key(|&(hope, _)| Reverse(hope));
        let mut best = None::<(usize, Candidate<'_>)>;
        for (hope, (slot, id)) in hopes {
            if hope < least || best.as_ref().is_some_and(|(gain, _)| *gain >= hope / 2) {
                break;
            }
            let candidate = Candidate { slot, id, all: &all };
            let cost = self.cost(&candidate)?;
            let gain = (charge(slot) + bonus(slot)).saturating_sub(cost);
            if gain >= least && self.affords(cost) && best.as_ref().is_none_or(|it| gain > it.0) {
                best = Some((gain, candidate));
            }
        }
        best.map_or(Ok(false), |(_, candidate)| self.clean(&candidate, Fate::Moved).map(|()| true))
    }

    /// Compacts a segment if that frees half of it, and says whether it did.
    pub(super) fn compact_if_cheap(&self, slot: usize) -> Result<bool> {
        let about = &self.catalog.annex.slots[slot];
        let (Some(id), half) = (about.id(), about.charge.get() as usize / 2) else {
            return Ok(false);
        };
        if self.garbage(slot) < half {
            return Ok(false);
        }
        let candidate = Candidate { slot, id, all: &self.tier.segments() };
        let cost = self.cost(&candidate)?;
        let is_cheap = cost <= half && self.affords(cost);
        is_cheap.then(|| self.clean(&candidate, Fate::Moved)).transpose().map(|done| done.is_some())
    }

    /// Evicts from the oldest segment that has values to evict, and says whether one had.
    pub(super) fn evict(&self, spared: Option<&[u8]>) -> Result<bool> {
        let (all, slots) = (self.tier.segments(), self.catalog.annex.slots);
        let KeeperState { spared_sum, spared_through, .. } = self.state;
        if let Some(sum) = spared.map(sum_of).filter(|&sum| sum != spared_sum.get()) {
            spared_through.set(0);
            spared_sum.set(sum);
        }
        let passed = spared.map_or(0, |_| spared_through.get());
        let with_values = all.iter().filter(|&&(slot, _)| slots[slot].live.get() != 0);
        for &(slot, id) in with_values.filter(|(_, id)| id.number > passed) {
            let (candidate, mut kept) = (Candidate { slot, id, all: &all }, 0);
            if let Some(prefix) = spared {
                for head in self.tier.summary(slot, id)?.heads() {
                    let is_spared = head.key.is_some_and(|key| key.starts_with(prefix));
                    if is_spared && self.live(id, &head)?.is_some() {
                        kept += head.charge() as u64;
                    }
                }
            }
            if kept <= slots[slot].live.get() / 2 {
                return self.clean(&candidate, Fate::Evicted { spared }).map(|()| true);
            }
            // The newest segment may yet get other keys.
            if all.last().is_some_and(|&(_, newest)| newest != id) {
                spared_through.set(id.number);
            }
        }
        Ok(false)
    }

    fn clean(&self, candidate: &Candidate<'_>, fate: Fate<'_>) -> Result<()> {
        let (Candidate { slot, id, .. }, folder) = (*candidate, &self.tier.folder);
        let about = &self.catalog.annex.slots[slot];
        {
            let log = self.tier.lock_log(Patience::Full)?;
            if log.active()?.is_some_and(|(active, _)| active == slot) {
                log.trim(|_| Ok(()))?;
                log.state.active.set(0);
            }
        }
        // A kill that is carried over must not reach the device before the value that made it.
        if about.settled().0 < about.end.get() as usize {
            self.checkpoint()?;
        }
        let kills = self.move_values(candidate, &self.tier.summary(slot, id)?, fate)?;
        for pair in kills.chunks(2) {
            let note = RecordHead::note([pair.first().copied(), pair.get(1).copied()]);
            self.tier.lock_log(Patience::Full)?.append(note, &[], Effect::None)?;
            self.state.progress.add(1);
        }
        if self.tier.lock_log(Patience::Full).map(|_| about.live.get())? != 0 {
            self.drop_unlisted(slot)?;
        }

        // Whatever has made this segment's records dead must be durable before they are gone.
        self.checkpoint()?;
        let delete = |part| files::delete(&folder.path_of(id, part));
        let deleted = SegmentPart::BOTH.into_iter().try_for_each(delete);
        // The kills of this segment's records are needed until no power cut can bring it back.
        let deleted = deleted.and_then(|()| self.tier.sync(&folder.handle, files::sync_folder));
        deleted.map_err(|cause| folder.trouble("write to", &cause))?;
        let log = self.tier.lock_log(Patience::Full)?;
        let (charge, segments) = (&log.state.charge, &log.state.segments);
        log.commit([
            (&about.number, 0),
            (charge, charge.get().saturating_sub(about.charge.get())),
            (segments, segments.get().saturating_sub(1)),
        ]);
        Ok(())
    }

    /// Copies or removes each live value. Returns the needed kills that no new record has taken.
    fn move_values(
        &self,
        candidate: &Candidate<'_>,
        summary: &Summary,
        fate: Fate<'_>,
    ) -> Result<Vec<RecordAddress>> {
        let (Candidate { slot, id, .. }, folder) = (*candidate, &self.tier.folder);
        let cannot = |cause| folder.trouble("read", &cause);
        let file = folder.file(id, SegmentPart::Values).map_err(cannot)?;
        let (mut reader, mut kills) = (SegmentReader::new(id, file.as_ref()), Vec::new());
        // Second chances are bounded, so that each eviction frees something.
        let mut chances = self.catalog.annex.slots[slot].live.get() as usize / 3;
        // Under a small arena, one segment may have all the keys that the catalog takes.
        let mut victims = self.catalog.max_keys() / 8;
        for head in summary.heads() {
            let mut needed = candidate.needed(&head);
            if let (Some(listed), Some(key)) = (self.live(id, &head)?, head.key) {
                let stays = match fate {
                    _ if victims == 0 => true,
                    Fate::Evicted { spared } if !spared.is_some_and(|it| key.starts_with(it)) => {
                        let left = chances.checked_sub(head.charge());
                        let was_used = left.is_some() && self.was_used(&listed, key)?;
                        left.filter(|_| was_used).inspect(|&left| chances = left).is_some()
                    }
                    _ => true,
                };
                let value = if stays { reader.value(&head).map_err(cannot)? } else { None };
                let log = self.tier.lock_log(Patience::Full)?;
                if let Some(listed) = self.live(id, &head)? {
                    let mut kills = || [Some(listed.address()), needed.next()];
                    if let Some(value) = value {
                        let copy = RecordHead { kills: kills(), ..head };
                        log.append(copy, value, Effect::Moves(listed))?;
                    } else if stays {
                        log.drop_damaged(listed, Some(key))?;
                    } else {
                        let effect = Effect::Removes(listed, Some(key));
                        log.append(RecordHead::note(kills()), &[], effect)?;
                        log.state.evictions.add(1);
                        victims -= 1;
                    }
                }
                self.state.progress.add(1);
            }
            kills.extend(needed);
        }
        Ok(kills)
    }

    /// Whether a value was read since its segment's last record was written.
    fn was_used(&self, listed: &Listed<'_>, key: &[u8]) -> Result<bool> {
        let written = self.catalog.annex.slots[listed.slot].clock.get();
        let in_memory = self.tier.memory.member().with_thread(|client, thread| {
            let found = client.find(key, |line| thread.protect(client, line))?;
            Ok(found.is_some_and(|(entry, _)| entry.trailer.used.get() > written + 1))
        });
        Ok(listed.row.take_was_read() || in_memory.unwrap_or(false))
    }

    /// Drops the keys whose records are in a segment, and whose heads and entries are both damaged.
    #[cold]
    fn drop_unlisted(&self, slot: usize) -> Result<()> {
        for number in 0..self.catalog.annex.directory.len() {
            let log = self.tier.lock_log(Patience::Full)?;
            for row in self.catalog.rows(number)? {
                if let Some(listed) = self.catalog.read(row)?.filter(|it| it.slot == slot) {
                    log.drop_damaged(listed, None)?;
                }
            }
            self.state.progress.add(1);
        }
        Ok(())
    }
}
