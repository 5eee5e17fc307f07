//! Filling a new arena's catalog from the segments that an earlier arena has left.
//!
//! The records are taken newest first. A value is live unless a later record has killed it or has its
//! key, so the catalog never has more keys than it ends with.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;

use super::annex::{LONG_VALUE, SEGMENTS};
use super::catalog::Location;
use super::files;
use super::folder::{SegmentPart, refusal};
use super::log::{Effect, LockedLog};
use super::record::{HEAD_LEN, RecordAddress, RecordHead, SegmentId};
use super::scan::{SegmentReader, Summary};
use super::tier::Tier;
use crate::arena::shared::Patience;
use crate::runtime::callback::say;
use crate::{ByteSize, ErrorKind, Result};

/// What the records so far have said of the earlier ones.
#[derive(Default)]
struct Replay {
    /// By the number of their segment.
    killed: HashMap<u64, HashSet<RecordAddress>>,
    /// Values that a later one has replaced, and whose kill a power cut has lost.
    orphans: Vec<RecordAddress>,
}

impl Tier {
    /// `segments` are the folder's, oldest first. `trusted` is a user who may own their files.
    pub(super) fn recover(&self, segments: &[SegmentId], trusted: Option<u32>) -> Result<()> {
        let (log, mut replay) = (self.lock_log(Patience::Full)?, Replay::default());
        log.add_table(None)?;
        log.state.newest.set(segments.last().map_or(0, |id| id.number));
        for (slot, &id) in segments.iter().enumerate().rev() {
            let summary = self.heal(id, trusted)?;
            if summary.bytes.is_empty() {
                let delete = |part| files::delete(&self.folder.path_of(id, part));
                SegmentPart::BOTH
                    .into_iter()
                    .try_for_each(delete)
                    .map_err(|it| self.unwritable(&it))?;
            } else {
                // Compaction must find room for all of a segment that it moves.
                let charge = summary.end + summary.bytes.len();
                if charge > self.settings.segment_len && summary.heads().nth(1).is_some() {
                    let why = format!(
                        "it has a file of {}, which is too long for a `disk_size` of {}. Give the \
                         size that it had, or at least {} MiB.",
                        ByteSize(summary.end),
                        ByteSize(self.settings.size),
                        (charge * SEGMENTS).div_ceil(1 << 20)
                    );
                    return Err(refusal(&self.folder.path, ErrorKind::InvalidInput, why));
                }
                log.replay(slot, id, &summary, &mut replay)?;
            }
        }
        files::sync_folder(&self.folder.handle).map_err(|cause| self.unwritable(&cause))?;

        let (used, live) = (log.state.used(), log.state.live.get() as usize);
        let least = live + (used - log.state.charge.get() as usize);
        if used > self.settings.size
            || least > self.settings.limit_for_puts() + self.settings.segment_len / 2
        {
            let why = format!(
                "it has {} of files, and that leaves no room to work in a `disk_size` of {}. Give \
                 the size that it had, or a larger one.",
                ByteSize(used),
                ByteSize(self.settings.size)
            );
            return Err(refusal(&self.folder.path, ErrorKind::InvalidInput, why));
        }
        // Without these notes, an orphan would come back once its key was removed.
        for pair in replay.orphans.chunks(2) {
            let note = RecordHead::note([pair.first().copied(), pair.get(1).copied()]);
            log.append(note, &[], Effect::None)?;
        }
        Ok(())
    }

    fn unwritable(&self, cause: &io::Error) -> crate::Error {
        self.folder.trouble("write to", cause)
    }

    /// Reads a segment, and makes its summary whole and durable if it is not.
    fn heal(&self, id: SegmentId, trusted: Option<u32>) -> Result<Summary> {
        let (folder, cannot) = (&self.folder, |cause| self.folder.trouble("read", &cause));
        let [values, summary] = SegmentPart::BOTH.map(|part| folder.file(id, part).map_err(cannot));
        let (values, summary) = (values?, summary?);
        for file in values.iter().chain(&summary) {
            folder.vet(file, self.settings.mode, trusted, false)?;
        }
        let len_of = |file: &File| file.metadata().map(|it| it.len() as usize).map_err(cannot);
        let len = values.as_ref().map_or(Ok(0), len_of)?;
        // After a sync has failed, the page cache has clean pages that the device has not.
        values
            .iter()
            .chain(&summary)
            .for_each(|it| files::advise(it, 0, libc::POSIX_FADV_DONTNEED));
        let stored = folder.summary_of(id).map_err(cannot)?;
        let found = SegmentReader::new(id, values.as_ref()).summarize(&stored, len, true);
        let found = found.map_err(cannot)?;
        if found.holes > 0 {
            self.catalog().annex.header.traffic.damaged.add(found.holes as i64);
            say!(Warn, "some records in {:?} are damaged, so their keys miss.", folder.path);
        }
        if found.bytes != stored || len > found.end {
            let sound = found.bytes.iter().zip(&stored).take_while(|(new, old)| new == old).count();
            let rewrite = || {
                if let Some(values) = &values {
                    // A summary that is damaged later would vouch for these heads.
                    for &at in found.torn.iter().filter(|&&at| at < found.end) {
                        files::write(values, [&[0; HEAD_LEN]], at)?;
                    }
                    files::truncate(values, len.min(found.end))?;
                    files::sync(values)?;
                }
                let path = folder.path_of(id, SegmentPart::Summary);
                files::create(&path, self.settings.mode)?;
                let summary = files::open(&path, 0)?;
                files::write(&summary, [&found.bytes[sound..]], sound)?;
                files::truncate(&summary, found.bytes.len())?;
                files::sync(&summary)
            };
            rewrite().map_err(|cause| self.unwritable(&cause))?;
        }
        Ok(found)
    }
}

impl LockedLog<'_> {
    /// Enters a segment and its live values. No other client exists yet, so this needs no journal.
    fn replay(
        &self,
        slot: usize,
        id: SegmentId,
        summary: &Summary,
        replay: &mut Replay,
    ) -> Result<()> {
        let (about, state) = (&self.catalog.annex.slots[slot], self.state);
        let charge = summary.end + summary.bytes.len();
        about.salt.set(id.salt);
        about.number.set(id.number);
        about.end.set(summary.end as u64);
        about.charge.set(charge as u64);
        about.set_settled(summary.end, summary.bytes.len());
        state.segments.add(1);
        state.charge.add(charge as i64);

        for kill in summary.heads().flat_map(|head| head.kills).flatten() {
            replay.killed.entry(kill.segment()).or_default().insert(kill);
        }
        let killed = replay.killed.remove(&id.number).unwrap_or_default();
        for head in Vec::from_iter(summary.heads()).into_iter().rev() {
            let address = RecordAddress::new(id.number, head.offset);
            let Some(key) = head.key.filter(|_| !killed.contains(&address)) else { continue };
            let digest = self.catalog.digest(key);
            if self.catalog.find(digest)?.is_some() {
                replay.orphans.push(address);
                continue;
            }
            let Some(row) = self.row_for(digest)? else {
                let why = format!(
                    "it has more keys than an arena of {} can list, which is about {}. Create a \
                     larger arena.",
                    ByteSize(self.tier.memory.size()),
                    self.catalog.max_keys()
                );
                return Err(refusal(&self.tier.folder.path, ErrorKind::Exhausted, why));
            };
            if head.value_len >= LONG_VALUE {
                about.long_len.set(head.value_len as u64);
            }
            row.prepare(digest, key.len());
            row.location.set(Location::new(slot, head.offset, head.value_len).0);
            about.live.add(head.charge() as i64);
            state.live.add(head.charge() as i64);
            state.keys.add(1);
        }
        Ok(())
    }
}
