//! Appending a record and changing the catalog, under the log's lock.
//!
//! A record is written first, and counts only once the journal has committed all that follows from
//! it. A repair redoes a committed journal, and cuts off a record that was not committed.

use std::cell::Cell;
use std::fs::File;
use std::sync::Arc;
use std::{io, ptr};

use super::annex::{
    FOLDER_OVERHEAD, JOURNAL_LEN, KeeperState, LONG_VALUE, LogState, SEGMENT_OVERHEAD, annex_start,
};
use super::catalog::{Catalog, CatalogRow, Digest, Listed, Location};
use super::files;
use super::folder::{SegmentPart, refusal};
use super::record::{RECORD_ALIGN, RecordHead, SegmentId, sum_of};
use super::tier::Tier;
use crate::arena::block::Block;
use crate::arena::format::{Kind, LINE, PAGE, Word, directory};
use crate::arena::heap::Shape;
use crate::arena::keys::Purpose;
use crate::arena::room::Home;
use crate::arena::shared::{Client, Guard, Patience, damaged};
use crate::arena::store::after_change;
use crate::{Error, ErrorKind, Result};

/// A short record that crosses a multiple of this is padded to the next one. The page cache then
/// has one large folio for the following records, which halves the kernel's work for each.
pub(super) const STRIDE: usize = 128 << 10;
static ZEROES: [u8; STRIDE + RECORD_ALIGN] = [0; _];

/// What a record does to the catalog.
#[derive(Clone, Copy)]
pub(super) enum Effect<'a> {
    None,
    /// The record is the value of a new key, in a row that was prepared for it.
    Adds(CatalogRow<'a>),
    Replaces(Listed<'a>),
    /// The record is a copy of the value, so memory's copy stays true.
    Moves(Listed<'a>),
    /// The key is needed only to drop memory's copy.
    Removes(Listed<'a>, Option<&'a [u8]>),
}

pub(super) struct LockedLog<'a> {
    pub(super) tier: &'a Tier,
    pub(super) catalog: Catalog<'a>,
    pub(super) state: &'a LogState,
    client: Client<'a>,
    guard: Guard<'a>,
    /// The slot of a segment that has just become sealed and without a live record.
    pub(super) emptied: Cell<Option<usize>>,
}

impl LogState {
    /// The most bytes that the files take.
    pub(super) fn used(&self) -> usize {
        let overhead = (self.segments.get() as usize).saturating_mul(SEGMENT_OVERHEAD);
        (self.charge.get() as usize).saturating_add(overhead).saturating_add(FOLDER_OVERHEAD)
    }
}

impl Tier {
    /// Locks the log, and repairs it if its last writer died.
    pub(super) fn lock_log(&self, patience: Patience) -> Result<LockedLog<'_>> {
        let (client, catalog) = (self.memory.member().client()?, self.catalog());
        let state = &catalog.annex.header.log;
        let guard = client.lock(&state.lock, &state.waiters, patience)?;
        let log = LockedLog { tier: self, catalog, state, client, guard, emptied: Cell::new(None) };
        if log.guard.needs_repair() {
            log.repair()?;
        }
        Ok(log)
    }

    /// Runs a sync, and remembers its failure for all clients.
    pub(super) fn sync(&self, file: &File, sync: fn(&File) -> io::Result<()>) -> io::Result<()> {
        let KeeperState { failure, progress, .. } = &self.catalog().annex.header.keeper;
        let outcome = sync(file);
        progress.bump();
        outcome.inspect_err(|cause| failure.set(cause.raw_os_error().unwrap_or(libc::EIO) as u64))
    }

    /// Fails if a sync has ever failed. The kernel then drops the bytes, and later syncs succeed.
    pub(super) fn check_health(&self) -> Result<()> {
        let code = self.catalog().annex.header.keeper.failure.get();
        if code == 0 {
            return Ok(());
        }
        let cause = io::Error::from_raw_os_error(code as i32);
        let message = format!(
            "cannot write to the disk folder {:?}: an earlier write did not reach its device: \
             {cause}. What was flushed before is safe. Mend the device, then remove the arena and \
             create it again.",
            self.folder.path
        );
        Err(Error::caused(ErrorKind::Os, message, &cause))
    }
}

fn plus(word: &Word, amount: i64) -> (&Word, u64) {
    (word, word.get().wrapping_add_signed(amount))
}

impl<'a> LockedLog<'a> {
    /// Makes all the writes, or none if this client dies first. No word may come twice.
    pub(super) fn commit<'w>(&self, writes: impl IntoIterator<Item = (&'w Word, u64)> + Clone) {
        let (journal, mut len) = (&self.catalog.annex.header.journal, 0);
        for (word, value) in writes.clone() {
            let [place, new] = &journal.writes[len];
            place.set((ptr::from_ref(word).addr() - self.client.address(0).addr()) as u64);
            new.set(value);
            len += 1;
        }
        journal.len.set(len as u64);
        writes.into_iter().for_each(|(word, value)| word.set(value));
        journal.len.set(0);
    }

    #[cold]
    fn repair(&self) -> Result<()> {
        let (journal, start) = (&self.catalog.annex.header.journal, annex_start(&self.client));
        for [place, new] in
            journal.writes.iter().take(journal.len.get().min(JOURNAL_LEN as u64) as _)
        {
            self.client.in_rest::<Word>(start, place.get() as usize, 1)?[0].set(new.get());
        }
        journal.len.set(0);
        self.finish_split()?;
        // The record may have reached the device, from where a power cut would bring it back.
        self.trim(|file| self.tier.sync(file, files::sync))?;
        self.guard.set_needs_repair(false);
        Ok(())
    }

    /// Cuts off whatever follows the active segment's last record, and calls `then` with its file.
    pub(super) fn trim(&self, then: impl Fn(&File) -> io::Result<()>) -> Result<()> {
        let Some((slot, id)) = self.active()? else { return Ok(()) };
        let end = self.catalog.annex.slots[slot].end.get() as usize;
        let cut = |file: Arc<File>| files::truncate(&file, end).and_then(|()| then(&file));
        let done = self.tier.values(slot, id).and_then(|file| file.map_or(Ok(()), cut));
        done.map_err(|cause| self.tier.folder.trouble("write to", &cause))
    }

    pub(super) fn active(&self) -> Result<Option<(usize, SegmentId)>> {
        let Some(slot) = (self.state.active.get() as usize).checked_sub(1) else { return Ok(None) };
        let id = self.catalog.annex.slots.get(slot).and_then(|about| about.id());
        Ok(Some((slot, id.ok_or_else(damaged)?)))
    }

    /// The active segment, if it has room for the record.
    pub(super) fn segment_for(&self, head: &RecordHead<'_>) -> Result<Option<(usize, SegmentId)>> {
        Ok(self.active()?.filter(|&(slot, _)| {
            let about = &self.catalog.annex.slots[slot];
            let charge = (about.charge.get() as usize).saturating_add(head.charge());
            let is_shared = head.value_len < LONG_VALUE && about.long_len.get() == 0;
            about.charge.get() == 0 || is_shared && charge <= self.tier.settings.segment_len
        }))
    }

    /// Cuts the padding off the active segment, and starts another. A writer that dies here leaves
    /// empty files, which the next one takes.
    #[cold]
    fn start_segment(&self) -> Result<(usize, SegmentId)> {
        let (Tier { folder, settings, .. }, slots) = (self.tier, self.catalog.annex.slots);
        let slot = slots.iter().position(|about| about.id().is_none()).ok_or_else(|| {
            refusal(&folder.path, ErrorKind::Exhausted, "it has too many files. Remove some keys.")
        })?;
        self.trim(|_| Ok(()))?;
        let number = self.state.newest.get() + 1;
        let salt = sum_of([self.client.geometry.id, number].map(u64::to_le_bytes).as_flattened());
        let (id, about) = (SegmentId { number, salt }, &slots[slot]);
        for part in SegmentPart::BOTH {
            let made = files::create(&folder.path_of(id, part), settings.mode);
            made.map_err(|cause| folder.trouble("write to", &cause))?;
        }
        [&about.end, &about.charge, &about.live, &about.long_len].iter().for_each(|it| it.set(0));
        about.set_settled(0, 0);
        about.salt.set(salt);
        let sealed = self.active()?.map(|(slot, _)| slot);
        self.emptied.set(sealed.filter(|&slot| slots[slot].live.get() == 0));
        let LogState { active, newest, segments, .. } = self.state;
        let counts = [(active, slot as u64 + 1), (newest, number), plus(segments, 1)];
        self.commit([(&about.number, number)].into_iter().chain(counts));
        Ok((slot, id))
    }

    /// Appends a record, and returns its location. After an error, nothing has changed.
    pub(super) fn append(
        &self,
        mut head: RecordHead<'_>,
        value: &[u8],
        effect: Effect<'_>,
    ) -> Result<(Location, SegmentId)> {
        self.tier.check_health()?;
        let (slot, id) = self.segment_for(&head)?.map_or_else(|| self.start_segment(), Ok)?;
        let (slots, state) = (self.catalog.annex.slots, self.state);
        head.offset = slots[slot].end.get() as usize;
        if head.offset >= self.tier.settings.segment_len
            || !head.offset.is_multiple_of(RECORD_ALIGN)
        {
            return Err(damaged());
        }
        let (row, old, key) = match effect {
            Effect::None => (None, None, None),
            Effect::Adds(row) => (Some(row), None, None),
            Effect::Replaces(old) => (Some(old.row), Some(old), head.key),
            Effect::Moves(old) => (Some(old.row), Some(old), None),
            Effect::Removes(old, key) => (Some(old.row), Some(old), key),
        };

        // Memory's copy goes under the same lock as the change, so no reader can put it back.
        let locked = self.write(slot, id, &head, value).and_then(|()| {
            let Some(key) = key else { return Ok(None) };
            let keys = self.client.lock_keys(Patience::Full)?;
            if let Some((place, entry)) = keys.lookup(key)? {
                keys.unlink(place, &entry);
                self.tier.refund(entry.value.len());
            }
            Ok(Some(keys))
        });
        let keys = locked.inspect_err(|_| {
            self.guard.set_needs_repair(true);
            // If this fails too, the next writer tries again.
            let _ = self.repair();
        })?;

        let (about, charge) = (&slots[slot], head.charge() as i64);
        let (gained, lost) =
            (head.key.map_or(0, |_| charge), old.map_or(0, |it| it.charge() as i64));
        let elsewhere = old.filter(|old| old.slot != slot).map(|old| (old.slot, &slots[old.slot]));
        let location = Location::new(slot, head.offset, head.value_len);
        let counts = [
            (&about.end, head.end() as u64),
            (&about.long_len, if head.value_len < LONG_VALUE { 0 } else { head.value_len as u64 }),
            plus(&about.charge, charge),
            plus(&about.live, if elsewhere.is_some() { gained } else { gained - lost }),
            plus(&state.charge, charge),
            plus(&state.written, charge),
            plus(&state.live, gained - lost),
            plus(&state.keys, i64::from(gained > 0) - i64::from(lost > 0)),
        ];
        let left = elsewhere.map(|(_, about)| plus(&about.live, -lost));
        let row = row.map(|row| (row.location, head.key.map_or(0, |_| location.0)));
        self.commit(counts.into_iter().chain(left).chain(row));

        keys.inspect(|keys| after_change(keys.tidy()));
        about.clock.set(self.client.header().reader.clock.get());
        if let Some((slot, _)) = elsewhere.filter(|(_, about)| about.live.get() == 0) {
            self.emptied.set(Some(slot));
        }
        Ok((location, id))
    }

    fn write(&self, slot: usize, id: SegmentId, head: &RecordHead<'_>, value: &[u8]) -> Result<()> {
        let is_short = value.len() < STRIDE / 8 && head.offset / STRIDE != head.end() / STRIDE;
        let room = self.tier.settings.limit_for_puts().saturating_sub(self.state.used());
        let is_extended = is_short && room > 2 * STRIDE;
        let end = if is_extended { (head.end() + 1).next_multiple_of(STRIDE) } else { head.end() };
        let padding = &ZEROES[..end - head.value_start() - value.len()];
        let write = || {
            let file = self.tier.values(slot, id)?.ok_or_else(files::gone)?;
            files::write(&file, [&head.to_bytes(id), value, padding], head.offset)
        };
        write().map_err(|cause| self.tier.folder.trouble("write to", &cause))
    }

    /// An empty row for a new key, unless its table is full and may not be split.
    pub(super) fn row_for(&self, digest: Digest) -> Result<Option<CatalogRow<'a>>> {
        loop {
            if let Some(row) = self.catalog.empty_row(digest)? {
                return Ok(Some(row));
            }
            let number = self.catalog.table_number(digest);
            match directory::shared_bits(self.catalog.annex.directory, number) {
                bit if bit < self.tier.settings.max_depth => self.add_table(Some((number, bit)))?,
                _ => return Ok(None),
            }
        }
    }

    /// Makes the first table, or one that takes the keys of table `number` that have `bit` set.
    #[cold]
    pub(super) fn add_table(&self, split: Option<(usize, u32)>) -> Result<()> {
        let mut block = self.block_for_table()?;
        block.fill(0);
        let (offset, record) = (block.offset(), block.owned()?.1.record);
        let table = self.catalog.table_at(offset)?;
        split.map(|(number, bit)| self.catalog.copy_half(number, bit, table)).transpose()?;

        self.guard.set_needs_repair(true);
        self.state.new_table.set(offset as u64);
        record.set_state(Kind::Catalog.with(0));
        block.disown();
        let new = split.map_or(0, |(number, bit)| number | 1 << bit);
        self.catalog.annex.directory[new].set((offset / PAGE) as u32);
        self.finish_split()?;
        self.guard.set_needs_repair(false);
        Ok(())
    }

    /// A table never moves, so it must leave a run in which the longest value can be read.
    fn block_for_table(&self) -> Result<Block> {
        let (geometry, mut misplaced) = (&self.client.geometry, Vec::new());
        let first = geometry.payload + self.tier.longest_value();
        let mut shape = Shape::new(self.tier.settings.table_len, LINE);
        shape.from_end = true;
        let below = geometry.size.saturating_sub(self.catalog.bytes() + shape.len);
        let purpose = Purpose { at_or_below: Some((below / PAGE) as u32), ..Purpose::default() };
        loop {
            let home = Home::only(geometry.sub_pools - 1);
            match self.tier.memory.allocate(shape, Some(home), &purpose) {
                Ok(block) if block.offset() >= first => return Ok(block),
                Ok(block) => misplaced.push(block),
                // The program's own blocks and views may have all the rest.
                Err(error) => return misplaced.into_iter().max_by_key(Block::offset).ok_or(error),
            }
        }
    }

    /// Frees a new table that did not reach the directory, or else ends its split.
    fn finish_split(&self) -> Result<()> {
        let (offset, annex) = (self.state.new_table.get() as usize, self.catalog.annex);
        if offset == 0 {
            return Ok(());
        }
        match annex.directory.iter().position(|page| page.get() as usize * PAGE == offset) {
            None => {
                while self.client.free_unless_busy(offset, Kind::Catalog.with(0))?.is_none() {
                    self.client.heap(self.client.geometry.sub_pool_at(offset), Patience::Full)?;
                }
            }
            Some(0) => {}
            Some(new) => {
                // A reader that is still in the old table finds its key there, or sees this.
                annex.header.shape.0.bump();
                self.catalog.drop_copied(new ^ 1 << new.ilog2())?;
            }
        }
        self.state.tables.set(annex.directory.iter().filter(|page| page.get() != 0).count() as u64);
        self.state.new_table.set(0);
        Ok(())
    }
}
