//! The annex: what an arena of format 2 keeps about its disk, between its tables and its payload.
//! Nothing here may change without a new arena format.

use std::ffi::OsStr;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::record::{MAX_SEGMENT_LEN, RECORD_ALIGN, SegmentId, sum_of};
use crate::Result;
use crate::arena::format::{Half, PAGE, Waiters, Word};
use crate::arena::shared::{AnyBits, Segment, damaged};

pub(super) const MIN_DISK_SIZE: usize = 1 << 20;
pub(super) const MAX_DISK_SIZE: usize = 8 << 40;
pub(super) const MAX_PATH_LEN: usize = 3072;
pub(super) const MAX_SLOTS: usize = (1 << 16) - 1;
/// A value of this length or more has a segment to itself, whose slot has the length.
pub(super) const LONG_VALUE: usize = (1 << 26) - 1;
/// What a segment's two files may take beyond their lengths.
pub(super) const SEGMENT_OVERHEAD: usize = 8 << 10;
/// What the folder and the marker may take.
pub(super) const FOLDER_OVERHEAD: usize = 16 << 10;
/// A disk has this many full segments, within the limits on their length.
pub(super) const SEGMENTS: usize = 64;
const MIN_SEGMENT_LEN: usize = 64 << 10;
const MIN_TABLE_LEN: usize = 64 << 10;
const SETTINGS_WORDS: usize = 9;
pub(super) const JOURNAL_LEN: usize = 16;

/// The first page. It never changes, and each client keeps a copy.
#[derive(Clone, Debug)]
pub(super) struct DiskSettings {
    pub(super) size: usize,
    /// The most bytes of a segment that has more than one record, entries included.
    pub(super) segment_len: usize,
    pub(super) slots: usize,
    /// The catalog has up to `1 << max_depth` tables of `table_len` bytes.
    pub(super) max_depth: u32,
    pub(super) table_len: usize,
    pub(super) mode: u32,
    pub(super) evicts: bool,
    pub(super) identity: u64,
    pub(super) path: PathBuf,
}

/// The second page.
#[repr(C)]
pub(super) struct DiskHeader {
    pub(super) log: LogState,
    pub(super) journal: Journal,
    pub(super) keeper: KeeperState,
    pub(super) shape: CatalogShape,
    pub(super) traffic: Traffic,
}

/// What only the holder of `lock` writes.
#[repr(C, align(128))]
pub(super) struct LogState {
    pub(super) lock: Word,
    pub(super) waiters: Waiters,
    /// The slot of the segment that takes new records, plus 1; or 0.
    pub(super) active: Word,
    /// The number of the newest segment that there has been.
    pub(super) newest: Word,
    pub(super) segments: Word,
    pub(super) keys: Word,
    /// The sum of the segments' `live`.
    pub(super) live: Word,
    /// The sum of the segments' `charge`.
    pub(super) charge: Word,
    pub(super) written: Word,
    pub(super) evictions: Word,
    /// The file system is asked for its free space again when `written` would pass this.
    pub(super) allowance: Word,
    /// The offset of a block that is becoming a table, or 0.
    pub(super) new_table: Word,
    pub(super) tables: Word,
}

/// A redo log, which makes writes to several words one step.
#[repr(C, align(128))]
pub(super) struct Journal {
    /// How many of `writes` are committed and may not be done yet.
    pub(super) len: Word,
    /// The offset of a word, and its new value.
    pub(super) writes: [[Word; 2]; JOURNAL_LEN],
}

#[repr(C, align(128))]
pub(super) struct KeeperState {
    pub(super) lock: Word,
    pub(super) waiters: Waiters,
    /// A count that changes while the holder works.
    pub(super) progress: Word,
    /// The log's `written` when the last checkpoint began.
    pub(super) checkpoint: Word,
    /// The `errno` of a sync that failed, or 0.
    pub(super) failure: Word,
    /// The sum of the prefix that an eviction last spared, and the number of the last segment up to
    /// which all are mostly keys with that prefix. These are hints.
    pub(super) spared_sum: Word,
    pub(super) spared_through: Word,
}

/// A count of the catalog's splits, which readers check as in a seqlock.
#[repr(C, align(128))]
pub(super) struct CatalogShape(pub(super) Word);

/// Counts, and hints that any client writes with no lock.
#[repr(C, align(128))]
pub(super) struct Traffic {
    pub(super) reads: Word,
    pub(super) puts: Word,
    pub(super) damaged: Word,
    /// The time that admission goes by.
    pub(super) tick: Word,
    /// The count of lookups and puts at which the tick last moved.
    pub(super) ticked_at: Word,
    /// The bytes that memory takes with no question asked.
    pub(super) credit: Word,
    /// The next credit.
    pub(super) probe: Word,
    /// Memory's count of evictions when the credit was last cancelled.
    pub(super) evictions: Word,
    /// The tick at which the credit was last cancelled or given.
    pub(super) credited_at: Word,
}

/// One segment. Only `settled` is the keeper's; the rest is the log's.
#[repr(C)]
pub(super) struct SegmentSlot {
    /// It is 0 in a free slot.
    pub(super) number: Word,
    pub(super) salt: Word,
    /// Where its last record ends.
    pub(super) end: Word,
    /// The bytes of its records and their entries.
    pub(super) charge: Word,
    /// The same for the records that the catalog names.
    pub(super) live: Word,
    /// The length of its one value, if that is too long for the catalog to say.
    pub(super) long_len: Word,
    /// How far it is synced and summarized, in lines, above the summary's length in words.
    settled: Word,
    /// Memory's clock at its last record.
    pub(super) clock: Word,
}

// SAFETY: the type has only atomics and padding.
unsafe impl AnyBits for DiskHeader {}
// SAFETY: as above.
unsafe impl AnyBits for SegmentSlot {}

const _: () = {
    assert!(offset_of!(DiskHeader, journal) == 128 && offset_of!(DiskHeader, keeper) == 512);
    assert!(offset_of!(DiskHeader, shape) == 640 && offset_of!(DiskHeader, traffic) == 768);
    assert!(size_of::<DiskHeader>() <= PAGE && size_of::<SegmentSlot>() == 64);
};

impl SegmentSlot {
    const SUMMARY_BITS: u32 = 26;

    pub(super) fn id(&self) -> Option<SegmentId> {
        // The salt is written before the number, so it is that segment's or a later one's.
        let number = self.number.get();
        (number != 0).then(|| SegmentId { number, salt: self.salt.get() })
    }

    /// How much of the values is synced and summarized, and the summary's length.
    pub(super) fn settled(&self) -> (usize, usize) {
        let word = self.settled.get() as usize;
        ((word >> Self::SUMMARY_BITS) * RECORD_ALIGN, word % (1 << Self::SUMMARY_BITS) * 8)
    }

    pub(super) fn set_settled(&self, values: usize, summary: usize) {
        self.settled.set(((values / RECORD_ALIGN) << Self::SUMMARY_BITS | (summary / 8)) as u64);
    }
}

/// The annex's tables.
#[derive(Clone, Copy)]
pub(super) struct Annex<'a> {
    pub(super) header: &'a DiskHeader,
    pub(super) directory: &'a [Half],
    pub(super) slots: &'a [SegmentSlot],
}

pub(super) fn annex_start(segment: &Segment) -> usize {
    segment.tables.end.next_multiple_of(PAGE)
}

impl DiskSettings {
    /// The sizes for a disk of `size` bytes that has `segments` already, under an arena of `memory`.
    pub(super) fn sized(size: usize, segments: usize, memory: usize) -> Self {
        let segment_len = (size / SEGMENTS).clamp(MIN_SEGMENT_LEN, MAX_SEGMENT_LEN);
        let max_depth = (memory / 2 / MIN_TABLE_LEN).ilog2().min(12);
        Self {
            size,
            segment_len,
            // Any two segments in a row have more than `segment_len` bytes together, or a long value.
            slots: ((2 * size / segment_len.min(LONG_VALUE)).max(segments) + 32).min(MAX_SLOTS),
            max_depth,
            table_len: ((memory / 2) >> max_depth) / PAGE * PAGE,
            mode: 0,
            evicts: false,
            identity: 0,
            path: PathBuf::new(),
        }
    }

    /// The most that the segments may be charged while a put goes ahead. The rest is for compaction.
    pub(super) fn limit_for_puts(&self) -> usize {
        self.size - 2 * self.segment_len
    }

    /// The most bytes of live records. A sixteenth of the disk is then garbage before compaction
    /// must run, which bounds its write amplification.
    pub(super) fn capacity(&self) -> usize {
        let overhead = FOLDER_OVERHEAD + self.size / self.segment_len * SEGMENT_OVERHEAD;
        self.limit_for_puts() - self.size / 16 - overhead
    }

    fn slots_start(&self) -> usize {
        (2 * PAGE + (size_of::<Half>() << self.max_depth)).next_multiple_of(128)
    }

    pub(super) fn annex_len(&self) -> usize {
        self.slots_start() + self.slots * size_of::<SegmentSlot>()
    }

    pub(super) fn annex<'a>(&self, segment: &'a Segment) -> Result<Annex<'a>> {
        let start = annex_start(segment);
        Ok(Annex {
            header: &segment.in_rest(start, start + PAGE, 1)?[0],
            directory: segment.in_rest(start, start + 2 * PAGE, 1 << self.max_depth)?,
            slots: segment.in_rest(start, start + self.slots_start(), self.slots)?,
        })
    }

    fn page(segment: &Segment) -> Result<&[Word]> {
        segment.in_rest(0, annex_start(segment), PAGE / 8)
    }

    pub(super) fn write_to(&self, segment: &Segment) -> Result<()> {
        let Self { size, segment_len, slots, table_len, .. } = *self;
        let path = self.path.as_os_str().as_bytes();
        let sizes = [size, segment_len, slots, self.max_depth as usize, table_len, path.len()];
        let rest = [self.mode.into(), self.evicts.into(), self.identity];
        let words = sizes.map(|size| size as u64).into_iter().chain(rest);
        let mut bytes =
            Vec::from_iter(words.flat_map(u64::to_ne_bytes).chain(path.iter().copied()));
        bytes.resize(PAGE - 8, 0);
        bytes.extend(sum_of(&bytes).to_ne_bytes());
        let page = Self::page(segment)?.iter().zip(bytes.as_chunks().0);
        page.for_each(|(place, word)| place.set(u64::from_ne_bytes(*word)));
        Ok(())
    }

    pub(super) fn read_from(segment: &Segment) -> Result<Self> {
        let words = Vec::from_iter(Self::page(segment)?.iter().map(Word::get));
        let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));
        let [size, segment_len, slots, max_depth, table_len, path_len, mode, evicts] =
            std::array::from_fn(|index| words[index] as usize);
        let is_sound = words.last() == Some(&sum_of(&bytes[..PAGE - 8]))
            && (MIN_DISK_SIZE..=MAX_DISK_SIZE).contains(&size)
            && (MIN_SEGMENT_LEN..=MAX_SEGMENT_LEN.min(size / 16)).contains(&segment_len)
            && (1..=MAX_SLOTS).contains(&slots)
            && max_depth <= 16
            && (PAGE..segment.geometry.size).contains(&table_len)
            && path_len <= MAX_PATH_LEN;
        let settings = is_sound.then(|| Self {
            size,
            segment_len,
            slots,
            max_depth: max_depth as u32,
            table_len,
            mode: mode as u32 & 0o777,
            evicts: evicts != 0,
            identity: words[8],
            path: OsStr::from_bytes(&bytes[SETTINGS_WORDS * 8..][..path_len]).into(),
        });
        let fits = |it: &Self| annex_start(segment) + it.annex_len() <= segment.geometry.payload;
        settings.filter(fits).ok_or_else(damaged)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn long_values_have_slots_enough_to_fill_the_disk() {
        for size in [1usize, 16, 500, 2048].map(|count| count << 30) {
            let settings = DiskSettings::sized(size, 0, 8 << 30);
            let (most, capacity) = (settings.slots * LONG_VALUE, settings.capacity());
            assert!(most >= capacity, "{size}: the slots take {most} of {capacity} bytes");
        }
    }
}
