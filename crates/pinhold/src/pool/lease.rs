//! The ways out of a pool and back into it that take no lock, and the hot paths among them.

use std::sync::atomic::Ordering::Relaxed;

use super::depot::Shelf;
use super::gate::{Gate, Pass};
use super::id::BufferId;
use super::stack::{Stack, ThreadStacks};
use super::stock::{Bin, Stock};
use crate::memory::per_thread::{Current, TaggedRow};

/// The row of `Stock::threads` for a buffer's node, and the buffer's class. A pointer to the bin
/// would make a put wait for two more loads.
pub(super) type HomeRow = TaggedRow<Gate>;

/// A buffer that is out of the pool. Its slab, and so the `Stock`, lives until it is put back.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub(super) id: BufferId,
    pub(super) home: HomeRow,
}

impl Stock {
    /// The hot path: takes a buffer from the calling thread's own stack.
    #[inline(always)]
    pub(super) fn pop_local(&self, len: usize) -> Option<Lease> {
        let thread = Current::get();
        let (row, class) = (self.threads.near(thread), self.table.get(len)?);
        // SAFETY: `self` lives, and the class is one of its own.
        let (gate, stack) = unsafe {
            let stacks = ThreadStacks(row.get(thread)?);
            (stacks.gate(), stacks.stack(class.into()))
        };
        let _pass = gate.try_enter()?;
        Some(Lease { id: stack.pop()?, home: row.tagged(class) })
    }

    /// Takes a buffer from the thread's stack or its node's depot. `Err` means that the gate is
    /// closed, or that the thread can have no stacks.
    pub(super) fn take_unlocked(&self, class: usize) -> Result<Option<Lease>, ()> {
        let (thread, bin) = (Current::refresh(), self.near_bin(class));
        let (_pass, stack) = self.enter(thread, bin).ok_or(())?;
        let id = stack.pop_or_trade(&bin.depot).or_else(|| self.take_one(bin, Shelf::Fresh));
        Ok(id.map(|id| self.lease(id, bin)))
    }

    /// The home of the class's buffers on the calling thread's node.
    #[inline]
    pub(super) fn near_home(&self, class: u8) -> HomeRow {
        self.threads.near(Current::get()).tagged(class)
    }

    pub(super) fn lease(&self, id: BufferId, bin: &Bin) -> Lease {
        Lease { id, home: self.threads.row(bin.node).tagged(bin.class as u8) }
    }

    /// Enters the calling thread's gate on the node of `bin`. A first call makes the stacks there.
    fn enter(&self, thread: Current, bin: &Bin) -> Option<(Pass<'_>, &Stack)> {
        let row = self.threads.row(bin.node);
        let stacks = row.get(thread).map(ThreadStacks).or_else(|| {
            let stacks = (thread.index() != 0).then(|| self.books().add_thread(bin.node))??;
            row.set(thread, stacks.0);
            Some(stacks)
        })?;
        // SAFETY: `self` lives.
        Some((unsafe { stacks.gate() }.enter()?, self.stack_in(stacks, bin)))
    }
}

impl Lease {
    /// Finds the bin without the slab, which may be gone when a checked pool meets a double free.
    #[inline]
    fn bin(&self) -> &Bin {
        // SAFETY: a lease keeps its pool alive, and each node has a bin for each class.
        unsafe {
            let (row, class) = self.home.parts();
            &*row.label.load(Relaxed).cast::<Bin>().add(class.into())
        }
    }

    pub(super) fn capacity(self) -> usize {
        match self.bin().size {
            0 => self.id.region().range().len(),
            size => size,
        }
    }

    /// The hot path: puts the buffer on the calling thread's own stack.
    ///
    /// The pool may be freed as soon as the last buffer is back and its gate is left, so nothing
    /// here or in `put_slow` touches the pool after that.
    ///
    /// # Safety
    ///
    /// The lease is the caller's, and is not used again.
    #[inline(always)]
    pub(super) unsafe fn put(self) {
        // SAFETY: a lease keeps its pool alive, with the table and the stacks.
        unsafe {
            let (row, class) = self.home.parts();
            if let Some(stacks) = row.get(Current::get()).map(ThreadStacks)
                && let Some(_pass) = stacks.gate().try_enter()
                && stacks.stack(class.into()).push(self.id)
            {
                return;
            }
            self.put_slow();
        }
    }

    /// # Safety
    ///
    /// As for `put`.
    #[cold]
    #[inline(never)]
    unsafe fn put_slow(self) {
        let bin = self.bin();
        // SAFETY: a lease keeps its pool alive.
        let stock = unsafe { &*bin.stock.as_ptr() };
        if !stock.device().made_in.is_current() {
            return;
        }
        if bin.size != 0 && !stock.settings.checked {
            if stock.settings.zeroed {
                // SAFETY: the buffer is the caller's, and has the bin's size.
                unsafe { self.id.start().write_bytes(0, bin.size) };
            }
            if let Some((_pass, stack)) = stock.enter(Current::refresh(), bin) {
                if !stock.settings.zeroed {
                    stack.allow_push(&bin.depot);
                }
                return stack.push_or_trade(self.id, &bin.depot);
            }
        }
        bin.stock.upgrade().expect("a lease keeps its pool alive").put_locked(self.id);
    }
}
