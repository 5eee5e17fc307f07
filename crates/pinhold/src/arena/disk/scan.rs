//! The segment reader: finding a segment's records, whatever has become of its bytes.
//!
//! The summary lists the records that were synced, so it is believed. The values' file is read only
//! where the summary is damaged, and beyond its end.

use std::fs::File;
use std::hash::Hasher;
use std::io;
use std::ops::Range;

use twox_hash::XxHash3_64;

use super::files;
use super::record::{
    ENTRY_ALIGN, HEAD_LEN, LONGEST_KEY, MAX_SEGMENT_LEN, RECORD_ALIGN, RecordHead, SegmentId,
    sum_of,
};

/// How much is read at a time, unless only the head of a long record is wanted.
const WINDOW: usize = 256 << 10;
/// After a record of this length, the next head is read alone.
const LONG_RECORD: usize = 16 << 10;
const LONGEST_HEAD: usize = HEAD_LEN + LONGEST_KEY;

pub(super) const NEVER_TORN: usize = usize::MAX;

/// Whole entries, in the order of their records. These are the bytes of a sound summary.
#[derive(Default, Debug)]
pub(super) struct Summary {
    pub(super) bytes: Vec<u8>,
    /// Where the last record ends.
    pub(super) end: usize,
    /// How many stretches of the values' file were passed over because they have no whole record.
    pub(super) holes: usize,
    /// The offsets of the whole heads whose values are torn.
    pub(super) torn: Vec<usize>,
}

impl Summary {
    pub(super) fn heads(&self) -> impl Iterator<Item = RecordHead<'_>> {
        heads_in(&self.bytes)
    }

    fn push(&mut self, head: &RecordHead<'_>, bytes: &[u8]) {
        self.bytes.extend(&bytes[..HEAD_LEN + head.key_len()]);
        self.bytes.resize(self.bytes.len().next_multiple_of(ENTRY_ALIGN), 0);
        self.end = head.end();
    }
}

/// The heads in a part of a [`Summary`]'s bytes.
pub(super) fn heads_in(mut bytes: &[u8]) -> impl Iterator<Item = RecordHead<'_>> {
    std::iter::from_fn(move || {
        RecordHead::read_unsummed(bytes).inspect(|head| bytes = &bytes[head.entry_len()..])
    })
}

/// A segment's values, read in order.
pub(super) struct SegmentReader<'a> {
    id: SegmentId,
    /// A missing file is an empty one.
    file: Option<&'a File>,
    window: Vec<u8>,
    /// The bytes of the file that the window starts with.
    shown: Range<usize>,
}

impl<'a> SegmentReader<'a> {
    pub(super) fn new(id: SegmentId, file: Option<&'a File>) -> Self {
        Self { id, file, window: Vec::new(), shown: 0..0 }
    }

    /// The file's `wanted` bytes, or fewer at its end. If it must read, it reads `ahead` or more.
    fn bytes(&mut self, wanted: Range<usize>, ahead: usize) -> io::Result<&[u8]> {
        if wanted.start < self.shown.start || wanted.end > self.shown.end {
            let len = wanted.len().max(ahead);
            self.window.resize(len.max(self.window.len()), 0);
            self.shown = wanted.start..wanted.start;
            if let Some(file) = self.file {
                self.shown.end += files::read(file, &mut self.window[..len], wanted.start, 1)?;
            }
        }
        let end = wanted.end.min(self.shown.end);
        Ok(&self.window[wanted.start - self.shown.start..end - self.shown.start])
    }

    /// The value of a record, unless it is damaged.
    pub(super) fn value(&mut self, head: &RecordHead<'_>) -> io::Result<Option<&[u8]>> {
        let value = self.bytes(head.value_start()..head.value_start() + head.value_len, WINDOW)?;
        Ok(Some(value).filter(|it| it.len() == head.value_len && sum_of(it) == head.value_sum))
    }

    /// Whether `bytes` of the file have that sum. It needs little memory for any length.
    fn has_sum(&mut self, bytes: Range<usize>, sum: u64) -> io::Result<bool> {
        let mut hasher = XxHash3_64::new();
        for start in bytes.clone().step_by(WINDOW) {
            let piece = start..bytes.end.min(start + WINDOW);
            let found = self.bytes(piece.clone(), WINDOW)?;
            if found.len() < piece.len() {
                return Ok(false);
            }
            hasher.write(found);
        }
        Ok(hasher.finish() == sum)
    }

    /// Whether the file has this very record, whole.
    pub(super) fn has(&mut self, head: &RecordHead<'_>) -> io::Result<bool> {
        let (id, start) = (self.id, head.value_start());
        Ok(RecordHead::read(self.bytes(head.offset..start, WINDOW)?, id) == Some(*head)
            && self.has_sum(start..start + head.value_len, head.value_sum)?)
    }

    /// Adds the records that lie between the end of `found` and `end`. Once `found` is `torn_from` bytes
    /// long, a record counts only if its value is whole too.
    pub(super) fn scan(
        &mut self,
        found: &mut Summary,
        end: usize,
        torn_from: usize,
    ) -> io::Result<()> {
        let (id, mut at, mut ahead, mut copy) = (self.id, found.end, LONGEST_HEAD, Vec::new());
        while at < end.min(MAX_SEGMENT_LEN) {
            let bytes = self.bytes(at..end.min(at + LONGEST_HEAD), ahead)?;
            if bytes.len() < HEAD_LEN {
                break;
            }
            let head = RecordHead::read(bytes, id).filter(|it| it.offset == at && it.end() <= end);
            let Some(head) = head else {
                (at, ahead) = (at + RECORD_ALIGN, WINDOW);
                continue;
            };
            bytes[..HEAD_LEN + head.key_len()].clone_into(&mut copy);
            let head = RecordHead::read_unsummed(&copy).expect("it was read just now");
            let value = head.value_start()..head.value_start() + head.value_len;
            if found.bytes.len() < torn_from || self.has_sum(value, head.value_sum)? {
                found.holes += usize::from(at > found.end);
                found.push(&head, &copy);
            } else {
                found.torn.push(at);
            }
            ahead = if head.end() - at < LONG_RECORD { WINDOW } else { LONGEST_HEAD };
            at = head.end();
        }
        Ok(())
    }

    /// All the records: those that the bytes of the summary's file list, and those that lie where
    /// it is damaged or beyond it, up to `end`. Only the last kind `may_be_torn`.
    pub(super) fn summarize(
        &mut self,
        stored: &[u8],
        end: usize,
        may_be_torn: bool,
    ) -> io::Result<Summary> {
        let mut found = Summary { bytes: Vec::with_capacity(stored.len()), ..Summary::default() };
        let (mut at, mut is_after_damage) = (0, false);
        while let Some(bytes) = stored.get(at..).filter(|bytes| !bytes.is_empty()) {
            let head = RecordHead::read(bytes, self.id).filter(|head| head.offset >= found.end);
            let Some(head) = head else {
                (at, is_after_damage) = (at + ENTRY_ALIGN, true);
                continue;
            };
            // A gap between whole entries was left by an earlier reader, for a torn record.
            if std::mem::take(&mut is_after_damage) {
                self.scan(&mut found, head.offset, NEVER_TORN)?;
                found.holes += usize::from(found.end < head.offset);
            }
            found.push(&head, bytes);
            at += head.entry_len();
        }
        // A summary grows only after a sync, so even its damaged bytes vouch for their records.
        self.scan(&mut found, end, if may_be_torn { stored.len() } else { NEVER_TORN })?;
        Ok(found)
    }
}
