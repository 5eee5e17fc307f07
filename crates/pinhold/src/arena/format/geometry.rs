//! The settings that are fixed when an arena is created, and the places of its tables.
//!
//! Each client checks them once and keeps a private copy, so no later damage can move a bound.

use std::ops::Range;

use super::cell::{Half, Word};
use super::hash::hash;
use super::layout::{Page, SETTINGS_LEN, Seat};
use super::state::ClientId;
use super::units::{LINE, LINE_BITS, PAGE};

/// The format of an arena without a disk.
const PLAIN: u64 = 1;
/// The format of an arena with an annex. A client must know all its flags.
const WITH_ANNEX: u64 = 2;
/// The top 16 bits of word 14, if the rest is a hash of the boot's id.
const BOOT_TAG: u64 = 0xb007;
const MAGIC: u64 = u64::from_le_bytes(*b"pinhold\0");

pub(crate) const MIN_SIZE: usize = 1 << 20;
pub(crate) const MAX_SIZE: usize = (LINE << LINE_BITS) / 2;
pub(crate) const MAX_SUB_POOLS: usize = 256;
pub(crate) const MAX_SEATS: usize = ClientId::NO_SEAT;
pub(crate) const MAX_HAZARDS: usize = 1 << 30;
/// The bits of a key's hash that the index keeps, which bound the directory's depth.
pub(crate) const TAG_BITS: u32 = 64 - LINE_BITS;

pub(crate) mod flag {
    pub(crate) const EVICT: u64 = 1;
    pub(crate) const TEMPORARY: u64 = 2;
    pub(crate) const HUGE_PAGES: u64 = 4;
    pub(crate) const BOUND: u64 = 8;
    pub(crate) const INTERLEAVED: u64 = 16;
    /// It is stored only in format 2, and means nothing in format 1.
    pub(crate) const DISK: u64 = 32;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) id: u64,
    pub(crate) flags: u64,
    pub(crate) size: usize,
    /// The size before it was rounded up.
    pub(crate) asked: usize,
    pub(crate) seats: usize,
    pub(crate) lanes: usize,
    pub(crate) hazards: usize,
    pub(crate) sub_pools: usize,
    /// Where the first sub-pool starts.
    pub(crate) payload: usize,
    /// The length of each sub-pool but the last, which takes the rest.
    pub(crate) stride: usize,
    pub(crate) claim_timeout_ms: u64,
    pub(crate) quarantine_ms: u64,
    /// The [`boot_mark`] of an arena whose file would outlast a reboot.
    pub(crate) boot: Option<u64>,
}

/// What an arena records of the boot that has this id.
pub(crate) fn boot_mark(id: &[u8]) -> u64 {
    BOOT_TAG << 48 | hash(0, id) >> 16
}

/// Why bytes are not the settings of an arena that this release can open.
pub(crate) enum Unreadable {
    NoArena,
    Newer(u64),
    Damaged,
}

/// The offsets of the tables.
#[derive(Clone, Copy)]
pub(crate) struct Tables {
    pub(crate) lanes: usize,
    pub(crate) pages: usize,
    pub(crate) directory: usize,
    pub(crate) hazards: usize,
    pub(crate) seats: usize,
    /// The end of the last table. The disk's annex lies between the next page and the payload.
    pub(crate) end: usize,
    /// The directory has `1 << max_depth` entries.
    pub(crate) max_depth: u32,
}

impl Tables {
    pub(crate) const ROOT: usize = PAGE;
    pub(crate) const SUB_POOLS: usize = 2 * PAGE;
}

impl Geometry {
    pub(crate) fn tables(&self) -> Tables {
        let after = |start: usize, len: usize| (start + len).next_multiple_of(128);
        let max_depth = (self.size / (2 * PAGE)).next_power_of_two().ilog2().min(TAG_BITS);
        let lanes = Tables::SUB_POOLS + self.sub_pools * PAGE;
        let pages = lanes + self.lanes * PAGE;
        let directory = after(pages, self.size / PAGE * size_of::<Page>());
        let hazards = after(directory, size_of::<Half>() << max_depth);
        let seats = after(hazards, self.hazards * size_of::<Word>());
        let end = after(seats, self.seats * size_of::<Seat>());
        Tables { lanes, pages, directory, hazards, seats, end, max_depth }
    }

    pub(crate) fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    /// The bytes of a sub-pool.
    #[inline]
    pub(crate) fn span(&self, sub_pool: usize) -> Range<usize> {
        let start = self.payload + sub_pool * self.stride;
        start..if sub_pool + 1 == self.sub_pools { self.size } else { start + self.stride }
    }

    /// The sub-pool that an offset lies in, or the nearest.
    #[inline]
    pub(crate) fn sub_pool_at(&self, offset: usize) -> usize {
        (offset.saturating_sub(self.payload) / self.stride).min(self.sub_pools - 1)
    }

    /// Whether a block could be `len` bytes at `offset`.
    #[inline(always)]
    pub(crate) fn admits(&self, offset: usize, len: usize) -> bool {
        offset.is_multiple_of(LINE)
            && (self.payload..self.size).contains(&offset)
            && len <= self.size - offset
    }

    pub(crate) fn is_sound(&self) -> bool {
        (MIN_SIZE..=MAX_SIZE).contains(&self.size)
            && (1..=MAX_SEATS).contains(&self.seats)
            && self.lanes <= MAX_SEATS
            && (1..=MAX_HAZARDS).contains(&self.hazards)
            && (1..=MAX_SUB_POOLS).contains(&self.sub_pools)
            && [self.size, self.payload, self.stride].iter().all(|n| n.is_multiple_of(PAGE))
            && (self.tables().end..self.size).contains(&self.payload)
            && (PAGE..=(self.size - self.payload) / self.sub_pools).contains(&self.stride)
    }

    pub(crate) fn to_bytes(self) -> [u8; SETTINGS_LEN] {
        let Self { size, seats, lanes, hazards, sub_pools, payload, stride, .. } = self;
        let version = if self.has(flag::DISK) { WITH_ANNEX } else { PLAIN };
        let words = [MAGIC, version, self.id, self.flags]
            .into_iter()
            .chain([size, seats, lanes, hazards, sub_pools, payload, stride].map(|n| n as u64))
            .chain([self.claim_timeout_ms, self.quarantine_ms, self.asked as u64])
            .chain(self.boot);
        let mut bytes = [0; SETTINGS_LEN];
        for (place, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
            *place = word.to_ne_bytes();
        }
        let (summed, sum) = bytes.split_at_mut(SETTINGS_LEN - 8);
        sum.copy_from_slice(&hash(0, summed).to_ne_bytes());
        bytes
    }

    pub(crate) fn from_bytes(bytes: &[u8; SETTINGS_LEN]) -> Result<Self, Unreadable> {
        let word = |index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]);
        if word(0) != MAGIC {
            return Err(Unreadable::NoArena);
        }
        let flags = match word(1) {
            ..=PLAIN => word(3) & !flag::DISK,
            WITH_ANNEX if (flag::DISK..2 * flag::DISK).contains(&word(3)) => word(3),
            version => return Err(Unreadable::Newer(version)),
        };
        let [size, seats, lanes, hazards, sub_pools, payload, stride] =
            std::array::from_fn(|index| word(4 + index) as usize);
        let geometry = Self {
            id: word(2),
            flags,
            size,
            seats,
            lanes,
            hazards,
            sub_pools,
            payload,
            stride,
            claim_timeout_ms: word(11),
            quarantine_ms: word(12),
            asked: word(13) as usize,
            boot: Some(word(14)).filter(|word| word >> 48 == BOOT_TAG),
        };
        // Other values of word 14 and format 1's unknown flags are for later releases.
        let is_whole = word(1) >= PLAIN && word(15) == hash(0, &bytes[..SETTINGS_LEN - 8]);
        if is_whole && geometry.is_sound() { Ok(geometry) } else { Err(Unreadable::Damaged) }
    }
}
