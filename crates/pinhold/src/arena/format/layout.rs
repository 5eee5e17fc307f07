//! The structures in shared memory. All their fields are atomic, and any bits are a value.
//!
//! Fields that different clients write lie 128 bytes apart.

use std::mem::offset_of;

use super::PAGE;
use super::cell::{Half, Word};
use super::class::CLASSES;
use super::geometry::SETTINGS_LEN;
use super::state::State;

/// The first page.
#[repr(C)]
pub(crate) struct Header {
    _settings: [Word; SETTINGS_LEN / 8],
    pub(crate) census: Census,
    pub(crate) holds: HoldsHeader,
    pub(crate) writer: KeysWriter,
    pub(crate) reader: KeysReader,
    /// For threads that have no lane.
    pub(crate) lookups: Lookups,
}

#[repr(C, align(128))]
pub(crate) struct Census {
    /// Held while a dead client is cleared away.
    pub(crate) lock: Word,
    /// The last serial number that a client took.
    pub(crate) serials: Word,
    /// Changes after each dead client is cleared away.
    pub(crate) deaths: Word,
    /// No seat from this one on was ever taken.
    pub(crate) seats_used: Word,
    /// No lane from this one on was ever taken.
    pub(crate) lanes_used: Word,
}

#[repr(C, align(128))]
pub(crate) struct HoldsHeader {
    /// How much of the table of holds is in use: for scanners below, for readers above.
    pub(crate) reach: Word,
    /// Changes after holds were copied for a forked child.
    pub(crate) copies: Word,
    /// The longest that `reach` was before it was cut back.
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
    /// Grows with what is retired; at a threshold the list is collected.
    pub(crate) retired_weight: Word,
    /// The bytes stored since `clock` moved.
    pub(crate) stored: Word,
    /// The page where eviction goes on.
    pub(crate) hand: Word,
    /// Entries last used at this time or before may be evicted.
    pub(crate) horizon: Word,
    /// The oldest use that the hand has passed over in this lap.
    pub(crate) oldest: Word,
}

/// What every lookup reads, and a writer seldom changes.
#[repr(C, align(128))]
pub(crate) struct KeysReader {
    /// A count of changes to the directory, above 8 bits of its depth.
    pub(crate) shape: Word,
    /// The time by which recency is told.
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
    /// 1 or 2 if a client may hold one of its slabs, in order to claim a block without the lock.
    pub(crate) slabs_held: Word,
    _spare: [Word; 2],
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

/// The truth about one block.
#[repr(C)]
pub(crate) struct Record {
    state: Word,
    /// The block's length, kept up to date only where another client needs it. For a slab, a bit
    /// for each free slot.
    pub(crate) len: Word,
}

impl Record {
    #[inline(always)]
    pub(crate) fn state(&self) -> State {
        State(self.state.get())
    }

    #[inline(always)]
    pub(crate) fn set_state(&self, state: State) {
        self.state.set(state.0);
    }

    /// Changes the state if it is still `old`, and says whether it did.
    #[inline]
    pub(crate) fn change(&self, old: State, new: State) -> bool {
        self.state.replace(old.0, new.0)
    }
}

/// One for each page. Only that of an extent's first page has a state.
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
    /// In the client's own PID namespace. It is only shown to people.
    pub(crate) pid: Word,
    /// When a client with `has_device` was first seen dead, or 0.
    pub(crate) dead_since: Word,
    /// Not 0 if a device may be using the client's blocks.
    pub(crate) has_device: Half,
    /// Not 0 if the client counts as holding every block.
    pub(crate) holds_all: Half,
}

pub(crate) const LANE_HOLDS: usize = 16;
pub(crate) const SHELF_DEPTH: usize = 8;

/// What one thread writes on its hot paths.
#[repr(C, align(4096))]
pub(crate) struct Lane {
    /// The client whose thread uses it, or 0.
    pub(crate) client: Word,
    pub(crate) lookups: Lookups,
    pub(crate) holds: [Word; LANE_HOLDS],
    /// The offsets of idle blocks that the client owns, or 0.
    pub(crate) shelves: [[Word; SHELF_DEPTH]; CLASSES],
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
    assert!(offset_of!(Header, census) == 128 && offset_of!(Header, holds) == 256);
    assert!(offset_of!(Header, writer) == 384 && offset_of!(Header, reader) == 512);
    assert!(offset_of!(Header, lookups) == 640);
    assert!(offset_of!(SubPool, filled) == 64 && offset_of!(SubPool, bins) == 128);
    assert!(offset_of!(SubPool, slabs) == 1920 && offset_of!(SubPool, tickets) == 2176);
    assert!(offset_of!(Lane, lookups) == 128 && offset_of!(Lane, holds) == 256);
    assert!(offset_of!(Lane, shelves) == 384);
    assert!(size_of::<SubPool>() == PAGE && size_of::<Lane>() == PAGE);
    assert!(size_of::<Table>() == PAGE && size_of::<Record>() == 16);
    assert!(size_of::<Page>() == 32 && size_of::<Seat>() == 32 && size_of::<Trailer>() == 32);
};
