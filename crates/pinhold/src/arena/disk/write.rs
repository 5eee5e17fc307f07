//! Puts and removals: finding room on the disk, appending, and the upkeep that follows.

use std::fmt::Display;

use super::annex::SEGMENT_OVERHEAD;
use super::catalog::{Digest, Listed};
use super::files;
use super::keeper::Keeper;
use super::log::{Effect, LockedLog, STRIDE};
use super::record::{RecordHead, sum_of};
use super::tier::Tier;
use crate::arena::backing::{Receipt, Written};
use crate::arena::shared::{Patience, unless_busy};
use crate::runtime::callback::say;
use crate::{ByteSize, Error, ErrorKind, Result};

/// Writing to the device starts after each this many bytes, so that a sync finds little to do.
const WRITE_BEHIND: usize = 2 << 20;
/// The file system is asked for its free space at least this often.
const ALLOWANCE: usize = 4 << 20;
/// Puts leave this many slots to compaction, and removals one fewer.
const SPARE_SLOTS: usize = 4;
/// A put gives up after this many compactions that have freed nothing.
const FRUITLESS: usize = 4;

/// What a record lacks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lack {
    /// A row in the catalog.
    Row,
    /// Room among the live records.
    Capacity,
    /// Room in the files, some of which garbage has.
    Files,
    FileSystem,
}

/// What is left to do once the log is unlocked.
struct Upkeep {
    emptied: Option<usize>,
    /// The log's `written` before the record.
    written: u64,
}

impl LockedLog<'_> {
    /// What stands in the way of a record that takes the place of `old`.
    fn lack(&self, head: &RecordHead<'_>, old: Option<&Listed<'_>>) -> Result<Option<Lack>> {
        let (settings, state, is_put) = (&self.tier.settings, self.state, head.key.is_some());
        let live = (state.live.get() as usize).saturating_sub(old.map_or(0, Listed::charge));
        if is_put && live.saturating_add(head.charge()) > settings.capacity() {
            return Ok(Some(Lack::Capacity));
        }
        let starts_segment = self.segment_for(head)?.is_none();
        let needs = head.charge() + if starts_segment { SEGMENT_OVERHEAD } else { 0 };
        // Removals may go further than puts, and have made garbage by the time that they must stop.
        let further = if is_put { 0 } else { settings.segment_len - 2 * SEGMENT_OVERHEAD };
        let free_slots = settings.slots.saturating_sub(state.segments.get() as usize);
        if state.used().saturating_add(needs) > settings.limit_for_puts() + further
            || starts_segment && free_slots < SPARE_SLOTS + usize::from(is_put)
        {
            return Ok(Some(Lack::Files));
        }
        Ok((is_put && !self.file_system_takes(needs)?).then_some(Lack::FileSystem))
    }

    /// Puts leave a little of the file system free, since a removal needs room for its note.
    fn file_system_takes(&self, needs: usize) -> Result<bool> {
        let (allowance, written) = (&self.state.allowance, self.state.written.get());
        if written.saturating_add(needs as u64) > allowance.get() {
            let space = self.tier.folder.space()?;
            let margin = (2 * self.tier.settings.segment_len).min(space.total / 32);
            // Some file systems tell no sizes.
            let free =
                if space.total == 0 { usize::MAX } else { space.free.saturating_sub(margin) };
            allowance.set(written.saturating_add(free.min(ALLOWANCE.max(needs)) as u64));
        }
        Ok(written.saturating_add(needs as u64) <= allowance.get())
    }

    fn unlock(self, written: u64) -> Upkeep {
        Upkeep { emptied: self.emptied.get(), written }
    }
}

impl Tier {
    pub(super) fn put(
        &self,
        key: &[u8],
        value: &[u8],
        replace: bool,
        spared: Option<&[u8]>,
    ) -> Result<Written> {
        self.check_readable(value.len())?;
        let digest = self.catalog().digest(key);
        self.catalog().prefetch(digest);
        let head = RecordHead {
            key: Some(key),
            value_len: value.len(),
            value_sum: sum_of(value),
            ..RecordHead::note([None; 2])
        };
        self.with_room(&head, spared, |log| {
            let old = log.catalog.find(digest)?;
            if old.is_some() && !replace {
                return Ok(Ok(Written::Present));
            }
            if let Some(lack) = log.lack(&head, old.as_ref())? {
                return Ok(Err(lack));
            }
            let (row, effect) = match old {
                Some(old) => (old.row, Effect::Replaces(old)),
                // More keys might not fit under the next arena's seed.
                None if log.state.keys.get() >= log.catalog.max_keys() as u64 => {
                    return Ok(Err(Lack::Row));
                }
                None => {
                    let Some(row) = log.row_for(digest)? else { return Ok(Err(Lack::Row)) };
                    row.prepare(digest, key.len());
                    (row, Effect::Adds(row))
                }
            };
            let head = RecordHead { kills: [old.map(|old| old.address()), None], ..head };
            let (location, segment) = log.append(head, value, effect)?;
            let receipt =
                Receipt { digest: digest.0, segment: segment.number, location: location.0 };
            let is_admitted = self.admits(row, value.len(), false);
            Ok(Ok(if is_admitted { Written::Admitted(receipt) } else { Written::OnDisk }))
        })
    }

    /// Refuses a value that memory might not hold, once the catalog has grown.
    fn check_readable(&self, len: usize) -> Result<()> {
        let most = self.longest_value();
        if len <= most {
            return Ok(());
        }
        let message = format!(
            "cannot store {} ({len} bytes): a value is read into memory, where the arena keeps a \
             quarter, {most} bytes, for it. Create a larger arena, or store it in parts.",
            ByteSize(len)
        );
        Err(Error::new(ErrorKind::Exhausted, message))
    }

    pub(super) fn remove_key(&self, key: &[u8]) -> Result<bool> {
        let digest = self.catalog().digest(key);
        self.with_room(&RecordHead::note([None; 2]), None, |log| {
            let Some(old) = log.catalog.find(digest)? else { return Ok(Ok(false)) };
            let note = RecordHead::note([Some(old.address()), None]);
            match log.lack(&note, Some(&old))? {
                Some(lack) => Ok(Err(lack)),
                None => log.append(note, &[], Effect::Removes(old, Some(key))).map(|_| Ok(true)),
            }
        })
    }

    /// Whether a value is still its key's. A writer that has died in a commit may have changed that.
    pub(super) fn still_has(&self, receipt: &Receipt) -> bool {
        let catalog = self.catalog();
        let is_it = |it: Listed<'_>| {
            (it.segment.number, it.location.0) == (receipt.segment, receipt.location)
        };
        catalog.annex.header.journal.len.get() == 0
            && catalog.find(Digest(receipt.digest)).is_ok_and(|found| found.is_some_and(is_it))
    }

    /// Removes a key whose record a reader has found damaged, if that needs no wait and no room.
    /// Otherwise the next reader tries.
    #[cold]
    pub(super) fn forget(&self, listed: &Listed<'_>, key: Option<&[u8]>) {
        let attempt = || {
            let log = self.lock_log(Patience::Brief)?;
            let Some(listed) = log.catalog.find_at(listed.digest, listed.address())? else {
                return Ok(true);
            };
            let has_room = log.lack(&RecordHead::note([None; 2]), Some(&listed))?.is_none();
            has_room.then(|| log.drop_damaged(listed, key)).transpose().map(|done| done.is_some())
        };
        if !attempt().unwrap_or(false) {
            self.catalog().annex.header.traffic.damaged.bump();
        }
        say!(
            Warn,
            "a record in the disk folder {:?} is damaged, so its key misses.",
            self.folder.path
        );
    }

    /// Repeats `attempt` under the log's lock, and makes room for `head` while that is short.
    fn with_room<T>(
        &self,
        head: &RecordHead<'_>,
        spared: Option<&[u8]>,
        attempt: impl Fn(&LockedLog<'_>) -> Result<Result<T, Lack>>,
    ) -> Result<T> {
        let (mut keeper, mut fruitless) = (None, 0);
        loop {
            let log = self.lock_log(Patience::Full)?;
            let (written, segments) = (log.state.written.get(), log.state.segments.get());
            let lack = match attempt(&log)? {
                Ok(done) => {
                    let upkeep = log.unlock(written);
                    drop(keeper);
                    // The change has been made, and a later call meets the same error.
                    if let Err(error) = unless_busy(self.keep_up(&upkeep)) {
                        say!(Error, "{error}");
                    }
                    return Ok(done);
                }
                Err(lack) => lack,
            };
            let (state, used) = (log.state, log.state.used());
            drop(log);
            let is_hopeless = match lack {
                Lack::Row | Lack::Capacity => !self.settings.evicts,
                Lack::Files | Lack::FileSystem => false,
            };
            if is_hopeless || head.charge() > self.settings.capacity() || fruitless == FRUITLESS {
                return Err(self.full(head, lack));
            }
            // The last keeper may have made room, so the record is tried again first.
            let Some(keeper) = &keeper else {
                keeper = Some(self.keeper(Patience::Full)?);
                continue;
            };
            let (puts, evictions) = (&keeper.catalog.annex.header.traffic.puts, &state.evictions);
            let before = (puts.get(), evictions.get());
            if !keeper.make_room(lack, head, spared)? {
                return Err(self.full(head, lack));
            }
            // If others have put meanwhile, they have taken what was freed.
            let is_alone = (puts.get(), evictions.get()) == before;
            fruitless +=
                usize::from(is_alone && state.used() >= used && state.segments.get() >= segments);
        }
    }

    fn keep_up(&self, upkeep: &Upkeep) -> Result<()> {
        let annex = self.catalog().annex;
        let (log, step) = (&annex.header.log, WRITE_BEHIND as u64);
        if log.written.get() / step != upkeep.written / step {
            let active = (log.active.get() as usize).wrapping_sub(1);
            if let Some(about) = annex.slots.get(active)
                && let Some(Ok(Some(file))) = about.id().map(|id| self.values(active, id))
            {
                // The last folio is left, since the next record would have to wait for its write.
                let end = about.end.get() as usize / STRIDE * STRIDE;
                files::start_writing(&file, about.settled().0..end);
            }
        }
        if let Some(slot) = upkeep.emptied {
            let keeper = self.keeper(Patience::Brief)?;
            // The notes that killed its values may be all that the oldest segments have.
            let is_empty = |slot: usize| {
                annex.slots[slot].live.get() == 0 && log.active.get() != slot as u64 + 1
            };
            if is_empty(slot) && keeper.compact_if_cheap(slot)? {
                for (slot, _) in self.segments().into_iter().take_while(|&(slot, _)| is_empty(slot))
                {
                    keeper.compact_if_cheap(slot)?;
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn full(&self, head: &RecordHead<'_>, lack: Lack) -> Error {
        let (settings, state) = (&self.settings, &self.catalog().annex.header.log);
        let refusal = |why: &dyn Display| {
            let what = match head.key {
                Some(_) => format!("store {}", ByteSize(head.value_len)),
                None => "remove the key".into(),
            };
            let message = format!("cannot {what}: the disk folder {:?} {why}.", settings.path);
            Error::new(ErrorKind::Exhausted, message)
        };
        match lack {
            Lack::Row => refusal(&format_args!(
                "has {} keys, and an arena of {} can list no more. Remove keys, or create a larger \
                 arena on the folder",
                state.keys.get(),
                ByteSize(self.memory.size())
            )),
            Lack::Capacity | Lack::Files => refusal(&format_args!(
                "is full. It has {} of records, and a disk of {} takes {}. Remove keys, or create \
                 the arena with a larger `disk_size`",
                ByteSize(state.live.get() as usize),
                ByteSize(settings.size),
                ByteSize(settings.capacity())
            )),
            Lack::FileSystem => refusal(&format_args!(
                "is on a file system that is full, before the disk has reached its {}. Free some \
                 space there, or remove keys",
                ByteSize(settings.size)
            )),
        }
    }
}

impl Keeper<'_> {
    /// Compacts or evicts once, and says whether there was anything to.
    fn make_room(&self, lack: Lack, head: &RecordHead<'_>, spared: Option<&[u8]>) -> Result<bool> {
        let (settings, state) = (&self.tier.settings, &self.catalog.annex.header.log);
        let may_evict = settings.evicts && head.key.is_some();
        match lack {
            Lack::Row | Lack::Capacity => self.evict(spared),
            Lack::FileSystem => self.compact_best(settings.segment_len / 4),
            Lack::Files => {
                // A value and the one that it replaces must both fit for a moment.
                let live = (state.live.get() as usize).saturating_add(head.charge());
                let could_fit = head.key.is_none() || live < settings.limit_for_puts();
                Ok(could_fit && self.compact_best(1)? || may_evict && self.evict(spared)?)
            }
        }
    }
}
