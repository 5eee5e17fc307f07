//! Size classes. Only blocks of up to 64 KiB have a class, and can be kept on shelves.

use super::state::Record;
use super::units::{LINE, PAGE};

pub(crate) const CLASSES: usize = 52;
const LARGEST: usize = 16 * PAGE;
/// A slab's free slots are the bits of one word.
const MAX_SLOTS: usize = 64;

const SIZES: [u32; CLASSES] = {
    let mut sizes = [0; CLASSES];
    let (mut class, mut size) = (0, 0);
    while class < CLASSES {
        size += match size {
            0..1024 => 64,
            1024..4096 => 256,
            4096..8192 => 512,
            8192..16384 => 2048,
            _ => 4096,
        };
        sizes[class] = size;
        class += 1;
    }
    assert!(size as usize == LARGEST);
    sizes
};

static BY_LINES: [u8; LARGEST / LINE + 1] = {
    let mut table = [0; LARGEST / LINE + 1];
    let (mut lines, mut class) = (0, 0);
    while lines < table.len() {
        if lines * LINE > SIZES[class] as usize {
            class += 1;
        }
        table[lines] = class as u8;
        lines += 1;
    }
    table
};

/// A size class. If the size is whole pages, each block has an extent; otherwise they share slabs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class(u8);

impl Class {
    /// The smallest class that holds `len` bytes.
    #[inline(always)]
    pub(crate) fn of(len: usize) -> Option<Self> {
        (len <= LARGEST).then(|| Self(BY_LINES[len.div_ceil(LINE)]))
    }

    #[inline(always)]
    pub(crate) fn numbered(index: u64) -> Option<Self> {
        (index < CLASSES as u64).then_some(Self(index as u8))
    }

    /// This class and the larger ones.
    pub(crate) fn and_larger(self) -> impl Iterator<Item = Self> {
        (self.0..CLASSES as u8).map(Self)
    }

    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        // SAFETY: every constructor gives a number below `CLASSES`.
        unsafe { std::hint::assert_unchecked((self.0 as usize) < CLASSES) };
        self.0 as usize
    }

    #[inline]
    pub(crate) fn size(self) -> usize {
        SIZES[self.index()] as usize
    }

    #[inline]
    pub(crate) fn uses_slabs(self) -> bool {
        !self.size().is_multiple_of(PAGE)
    }

    /// How many blocks a slab of `pages` holds.
    #[inline]
    pub(crate) fn slots(self, pages: u32) -> usize {
        (pages as usize * PAGE / (self.size() + size_of::<Record>())).min(MAX_SLOTS)
    }

    /// The length of the shortest slab.
    pub(crate) fn fewest_pages(self) -> u32 {
        (self.size() + size_of::<Record>()).div_ceil(PAGE) as u32
    }

    /// The length of a slab that wastes little.
    pub(crate) fn slab_pages(self) -> u32 {
        let is_good = |&pages: &u32| {
            let (slots, bytes) = (self.slots(pages), pages as usize * PAGE);
            slots >= 4 && slots * (self.size() + size_of::<Record>()) >= bytes - bytes / 24
        };
        (1..32).find(is_good).unwrap_or(32)
    }
}
