//! Making records durable, under the keeper's lock. Writers go on meanwhile.
//!
//! A *checkpoint* syncs the new records, and only then adds their entries to the summaries. Each of
//! its steps can be repeated, so a keeper that dies needs no repair.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use super::annex::KeeperState;
use super::catalog::Catalog;
use super::files;
use super::folder::SegmentPart;
use super::record::SegmentId;
use super::scan::{NEVER_TORN, SegmentReader, Summary};
use super::tier::Tier;
use crate::arena::shared::{Guard, Patience};
use crate::{ErrorKind, Result};

pub(super) struct Keeper<'a> {
    pub(super) tier: &'a Tier,
    pub(super) catalog: Catalog<'a>,
    pub(super) state: &'a KeeperState,
    _guard: Guard<'a>,
}

impl Tier {
    /// Takes the keeper's lock. With full patience, it waits for as long as the holder works.
    pub(super) fn keeper(&self, patience: Patience) -> Result<Keeper<'_>> {
        let (client, catalog) = (self.memory.member().client()?, self.catalog());
        let state = &catalog.annex.header.keeper;
        loop {
            let seen = state.progress.get();
            let is_at_work = || patience == Patience::Full && state.progress.get() != seen;
            match client.lock(&state.lock, &state.waiters, patience) {
                Err(error) if error.kind() == ErrorKind::TimedOut && is_at_work() => {}
                guard => {
                    let _guard = guard.inspect(|guard| guard.set_needs_repair(false))?;
                    return Ok(Keeper { tier: self, catalog, state, _guard });
                }
            }
        }
    }
}

impl Keeper<'_> {
    /// Makes every record that was committed before the call durable.
    pub(super) fn checkpoint(&self) -> Result<()> {
        self.tier.check_health()?;
        // Taking the lock finishes or undoes the work of a writer that died.
        let written = self.tier.lock_log(Patience::Full)?.state.written.get();
        if self.state.checkpoint.get() == written {
            return Ok(());
        }
        for (slot, about) in self.catalog.annex.slots.iter().enumerate() {
            let Some(id) = about.id() else { continue };
            let (settled, end) = (about.settled(), about.end.get() as usize);
            if settled.0 < end {
                let done = self.settle(slot, id, settled, end);
                self.tier.check_health()?;
                let summary = done.map_err(|cause| self.tier.folder.trouble("write to", &cause))?;
                about.set_settled(end, summary);
            }
        }
        self.state.checkpoint.set(written);
        Ok(())
    }

    /// Settles a segment up to `end`, and returns the new length of its summary.
    fn settle(
        &self,
        slot: usize,
        id: SegmentId,
        (settled, summary_len): (usize, usize),
        end: usize,
    ) -> io::Result<usize> {
        let Tier { folder, settings, .. } = self.tier;
        // An open file can be written and synced after someone has removed it.
        let is_linked = |file: &Arc<File>| file.metadata().is_ok_and(|it| it.nlink() > 0);
        let values = self.tier.values(slot, id)?.filter(is_linked).ok_or_else(files::gone)?;
        let mut new = Summary { end: settled, ..Summary::default() };
        SegmentReader::new(id, Some(&values)).scan(&mut new, end, NEVER_TORN)?;
        self.tier.sync(&values, files::sync)?;
        if settled == 0 {
            self.tier.sync(&folder.handle, files::sync_folder)?;
        }
        let summary = match folder.file(id, SegmentPart::Summary)? {
            Some(summary) => summary,
            None => {
                let path = folder.path_of(id, SegmentPart::Summary);
                files::create(&path, settings.mode).and_then(|()| files::open(&path, 0))?
            }
        };
        files::write(&summary, [&new.bytes], summary_len)?;
        self.tier.sync(&summary, files::sync)?;
        // Memory is the cache, so the page cache need not keep a second copy.
        files::advise(&values, end, libc::POSIX_FADV_DONTNEED);
        Ok(summary_len + new.bytes.len())
    }
}
