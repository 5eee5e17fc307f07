//! Shelves: a thread's magazines of idle blocks. They lie in its lane, where others can seize them.
//!
//! A place on a shelf is 0 or the offset of a block that the lane's client owns. The thread and a
//! seizer both take the block by an exchange, so exactly one gets it, and neither waits.
//!
//! A lane is marked while its shelves may have blocks, so that a full arena need not read all
//! lanes. The mark is a hint: it takes no fence, and the first release does not set it. A block
//! that it misses is found by the next round over all clients.

use crate::arena::format::{Lane, Word};

/// The mark of a lane whose thread has shelved a block, and has counted that in the census.
const STOCKED: u64 = 1;
/// The mark of such a lane while its shelves are being cleared.
const CLEARING: u64 = 2;

/// Added to the offset in a place while the holder of its sub-pool's lock frees the block.
pub(crate) const SEIZED: u64 = 1;

/// Puts a block in a place, and says whether the place was empty. Only the lane's thread calls it.
#[inline(always)]
pub(crate) fn put(place: &Word, offset: usize) -> bool {
    (place.get() == 0).then(|| place.set(offset as u64)).is_some()
}

/// Takes the offset out of a place, unless the block is being seized. The offset is not checked.
#[inline(always)]
pub(crate) fn take(place: &Word) -> Option<usize> {
    let word = place.get();
    (word != 0 && word & SEIZED == 0 && place.replace(word, 0)).then_some(word as usize)
}

/// Runs `free` if the place still has the block `word`. The caller has that block's sub-pool
/// locked. The place stays marked meanwhile, so that a repair can finish for a seizer that dies.
pub(crate) fn seize<T>(place: &Word, word: u64, free: impl FnOnce() -> T) -> Option<T> {
    let is_seized = word & SEIZED == 0 && place.replace(word, word | SEIZED);
    is_seized.then(free).inspect(|_| place.set(0))
}

/// Marks a lane after its thread has shelved a block. `stockings` is the census's count.
#[inline(always)]
pub(crate) fn mark_stocked(lane: &Lane, stockings: &Word) {
    #[cold]
    fn mark(lane: &Lane, stockings: &Word) {
        lane.stock.set(STOCKED);
        stockings.bump();
    }
    if lane.stock.get() != STOCKED {
        mark(lane, stockings);
    }
}

pub(crate) fn may_be_stocked(lane: &Lane) -> bool {
    lane.stock.get() != 0
}

/// From here on, the lane's thread marks it again when it shelves a block.
pub(crate) fn begin_clearing(lane: &Lane) {
    _ = lane.stock.get() == STOCKED && lane.stock.replace(STOCKED, CLEARING);
}

pub(crate) fn end_clearing(lane: &Lane) {
    _ = lane.stock.get() == CLEARING && lane.stock.replace(CLEARING, 0);
}
