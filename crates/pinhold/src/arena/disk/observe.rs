//! Looking at a disk without joining it: with no lock, and with its files open only for reading.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

use super::annex::{DiskSettings, SegmentSlot};
use super::catalog::Catalog;
use super::files::if_found;
use super::folder::SegmentPart;
use super::record::{RecordAddress, SegmentId};
use super::scan::{SegmentReader, Summary};
use crate::Result;
use crate::arena::backing::DiskStats;
use crate::arena::shared::Segment;

pub(crate) struct DiskObserver<'a> {
    segment: &'a Segment,
    settings: DiskSettings,
}

impl<'a> DiskObserver<'a> {
    pub(crate) fn new(segment: &'a Segment) -> Result<Self> {
        let settings = DiskSettings::read_from(segment)?;
        settings.annex(segment)?;
        Ok(Self { segment, settings })
    }

    fn catalog(&self) -> Catalog<'_> {
        let (segment, settings) = (self.segment, &self.settings);
        Catalog { segment, settings, annex: settings.annex(segment).expect("`new` has checked it") }
    }

    /// The keys and the evictions.
    pub(crate) fn counts(&self) -> (usize, u64) {
        self.catalog().counts()
    }

    pub(crate) fn stats(&self) -> DiskStats {
        self.catalog().stats((false, false))
    }

    /// Calls `visit` with each key and its value's length, and says whether the files could be read.
    /// A key that is stored or compacted meanwhile may be missed or come twice.
    pub(crate) fn glance_at_keys(&self, mut visit: impl FnMut(&[u8], usize)) -> bool {
        let catalog = self.catalog();
        let mut list = |about: &SegmentSlot| -> Option<()> {
            let Some(id) = about.id().filter(|_| about.live.get() != 0) else { return Some(()) };
            let Some(summary) = self.summary(about, id).ok()? else {
                // Only a segment that has just ended may lack its file.
                return (about.id() != Some(id) || about.live.get() == 0).then_some(());
            };
            for head in summary.heads() {
                let (Some(key), address) = (head.key, RecordAddress::new(id.number, head.offset))
                else {
                    continue;
                };
                if catalog.find_at(catalog.digest(key), address).ok()?.is_some() {
                    visit(key, head.value_len);
                }
            }
            Some(())
        };
        catalog.annex.slots.iter().all(|about| list(about).is_some())
    }

    fn summary(&self, about: &SegmentSlot, id: SegmentId) -> io::Result<Option<Summary>> {
        let (settled, end) = (about.settled().1, about.end.get() as usize);
        let open = |part: SegmentPart| -> io::Result<Option<File>> {
            let mut options = fs::OpenOptions::new();
            options.read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
            if_found(options.open(self.settings.path.join(part.name(id))))
        };
        let Some(values) = open(SegmentPart::Values)? else { return Ok(None) };
        let mut stored = Vec::new();
        if let Some(summary) = open(SegmentPart::Summary)? {
            summary.take(settled as u64).read_to_end(&mut stored)?;
        }
        SegmentReader::new(id, Some(&values)).summarize(&stored, end, false).map(Some)
    }
}
