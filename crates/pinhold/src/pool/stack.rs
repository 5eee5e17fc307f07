//! A thread's own free buffers. One array stands for the two magazines of Bonwick's design.

use std::hint::assert_unchecked;
use std::ptr::NonNull;

use super::depot::{Depot, MAX_BATCH, Shelf};
use super::gate::Gate;
use super::id::BufferId;
use crate::sys::sync::atomic::Ordering::Relaxed;
use crate::sys::sync::atomic::{AtomicU32, AtomicU64};

/// A stack holds two batches, so that a thread that hovers at either end seldom trades.
const DEPTH: usize = if cfg!(loom) { 2 } else { 2 * MAX_BATCH };

/// An empty `Stack::hand` that `push` may fill. An empty hand of 0 stays empty. All ids are larger.
const EMPTY: u64 = 1;

/// The free buffers of one bin on one thread. All zeroes is an empty stack with no room.
///
/// Only the owner inside its gate changes a stack, or whoever closed the gate. The gate orders
/// those, so every access is Relaxed. The fields are atomic so that statistics can read the count.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub(super) struct Stack {
    /// One more id, which is tried first. A thread that gets and puts in turn uses only the hand,
    /// so no call has to wait for the previous call's change to `len`.
    hand: AtomicU64,
    len: AtomicU32,
    /// How deep `push` may go. While it is 0, every put takes the slow path.
    room: AtomicU32,
    ids: [AtomicU64; DEPTH],
}

impl Stack {
    /// How many buffers the stack has.
    pub(super) fn count(&self) -> usize {
        usize::from(self.in_hand().is_some()) + self.len()
    }

    #[inline(always)]
    fn in_hand(&self) -> Option<BufferId> {
        Some(self.hand.load(Relaxed)).filter(|&word| word > EMPTY).map(BufferId)
    }

    #[inline(always)]
    fn len(&self) -> usize {
        let len = self.len.load(Relaxed) as usize;
        // SAFETY: a stack never has more than two batches, and a batch is at most half the depth.
        unsafe { assert_unchecked(len <= DEPTH) };
        len
    }

    #[inline(always)]
    pub(super) fn pop(&self) -> Option<BufferId> {
        if let Some(id) = self.in_hand() {
            self.hand.store(EMPTY, Relaxed);
            return Some(id);
        }
        let top = self.len().checked_sub(1)?;
        self.len.store(top as u32, Relaxed);
        Some(BufferId(self.ids[top].load(Relaxed)))
    }

    #[inline(always)]
    fn push_at(&self, len: usize, id: BufferId) {
        self.ids[len].store(id.0, Relaxed);
        self.len.store(len as u32 + 1, Relaxed);
    }

    /// Returns whether there was room.
    #[inline(always)]
    pub(super) fn push(&self, id: BufferId) -> bool {
        if self.hand.load(Relaxed) == EMPTY {
            self.hand.store(id.0, Relaxed);
            return true;
        }
        let (len, room) = (self.len(), self.room.load(Relaxed) as usize);
        // SAFETY: as in `len`.
        unsafe { assert_unchecked(room <= DEPTH) };
        let fits = len < room;
        if fits {
            self.push_at(len, id);
        }
        fits
    }

    /// Lets [`Stack::push`] use the hand, and go two of the depot's batches deep.
    pub(super) fn allow_push(&self, depot: &Depot) {
        assert!(2 * depot.batch() <= DEPTH);
        self.room.store(2 * depot.batch() as u32, Relaxed);
        self.hand.store(self.hand.load(Relaxed).max(EMPTY), Relaxed);
    }

    /// Pushes, after giving a batch to the depot if the stack is full.
    pub(super) fn push_or_trade(&self, id: BufferId, depot: &Depot) {
        if self.len() == 2 * depot.batch() {
            self.give_down_to(depot.batch(), depot, Shelf::Returned);
        }
        debug_assert!(self.len() < 2 * depot.batch(), "a stack has more than two batches");
        self.push_at(self.len(), id);
    }

    /// Pops, after taking a batch from the depot if the stack is empty.
    pub(super) fn pop_or_trade(&self, depot: &Depot) -> Option<BufferId> {
        if self.count() == 0 {
            depot.take_and(Shelf::Returned, &mut [BufferId::default(); MAX_BATCH], |batch| {
                for (to, from) in self.ids.iter().zip(batch) {
                    to.store(from.0, Relaxed);
                }
                self.len.store(batch.len() as u32, Relaxed);
            });
        }
        self.pop()
    }

    /// Gives everything to the depot. An empty stack is only read, so its page can stay unused.
    pub(super) fn give_all(&self, depot: &Depot, shelf: Shelf) {
        if self.len() > 0 {
            self.give_down_to(0, depot, shelf);
        }
        if let Some(id) = self.in_hand() {
            depot.give(shelf, &[id]);
            self.hand.store(EMPTY, Relaxed);
        }
    }

    fn give_down_to(&self, keep: usize, depot: &Depot, shelf: Shelf) {
        let mut given = [BufferId::default(); DEPTH];
        let from = &self.ids[keep..self.len()];
        for (to, from) in given.iter_mut().zip(from) {
            *to = BufferId(from.load(Relaxed));
        }
        depot.give(shelf, &given[..from.len()]);
        self.len.store(keep as u32, Relaxed);
    }
}

/// One thread's gate on one node, followed by a stack for each class, in zeroed pages of their own.
#[derive(Clone, Copy)]
pub(super) struct ThreadStacks(pub(super) NonNull<Gate>);

impl ThreadStacks {
    /// The offset of the stack of `class`. For the count of classes, that is the size of the whole.
    #[inline(always)]
    pub(super) const fn offset_of(class: usize) -> usize {
        size_of::<Gate>().next_multiple_of(align_of::<Stack>()) + class * size_of::<Stack>()
    }

    /// # Safety
    ///
    /// The pool that has these stacks lives while the result is used.
    #[inline(always)]
    pub(super) unsafe fn gate<'a>(self) -> &'a Gate {
        // SAFETY: the pool keeps the pages, and zeroes are a gate.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    ///
    /// As for `gate`, and the class is one of the pool's.
    #[inline(always)]
    pub(super) unsafe fn stack<'a>(self, class: usize) -> &'a Stack {
        // SAFETY: the pages have a stack there, and zeroes are a stack.
        unsafe { self.0.byte_add(Self::offset_of(class)).cast().as_ref() }
    }
}

#[cfg(all(test, debug_assertions, not(loom)))]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "more than two batches"]
    fn a_stack_keeps_within_two_batches() {
        // SAFETY: all zeroes is a stack.
        let stack: Stack = unsafe { std::mem::zeroed() };
        (2..5).for_each(|id| stack.push_or_trade(BufferId(id), &Depot::new(2)));
        stack.push_or_trade(BufferId(5), &Depot::new(1));
    }
}
