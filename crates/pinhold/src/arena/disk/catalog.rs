//! The catalog: where each key's record is. It uses extendible hashing, with two buckets for each
//! key, as the index does. It keeps 96 bits of a key's hash in place of the key.
//!
//! Its tables are never freed, and it is valid after each write. So readers need no hazard, and
//! never wait.

use twox_hash::XxHash3_128;

use super::annex::{Annex, DiskSettings, LONG_VALUE};
use super::record::{LINE_BITS, RECORD_ALIGN, RecordAddress, SegmentId, charge_of};
use crate::Result;
use crate::arena::format::{LINE, PAGE, Word, directory};
use crate::arena::shared::{AnyBits, Segment, damaged};
use crate::sys::prefetch;

const ROWS: usize = 16;
const LEN_BITS: u32 = LONG_VALUE.count_ones();

/// The parts of a row's `rest`, below the digest's high bits.
const KEY_LEN_SHIFT: u32 = 17;
const WAS_READ: u64 = 1 << 16;
const STAMP: u64 = WAS_READ - 1;

#[repr(C)]
pub(super) struct CatalogBucket {
    /// The low 64 bits of each digest.
    low: [Word; ROWS],
    /// Its high 32 bits, the key's length, whether the value was read, and the tick of its last use.
    rest: [Word; ROWS],
    /// A [`Location`], or 0 in an empty row.
    location: [Word; ROWS],
}

// SAFETY: the type has only atomics.
unsafe impl AnyBits for CatalogBucket {}

/// 96 bits of a key's hash, which is seeded with the arena's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Digest(pub(super) u128);

impl Digest {
    fn low(self) -> u64 {
        self.0 as u64
    }

    /// Its low bits pick the table.
    fn high(self) -> u64 {
        (self.0 >> 64) as u64
    }
}

/// A segment's slot plus 1, a record's line, and its value's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Location(pub(super) u64);

impl Location {
    pub(super) fn new(slot: usize, offset: usize, value_len: usize) -> Self {
        let place = (slot + 1) << LINE_BITS | (offset / RECORD_ALIGN);
        Self((place << LEN_BITS | value_len.min(LONG_VALUE)) as u64)
    }
}

#[derive(Clone, Copy)]
pub(super) struct CatalogRow<'a> {
    low: &'a Word,
    rest: &'a Word,
    pub(super) location: &'a Word,
}

impl CatalogRow<'_> {
    /// Names a key in an empty row, which stays empty until it gets a location.
    pub(super) fn prepare(self, digest: Digest, key_len: usize) {
        self.low.set(digest.low());
        self.rest.set(digest.high() << 32 | (key_len as u64) << KEY_LEN_SHIFT);
    }

    /// Notes a use at the tick `now`, and returns the ticks since the last, modulo 65,536.
    pub(super) fn stamp(self, now: u64, is_read: bool) -> u64 {
        let old = self.rest.get();
        // If the row has just gone to another key, this changes only that key's hints.
        self.rest.replace(old, old & !STAMP | now & STAMP | if is_read { WAS_READ } else { 0 });
        now.wrapping_sub(old) & STAMP
    }

    /// Whether the value was read from the disk since this was last asked.
    pub(super) fn take_was_read(self) -> bool {
        let old = self.rest.get();
        old & WAS_READ != 0 && (self.rest.replace(old, old & !WAS_READ), true).1
    }
}

/// What the catalog said of a key at one moment.
#[derive(Clone, Copy)]
pub(super) struct Listed<'a> {
    pub(super) row: CatalogRow<'a>,
    pub(super) digest: Digest,
    pub(super) location: Location,
    pub(super) slot: usize,
    pub(super) segment: SegmentId,
    pub(super) offset: usize,
    pub(super) key_len: usize,
    pub(super) value_len: usize,
}

impl Listed<'_> {
    pub(super) fn address(&self) -> RecordAddress {
        RecordAddress::new(self.segment.number, self.offset)
    }

    pub(super) fn charge(&self) -> usize {
        charge_of(self.key_len, self.value_len)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Catalog<'a> {
    pub(super) segment: &'a Segment,
    pub(super) settings: &'a DiskSettings,
    pub(super) annex: Annex<'a>,
}

impl<'a> Catalog<'a> {
    pub(super) fn digest(&self, key: &[u8]) -> Digest {
        Digest(XxHash3_128::oneshot_with_seed(self.segment.geometry.id, key) >> 32)
    }

    /// How many keys are sure to fit. The first table to overflow is over three quarters full.
    pub(super) fn max_keys(&self) -> usize {
        (self.buckets() * ROWS * 5 / 8) << self.settings.max_depth
    }

    /// The bytes of its tables.
    pub(super) fn bytes(&self) -> usize {
        let tables = self.annex.header.log.tables.get() as usize;
        tables.min(self.annex.directory.len()) * self.settings.table_len
    }

    fn buckets(&self) -> usize {
        self.settings.table_len / size_of::<CatalogBucket>()
    }

    pub(super) fn table_number(&self, digest: Digest) -> usize {
        directory::table_number(self.annex.directory, digest.high(), self.settings.max_depth)
    }

    pub(super) fn table_at(&self, offset: usize) -> Result<&'a [CatalogBucket]> {
        self.segment.in_payload(offset, self.buckets())
    }

    /// The rows of a table. A table that does not exist has none.
    pub(super) fn rows(
        &self,
        number: usize,
    ) -> Result<impl Iterator<Item = CatalogRow<'a>> + use<'a>> {
        let table = match self.annex.directory[number].get() {
            0 => &[],
            page => self.table_at(page as usize * PAGE)?,
        };
        Ok(table.iter().flat_map(CatalogBucket::rows))
    }

    fn buckets_of(&self, digest: Digest) -> Result<[&'a CatalogBucket; 2]> {
        let page = self.annex.directory[self.table_number(digest)].get();
        let table = self.table_at(page as usize * PAGE)?;
        let pick = |bits: u64| &table[((bits & 0xffff_ffff) as usize * table.len()) >> 32];
        Ok([pick(digest.low()), pick(digest.low() >> 32)])
    }

    /// Starts to load what [`Self::find`] will read.
    pub(super) fn prefetch(&self, digest: Digest) {
        for bucket in self.buckets_of(digest).into_iter().flatten() {
            let words = [&bucket.low, &bucket.rest, &bucket.location];
            words.iter().flat_map(|all| all.iter().step_by(LINE / 8)).for_each(|it| prefetch(it));
        }
    }

    /// What a row says, unless it is empty.
    pub(super) fn read(&self, row: CatalogRow<'a>) -> Result<Option<Listed<'a>>> {
        loop {
            let location = row.location.get();
            if location == 0 {
                return Ok(None);
            }
            let (low, rest, place) = (row.low.get(), row.rest.get(), location as usize >> LEN_BITS);
            let slot = (place >> LINE_BITS).wrapping_sub(1);
            let about = self.annex.slots.get(slot).ok_or_else(damaged)?;
            let value_len = match location as usize & LONG_VALUE {
                LONG_VALUE => (about.long_len.get() as usize).min(self.segment.geometry.size),
                len => len,
            };
            let segment = about.id();
            // A slot is freed only when no row names it, so all of this was true together.
            if row.location.get() == location {
                return Ok(Some(Listed {
                    row,
                    digest: Digest(u128::from(rest >> 32) << 64 | u128::from(low)),
                    location: Location(location),
                    slot,
                    segment: segment.ok_or_else(damaged)?,
                    offset: place % (1 << LINE_BITS) * RECORD_ALIGN,
                    key_len: (rest as u32 >> KEY_LEN_SHIFT) as usize,
                    value_len,
                }));
            }
        }
    }

    /// Finds a key with no lock. The search starts again only if a table was split meanwhile.
    pub(super) fn find(&self, digest: Digest) -> Result<Option<Listed<'a>>> {
        let shape = &self.annex.header.shape.0;
        loop {
            let seen = shape.get();
            for row in self.buckets_of(digest)?.into_iter().flat_map(CatalogBucket::rows) {
                if row.low.get() == digest.low()
                    && let Some(listed) = self.read(row)?.filter(|it| it.digest == digest)
                {
                    return Ok(Some(listed));
                }
            }
            if shape.get() == seen {
                return Ok(None);
            }
        }
    }

    /// Finds a key if its record is at `address`.
    pub(super) fn find_at(
        &self,
        digest: Digest,
        address: RecordAddress,
    ) -> Result<Option<Listed<'a>>> {
        Ok(self.find(digest)?.filter(|listed| listed.address() == address))
    }

    /// An empty row in the emptier of a key's buckets. The caller has the log's lock.
    pub(super) fn empty_row(&self, digest: Digest) -> Result<Option<CatalogRow<'a>>> {
        let empty = |bucket: &'a CatalogBucket| bucket.rows().filter(|it| it.location.get() == 0);
        let emptier = self.buckets_of(digest)?.into_iter().max_by_key(|it| empty(it).count());
        Ok(emptier.and_then(|bucket| empty(bucket).next()))
    }

    /// Fills the `new` table with the rows of table `number` whose digests have `bit` set.
    pub(super) fn copy_half(&self, number: usize, bit: u32, new: &[CatalogBucket]) -> Result<()> {
        for (from, to) in self.rows(number)?.zip(new.iter().flat_map(CatalogBucket::rows)) {
            if from.rest.get() >> 32 >> bit & 1 == 1 && from.location.get() != 0 {
                to.low.set(from.low.get());
                to.rest.set(from.rest.get());
                to.location.set(from.location.get());
            }
        }
        Ok(())
    }

    /// Empties the rows of a table that a split has copied to another.
    pub(super) fn drop_copied(&self, number: usize) -> Result<()> {
        for row in self.rows(number)?.filter(|row| row.location.get() != 0) {
            if self.table_number(Digest(u128::from(row.rest.get() >> 32) << 64)) != number {
                row.location.set(0);
            }
        }
        Ok(())
    }
}

impl CatalogBucket {
    fn rows(&self) -> impl Iterator<Item = CatalogRow<'_>> {
        (0..ROWS).map(|at| CatalogRow {
            low: &self.low[at],
            rest: &self.rest[at],
            location: &self.location[at],
        })
    }
}
