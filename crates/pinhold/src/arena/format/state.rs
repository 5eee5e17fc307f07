//! The word that says what a block or an extent is.

use super::cell::Word;

/// The bits of a state below its kind.
pub(crate) const DETAIL_BITS: u32 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A free slot, a page inside an extent, or a free extent that is on no list.
    Blank = 0,
    /// A free extent on its list.
    Free = 1,
    /// An extent cut into slots. The detail is their class.
    Slab = 2,
    /// Part of a block that starts in an earlier sub-pool. The detail is that block's first page.
    Tail = 3,
    /// A block in use or on a shelf. The detail is the owner.
    Owned = 4,
    /// A block that waits for its claim. The detail is the ticket of its handle.
    Exported = 5,
    /// A read-only block. The detail is the ticket of its handle.
    Frozen = 6,
    /// A value, a key, or both. The detail is the line of the entry.
    Keyed = 7,
    /// A page of the index.
    Index = 8,
    /// A table of the disk's catalog, in format 2. It is never moved or freed.
    Catalog = 9,
    Unknown,
}

impl Kind {
    #[inline(always)]
    pub(crate) fn with(self, detail: u64) -> BlockState {
        BlockState((self as u64) << DETAIL_BITS | detail & ((1 << DETAIL_BITS) - 1))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockState(pub(crate) u64);

impl BlockState {
    pub(crate) const BLANK: Self = Self(0);
    pub(crate) const FREE: Self = Self((Kind::Free as u64) << DETAIL_BITS);
    /// A block that nobody owns, which the next sweep frees.
    pub(crate) const ABANDONED: Self = Self((Kind::Owned as u64) << DETAIL_BITS);
    pub(crate) const INDEX: Self = Self((Kind::Index as u64) << DETAIL_BITS);

    #[inline(always)]
    pub(crate) fn kind(self) -> Kind {
        match self.0 >> DETAIL_BITS {
            0 => Kind::Blank,
            1 => Kind::Free,
            2 => Kind::Slab,
            3 => Kind::Tail,
            4 => Kind::Owned,
            5 => Kind::Exported,
            6 => Kind::Frozen,
            7 => Kind::Keyed,
            8 => Kind::Index,
            9 => Kind::Catalog,
            _ => Kind::Unknown,
        }
    }

    #[inline(always)]
    pub(crate) fn detail(self) -> u64 {
        self.0 & ((1 << DETAIL_BITS) - 1)
    }

    #[inline(always)]
    pub(crate) fn is_block(self) -> bool {
        (Kind::Owned as u64..=Kind::Catalog as u64).contains(&(self.0 >> DETAIL_BITS))
    }
}

/// Names one export, or one freezing, of a block: the time in milliseconds, then a count.
///
/// Two tickets for one offset are equal only if the sub-pool's 24-bit count has come round to the
/// same number and the 36-bit time has too, which takes two years.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket(pub(crate) u64);

impl Ticket {
    const COUNT_BITS: u32 = 24;
    const TIME_MASK: u64 = (1 << (DETAIL_BITS - Self::COUNT_BITS)) - 1;

    pub(crate) fn new(now: u64, count: u64) -> Self {
        Self((now & Self::TIME_MASK) << Self::COUNT_BITS | count & ((1 << Self::COUNT_BITS) - 1))
    }

    /// The age in milliseconds. For a ticket of another boot that lies ahead, it is the distance.
    pub(crate) fn age(self, now: u64) -> u64 {
        let age = now.wrapping_sub(self.0 >> Self::COUNT_BITS) & Self::TIME_MASK;
        age.min(Self::TIME_MASK + 1 - age)
    }
}

/// A client's id: a serial number that no other client ever has, then the client's seat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClientId(pub(crate) u64);

impl ClientId {
    pub(crate) const SEAT_BITS: u32 = 16;
    /// How many serial numbers there are.
    pub(crate) const SERIALS: u64 = 1 << (DETAIL_BITS - Self::SEAT_BITS);
    /// The seat of a client that has none yet.
    pub(crate) const NO_SEAT: usize = (1 << Self::SEAT_BITS) - 1;

    pub(crate) fn new(serial: u64, seat: usize) -> Self {
        Self((serial << Self::SEAT_BITS | seat as u64) & ((1 << DETAIL_BITS) - 1))
    }

    /// The byte of the file that the client keeps locked. No client has 0.
    pub(crate) fn serial(self) -> u64 {
        self.0 >> Self::SEAT_BITS
    }

    #[inline(always)]
    pub(crate) fn seat(self) -> usize {
        self.0 as usize & Self::NO_SEAT
    }

    /// The state of a block that this client owns.
    #[inline(always)]
    pub(crate) fn owns(self) -> BlockState {
        Kind::Owned.with(self.0)
    }
}

/// The record of one block, from which everything else about the block is derived.
#[repr(C)]
pub(crate) struct Record {
    state: Word,
    /// The block's length, kept up to date only where another client needs it. For a slab, a bit
    /// for each free slot.
    pub(crate) len: Word,
}

impl Record {
    #[inline(always)]
    pub(crate) fn state(&self) -> BlockState {
        BlockState(self.state.get())
    }

    #[inline(always)]
    pub(crate) fn set_state(&self, state: BlockState) {
        self.state.set(state.0);
    }

    /// Changes the state if it is still `old`, and says whether it did.
    #[inline]
    pub(crate) fn change(&self, old: BlockState, new: BlockState) -> bool {
        self.state.replace(old.0, new.0)
    }
}
