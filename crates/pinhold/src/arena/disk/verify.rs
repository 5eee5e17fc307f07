//! Checking the disk: every live record, the summaries, and the counts in the annex.

use super::files;
use super::folder::SegmentPart;
use super::record::{RecordAddress, SegmentId};
use super::scan::SegmentReader;
use super::tier::Tier;
use crate::arena::shared::{Patience, ensure};
use crate::{Error, ErrorKind, Result};

/// What the check of the files has found.
#[derive(Default)]
struct Findings {
    /// The live records that the summaries list.
    live: u64,
    damaged: u64,
    /// The key and the file of the first damaged record.
    first: Option<(Vec<u8>, String)>,
    damaged_summary: Option<String>,
}

impl Tier {
    /// It changes nothing. The counts are verified only if nobody writes meanwhile.
    pub(super) fn verify(&self) -> Result<()> {
        let state = || {
            self.lock_log(Patience::Full)
                .map(|it| [&it.state.written, &it.state.charge].map(|it| it.get()))
        };
        let (before, mut findings) = (state()?, Findings::default());
        for (slot, id) in self.segments() {
            self.verify_segment(slot, id, &mut findings)?;
        }
        let counts = self.verify_counts(findings.live);
        let counts = if state()? == before { counts } else { Ok(()) };
        let outcome = findings.into_result().and(counts).and(self.check_health());
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Corrupt => Error::new(
                error.kind(),
                format!("in the disk folder {:?}: {error}", self.folder.path),
            ),
            _ => error,
        })
    }

    fn verify_segment(&self, slot: usize, id: SegmentId, findings: &mut Findings) -> Result<()> {
        let (catalog, cannot) = (self.catalog(), |cause| self.folder.trouble("read", &cause));
        let about = &catalog.annex.slots[slot];
        let settled = about.settled().1;
        let stored = self.folder.summary_of(id).map_err(cannot)?;
        let summary = self.summary(slot, id)?;
        let file = self.folder.file(id, SegmentPart::Values).map_err(cannot)?;
        let mut reader = SegmentReader::new(id, file.as_ref());
        for head in summary.heads() {
            let Some(key) = head.key else { continue };
            let address = RecordAddress::new(id.number, head.offset);
            let is_live = || catalog.find_at(catalog.digest(key), address).map(|it| it.is_some());
            if !is_live()? {
                continue;
            }
            findings.live += 1;
            if !reader.has(&head).map_err(cannot)? && is_live()? {
                findings.damaged += 1;
                findings.first.get_or_insert_with(|| (key.into(), SegmentPart::Values.name(id)));
            }
        }
        file.inspect(|file| files::advise(file, about.settled().0, libc::POSIX_FADV_DONTNEED));
        // A segment with no live record may be half deleted.
        let is_sound = stored.get(..settled).is_some_and(|it| summary.bytes.starts_with(it));
        if !is_sound && about.live.get() != 0 && about.id() == Some(id) {
            findings.damaged_summary = Some(SegmentPart::Summary.name(id));
        }
        Ok(())
    }

    fn verify_counts(&self, listed_live: u64) -> Result<()> {
        let catalog = self.catalog();
        let (state, slots) = (&catalog.annex.header.log, catalog.annex.slots);
        let (mut live, mut keys) = (vec![0; slots.len()], 0);
        for number in 0..catalog.annex.directory.len() {
            for row in catalog.rows(number)? {
                let Some(listed) = catalog.read(row)? else { continue };
                let is_found = catalog
                    .find(listed.digest)?
                    .is_some_and(|it| std::ptr::eq(it.row.location, row.location));
                ensure!(is_found, "a key of table {number} is there twice, or in a wrong place");
                (live[listed.slot], keys) = (live[listed.slot] + listed.charge() as u64, keys + 1);
            }
        }
        ensure!(keys == state.keys.get(), "the count of keys is false");
        ensure!(
            keys == listed_live,
            "{} records are damaged, and their keys too. Listing the keys drops them.",
            keys.abs_diff(listed_live)
        );
        let used = || slots.iter().zip(&live).filter(|(about, _)| about.id().is_some());
        let charge = used().fold(0, |sum: u64, (about, _)| sum.wrapping_add(about.charge.get()));
        ensure!(
            used().all(|(about, &live)| about.live.get() == live)
                && [live.iter().sum(), charge, used().count() as u64]
                    == [&state.live, &state.charge, &state.segments].map(|it| it.get()),
            "the counts of bytes are false"
        );
        for key in self.memory.keys() {
            ensure!(catalog.find(catalog.digest(&key?))?.is_some(), "a key is only in memory");
        }
        Ok(())
    }
}

impl Findings {
    fn into_result(self) -> Result<()> {
        let message = match (self.first, self.damaged_summary) {
            (Some((key, file)), _) => format!(
                "{} of its {} values are damaged, the first under the key \"{}\" in {file}. Those \
                 keys miss; a get drops one, and a put replaces it.",
                self.damaged,
                self.live,
                key.escape_ascii()
            ),
            (None, Some(file)) => format!(
                "{file} is damaged, which has cost no value. A new arena on the folder mends it."
            ),
            (None, None) => return Ok(()),
        };
        Err(Error::new(ErrorKind::Corrupt, message))
    }
}
