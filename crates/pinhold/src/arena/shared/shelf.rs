//! Shelves: a thread's magazines of idle blocks. They lie in its lane, where others can seize them.
//!
//! A place on a shelf is 0 or the offset of a block that the lane's client owns. The thread and a
//! seizer both take the block by an exchange, so exactly one gets it, and neither waits.

use crate::arena::format::Word;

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
