//! Storing values that must not evict each other, such as the samples of one dataset.

use super::block::Block;
use super::format::LINE;
use super::keys::Purpose;
use super::opened::Arena;
use super::store::Terms;
use crate::{Rejected, Result};

/// An arena whose calls never evict a key that starts with some prefix. They look at a bounded
/// number of places, and fail with `Exhausted` if those have nothing else to evict.
///
/// It serves the Python package, and is not promised.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Sparing<'a> {
    arena: &'a Arena,
    prefix: &'a [u8],
}

impl Arena {
    /// Spares the keys that start with `prefix`.
    #[doc(hidden)]
    pub fn sparing<'a>(&'a self, prefix: &'a [u8]) -> Sparing<'a> {
        Sparing { arena: self, prefix }
    }
}

impl Sparing<'_> {
    fn terms(&self) -> Terms<'_> {
        Terms { spared: Some(self.prefix), ..Terms::default() }
    }

    /// As [`Arena::alloc`].
    pub fn alloc(&self, len: usize) -> Result<Block> {
        // Above a disk, what memory evicts is not lost.
        let spared = self.arena.disk.is_none().then_some(self.prefix);
        let purpose = Purpose { spared, ..Purpose::default() };
        self.arena.alloc_for(self.arena.shape(len, LINE)?, &purpose)
    }

    /// As [`Arena::put_if_absent`].
    pub fn put_if_absent(&self, key: &[u8], value: &[u8]) -> Result<bool> {
        Ok(!self.arena.contains(key)? && self.arena.store_copy(key, value, self.terms())?)
    }

    /// As [`Arena::publish_if_absent`].
    pub fn publish_if_absent(&self, key: &[u8], block: Block) -> Result<bool, Rejected<Block>> {
        self.arena.publish_block(key, block, self.terms())
    }
}
