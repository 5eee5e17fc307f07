//! The structures in shared memory. All their fields are atomic, and any bit pattern is valid.
//!
//! Fields that different clients write lie 128 bytes apart.

use std::mem::offset_of;

use super::cell::{Half, Word};
use super::class::CLASSES;
use super::state::Record;
use super::units::PAGE;

pub(crate) const SETTINGS_LEN: usize = 128;

/// The first page.
#[repr(C)]
pub(crate) struct Header {
    _settings: [Word; SETTINGS_LEN / 8],
    pub(crate) census: Census,
    pub(crate) hazards: HazardsHeader,
    pub(crate) writer: KeysWriter,
    pub(crate) reader: KeysReader,
    /// The counters of the threads that have no lane.
    pub(crate) lookups: Lookups,
    _spare: [Word; 144],
    /// Spare hazards that were cleared in a marked group: an index plus 1, or 0. They are hints.
    pub(crate) holes: [Word; 16],
    /// A bit for each group of spare hazards that was last seen full. They are hints too.
    pub(crate) full_groups: [Word; 256],
}

/// The clients that sleep until some word changes. These are hints, which the first release ignores.
#[repr(C)]
pub(crate) struct Waiters {
    /// Not 0 if a client may be asleep.
    pub(crate) sleepers: Half,
    /// The time, in milliseconds, until which one waiter is the lookout for a dead holder.
    pub(crate) lookout: Half,
}

/// A time during which some costly work is not repeated. It is a hint too.
#[repr(C)]
pub(crate) struct Pause {
    /// When it began, in nanoseconds.
    pub(crate) since: Word,
    /// How long it lasts, or 0.
    pub(crate) length: Word,
}

#[repr(C, align(128))]
pub(crate) struct Census {
    /// The lock that is taken to bury a dead client.
    pub(crate) lock: Word,
    /// The last serial number that a client took.
    pub(crate) serials: Word,
    /// A count that changes after each burial.
    pub(crate) deaths: Word,
    /// No seat from this one on was ever taken.
    pub(crate) seats_used: Word,
    /// No lane from this one on was ever taken.
    pub(crate) lanes_used: Word,
    pub(crate) waiters: Waiters,
    /// When the next round for the dead and for idle blocks is due, before an eviction.
    pub(crate) before_eviction: Pause,
    /// The same before a refusal.
    pub(crate) before_refusal: Pause,
    /// A count that changes when a lane is marked as stocked.
    pub(crate) stockings: Word,
    /// `stockings` before the marked lanes were last cleared.
    pub(crate) stockings_cleared: Word,
    /// Not 0 if a dead client may be in quarantine. It is a hint, for the message of a refusal.
    pub(crate) quarantine: Word,
}

#[repr(C, align(128))]
pub(crate) struct HazardsHeader {
    /// How much of the spare table is in use: the low half for scans, the high half for readers.
    pub(crate) reach: Word,
    /// A count that changes after hazards were copied for a forked child.
    pub(crate) copies: Word,
    /// The longest that `reach` was before it was shortened.
    pub(crate) furthest: Word,
}

/// What only the holder of `lock` writes.
#[repr(C, align(128))]
pub(crate) struct KeysWriter {
    pub(crate) lock: Word,
    pub(crate) entries: Word,
    pub(crate) evictions: Word,
    /// The line of the first entry that has left the index and is not freed yet.
    pub(crate) retired: Word,
    /// The weight of the retired entries. At a threshold they are collected.
    pub(crate) retired_weight: Word,
    /// The bytes stored since `clock` moved.
    pub(crate) stored: Word,
    /// The CLOCK hand: the page where eviction continues.
    pub(crate) hand: Word,
    /// Entries last used at this time or before may be evicted.
    pub(crate) horizon: Word,
    /// The oldest use that a client of the first release has passed over in this lap of the hand.
    pub(crate) oldest: Word,
    pub(crate) waiters: Waiters,
    /// The most entries that the index has had since it was empty. It is a hint.
    pub(crate) peak: Word,
}

/// What every lookup reads, and a writer seldom changes.
#[repr(C, align(128))]
pub(crate) struct KeysReader {
    /// The directory's seqlock: a count of changes, above 8 bits of the directory's depth.
    pub(crate) shape: Word,
    /// The logical time with which entries are stamped when they are used.
    pub(crate) clock: Word,
}

#[repr(C, align(128))]
pub(crate) struct Lookups {
    pub(crate) hits: Word,
    pub(crate) misses: Word,
}

pub(crate) const BINS: usize = 448;
pub(crate) const NO_NODE: u64 = u64::MAX;

#[repr(C, align(4096))]
pub(crate) struct SubPool {
    pub(crate) lock: Word,
    /// The census's `deaths` before the last sweep.
    pub(crate) swept_deaths: Word,
    /// Not 0 if something was left for a sweep.
    pub(crate) littered: Word,
    /// No export that is still here is older than this time.
    pub(crate) exports_since: Word,
    /// The NUMA node, set at creation.
    pub(crate) node: Word,
    /// 1 or 2 if a claim that goes without the lock may have a hazard on one of the slabs.
    pub(crate) slab_hazards: Word,
    pub(crate) waiters: Waiters,
    _spare: Word,
    /// A bit for each of `bins` that is not empty.
    pub(crate) filled: [Word; BINS / 64],
    _spare_too: Word,
    /// The first free extent of each range of lengths.
    pub(crate) bins: [Half; BINS],
    /// The first slab with a free slot, for each class.
    pub(crate) slabs: [Half; CLASSES],
    pub(crate) tickets: Tickets,
}

#[repr(C, align(128))]
pub(crate) struct Tickets(pub(crate) Word);

/// The description of one page. Only an extent's first page has a state.
#[repr(C)]
pub(crate) struct Page {
    pub(crate) record: Record,
    /// The extent's length.
    pub(crate) pages: Half,
    /// The extent's first page: on every page of a slab, and on the last of a free extent.
    pub(crate) head: Half,
    /// The neighbours on a list of free extents or of slabs, or 0.
    pub(crate) next: Half,
    pub(crate) previous: Half,
}

#[repr(C)]
pub(crate) struct Seat {
    /// The client that sits here, or 0.
    pub(crate) client: Word,
    /// The client's process, in its own PID namespace. It is only shown to people.
    pub(crate) pid: Word,
    /// When a client with `has_device` was first seen dead, or 0.
    pub(crate) dead_since: Word,
    /// Not 0 if a device may be using the client's blocks.
    pub(crate) has_device: Half,
    /// Not 0 if the client counts as having a hazard on every block.
    pub(crate) protects_all: Half,
}

pub(crate) const LANE_HAZARDS: usize = 16;
pub(crate) const SHELF_DEPTH: usize = 8;

/// What one thread writes on its hot paths.
#[repr(C, align(4096))]
pub(crate) struct Lane {
    /// The client whose thread uses it, or 0.
    pub(crate) client: Word,
    /// Not 0 if the shelves may have blocks. It is a hint.
    pub(crate) stock: Word,
    pub(crate) lookups: Lookups,
    pub(crate) hazards: [Word; LANE_HAZARDS],
    /// The offsets of idle blocks that the client owns, or 0.
    pub(crate) shelves: [[Word; SHELF_DEPTH]; CLASSES],
    /// One bucket of the table of pledges. It has nothing to do with the lane's thread.
    pub(crate) pledges: [PledgePlace; LANE_PLEDGES],
}

pub(crate) const LANE_PLEDGES: usize = 16;

/// Where a client says that it is making the value of some key. All of it is a hint.
#[repr(C)]
pub(crate) struct PledgePlace {
    /// The low half of the maker's id above the low half of the key's hash, made odd; or 0.
    pub(crate) word: Word,
    /// A count that changes while the maker's process runs.
    pub(crate) beats: Half,
    /// The number of the place for which the maker itself waits, plus 1; or 0.
    pub(crate) awaited: Half,
    pub(crate) waiters: Waiters,
}

pub(crate) const BUCKET_SLOTS: usize = 8;
pub(crate) const BUCKETS: usize = 64;

/// One page of the index.
pub(crate) type Table = [[Word; BUCKET_SLOTS]; BUCKETS];

/// The end of an entry's line. The key's bytes lie just before it.
#[repr(C)]
pub(crate) struct Trailer {
    /// The offset of the value.
    pub(crate) value: Word,
    /// The value's length, above 16 bits of the key's.
    pub(crate) lens: Word,
    /// The clock at the last use.
    pub(crate) used: Word,
    /// The line of the next retired entry, or 0.
    pub(crate) next: Word,
}

const _: () = {
    assert!(offset_of!(Header, census) == 128 && offset_of!(Header, hazards) == 256);
    assert!(offset_of!(Header, writer) == 384 && offset_of!(Header, reader) == 512);
    assert!(offset_of!(Header, lookups) == 640 && offset_of!(Header, holes) == 1920);
    assert!(offset_of!(Header, full_groups) == 2048 && size_of::<Header>() == PAGE);
    assert!(offset_of!(Census, waiters) == 40 && offset_of!(Census, before_refusal) == 64);
    assert!(offset_of!(KeysWriter, waiters) == 72 && offset_of!(SubPool, waiters) == 48);
    assert!(offset_of!(Census, stockings) == 80 && offset_of!(KeysWriter, peak) == 80);
    assert!(offset_of!(SubPool, filled) == 64 && offset_of!(SubPool, bins) == 128);
    assert!(offset_of!(SubPool, slabs) == 1920 && offset_of!(SubPool, tickets) == 2176);
    assert!(offset_of!(Lane, lookups) == 128 && offset_of!(Lane, hazards) == 256);
    assert!(offset_of!(Lane, stock) == 8 && offset_of!(Lane, shelves) == 384);
    assert!(offset_of!(Lane, pledges) == 3712 && size_of::<PledgePlace>() == 24);
    assert!(size_of::<SubPool>() == PAGE && size_of::<Lane>() == PAGE);
    assert!(size_of::<Table>() == PAGE && size_of::<Record>() == 16);
    assert!(size_of::<Page>() == 32 && size_of::<Seat>() == 32 && size_of::<Trailer>() == 32);
};
