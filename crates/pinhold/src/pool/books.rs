//! What a pool does under its lock: it closes and opens the gates, and keeps the list of slabs.
//!
//! While the gates are closed, every thread's stacks are empty and every get and put comes here, so
//! the pool knows exactly what is free. The gates stay closed while anyone waits, in checked mode,
//! and after teardown. The lock is never held across a call to the registrar.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use super::depot::Shelf;
use super::gate::Gate;
use super::id::BufferId;
use super::slab::PoolSlab;
use super::stack::ThreadStacks;
use super::stock::{Bin, Books, Stock};
use super::{checked, invariants};
use crate::runtime::barrier;
use crate::runtime::callback::{Hush, say};
use crate::sys::map::Mapping;
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

const LISTED: &str = "a slab is listed until all its buffers are back";

/// The pool's lock. Releasing it opens the gates, unless something still needs them closed.
pub(super) struct LockedBooks<'a> {
    stock: &'a Stock,
    pub(super) books: MutexGuard<'a, Books>,
    /// This field is last, so that wakers and the logger run after the lock is released.
    _hush: Hush,
}

impl Stock {
    pub(super) fn books(&self) -> LockedBooks<'_> {
        LockedBooks { stock: self, books: lock(&self.books), _hush: Hush::new() }
    }

    /// Takes a buffer back under the lock, and then wakes the waiters. Owning `self` keeps the pool
    /// from being freed under its own lock when the last buffer comes back.
    pub(super) fn put_locked(self: Arc<Self>, id: BufferId) {
        let mut locked = self.books();
        let frees_no_room = locked.end_backfill_of(id);
        let ended = locked.put(id);
        locked.books.orphan = locked.books.orphan.take().filter(|_| !locked.books.slabs.is_empty());
        drop(locked);
        self.end_slabs(ended);
        let queue = self.device().budget.queue();
        match frees_no_room {
            // Otherwise a waiter for room would try again for each request that passes it.
            Some(class) => queue.wake_without_room(self.wait_list(class)),
            None => queue.wake(),
        }
    }

    /// Deregisters slabs that were taken out of the books. Returns their cost, and whether all have
    /// ended. A slab that has not ended does so later, or its failure has been logged and counted.
    pub(super) fn end_slabs(&self, slabs: impl IntoIterator<Item = PoolSlab>) -> (usize, bool) {
        let shares = Vec::from_iter(slabs.into_iter().map(|slab| slab.share));
        (shares.iter().map(|share| share.cost()).sum(), self.domain.retire(shares).is_ok())
    }

    /// Ends the pool. A slab that still has buffers out ends when the last of them comes back.
    pub(super) fn tear_down(self: &Arc<Self>) {
        let mut locked = self.books();
        if self.settings.checked
            && let Err(error) = locked.find_fault()
        {
            say!(Error, "{error}");
        }
        let idle = locked.remove_idle(usize::MAX, usize::MAX);
        // No buffer is taken from here on, so only the slabs' counts are kept, and not the depots.
        self.bins.iter().for_each(|bin| drop(Shelf::ALL.map(|shelf| bin.depot.take_all(shelf))));
        let out: usize = locked.books.slabs.values().map(|slab| slab.buffers - slab.idle).sum();
        locked.books.orphan = (out > 0).then(|| self.clone());
        let name = locked.books.name.take();
        drop(locked);
        if out > 0 {
            let pool = name.map_or("a pool".into(), |name| format!("the pool {name:?}"));
            say!(Warn, "{pool} was dropped with {out} of its buffers still out; they stay valid");
        }
        self.end_slabs(idle);
        // Another thread that is looking for room may have the domain's last reference.
        self.device().run_deferred();
        self.account.set_reserve(0);
        self.device().budget.queue().end_lists_of(self.id());
    }
}

impl LockedBooks<'_> {
    fn threads(&self) -> impl Iterator<Item = ThreadStacks> + Clone {
        self.books.threads.iter().map(|(pages, _)| ThreadStacks(pages.start().cast()))
    }

    fn gates(&self) -> impl Iterator<Item = &Gate> + Clone {
        // SAFETY: `self` borrows the pool.
        self.threads().map(|stacks| unsafe { stacks.gate() })
    }

    /// Makes stacks for the calling thread. If there is no memory, the thread does without.
    pub(super) fn add_thread(&mut self, node: usize) -> Option<ThreadStacks> {
        let pages = Mapping::anonymous(ThreadStacks::offset_of(self.stock.classes.len())).ok()?;
        self.books.threads.push((pages, node));
        if self.books.gates_open {
            self.gates().last()?.open(barrier::is_asymmetric());
        }
        self.threads().last()
    }

    /// Closes the gates, and moves every thread's free buffers to the depots.
    pub(super) fn close_gates(&mut self) {
        self.close_gates_onto(Shelf::Returned);
    }

    pub(super) fn close_gates_onto(&mut self, shelf: Shelf) {
        if mem::take(&mut self.books.gates_open) {
            Gate::close_all(self.gates());
            let classes = self.stock.classes.len();
            for (stacks, (_, node)) in self.threads().zip(&self.books.threads) {
                for bin in &self.stock.bins[node * classes..][..classes] {
                    let stack = self.stock.stack_in(stacks, bin);
                    if shelf == Shelf::Fresh {
                        self.stock.classes[bin.class].touched.fetch_sub(stack.count(), Relaxed);
                    }
                    stack.give_all(&bin.depot, shelf);
                }
            }
        }
    }

    pub(super) fn slab_of(&mut self, id: BufferId) -> Option<&mut PoolSlab> {
        self.books.slabs.get_mut(&id.slab())
    }

    /// Takes a buffer from the depot of `bin`.
    pub(super) fn take(&mut self, bin: &Bin) -> Result<Option<BufferId>> {
        self.take_from(bin, &Shelf::ALL)
    }

    pub(super) fn take_from(&mut self, bin: &Bin, shelves: &[Shelf]) -> Result<Option<BufferId>> {
        let (stock, counted) = (self.stock, self.books.counted);
        let id = shelves.iter().find_map(|&shelf| stock.take_one(bin, shelf));
        if let Some(id) = id.filter(|_| stock.settings.checked || counted) {
            let slab = self.slab_of(id).expect(LISTED);
            if stock.settings.checked {
                slab.check_out(id, stock.settings.zeroed)
                    .inspect_err(|_| bin.depot.give_one(Shelf::Returned, id))?;
            }
            debug_assert!(!counted || slab.idle > 0, "a slab has more buffers out than it has");
            slab.idle -= usize::from(counted);
        }
        Ok(id)
    }

    /// Notes that a buffer is coming back. If it had passed a waiter, and its slab stays in use,
    /// this returns its class.
    fn end_backfill_of(&mut self, id: BufferId) -> Option<usize> {
        self.books.passed?;
        let slab = self.slab_of(id)?;
        (slab.backfilled.remove(&id) && slab.idle + 1 < slab.buffers).then_some(slab.class)
    }

    /// Forgets which requests have passed a waiter, and which buffers were kept from them.
    pub(super) fn end_backfilling(&mut self) {
        if self.books.passed.take().is_some() {
            self.books.slabs.values_mut().for_each(|slab| slab.backfilled.clear());
            for bin in &self.stock.bins {
                bin.depot.give(Shelf::Returned, &bin.depot.take_all(Shelf::Draining));
            }
        }
    }

    /// Takes a buffer back. Returns its slab if the slab ends with this.
    fn put(&mut self, id: BufferId) -> Option<PoolSlab> {
        let (stock, counted) = (self.stock, self.books.counted);
        let torn_down = self.books.orphan.is_some();
        if stock.settings.checked {
            let checked = checked::ensure_out(self.slab_of(id), id).map(|slab| slab.check_in(id));
            checked.map_err(|error| self.note_fault(&error)).ok()?;
        }
        let slab = self.slab_of(id).expect(LISTED);
        slab.idle += usize::from(counted);
        debug_assert!(slab.idle <= slab.buffers, "a slab has more buffers free than it has");
        if slab.size == 0 || torn_down && slab.idle == slab.buffers {
            return Some(self.remove(id.slab()));
        } else if !torn_down {
            stock.bins[slab.bin].depot.give_one(Shelf::Returned, id);
        }
        None
    }

    /// Lists a new slab, and gives the depot all of its buffers but the first `keep`.
    pub(super) fn add(&mut self, mut slab: PoolSlab, keep: usize) {
        let (bin, class) = (&self.stock.bins[slab.bin], &self.stock.classes[slab.class]);
        slab.idle = slab.buffers - keep;
        if slab.size == 0 {
            class.temporary.fetch_add(1, Relaxed);
            class.temporary_used.fetch_add(1, Relaxed);
            class.temporary_bytes.fetch_add(slab.share.range().len(), Relaxed);
        } else {
            class.total.fetch_add(slab.buffers, Relaxed);
            (0..keep).for_each(|_| class.touch_one());
            let mut fresh = (keep..slab.buffers).rev().map(|index| slab.buffer(index));
            while fresh.len() > 0 {
                let batch: Vec<_> = fresh.by_ref().take(bin.depot.batch()).collect();
                bin.depot.give(Shelf::Fresh, &batch);
            }
        }
        self.stock.totals.note_added(&slab);
        self.books.slabs.insert(slab.buffer(0).slab(), slab);
    }

    fn remove(&mut self, name: usize) -> PoolSlab {
        let slab = self.books.slabs.remove(&name).expect(LISTED);
        let class = &self.stock.classes[slab.class];
        match slab.size {
            0 => {
                class.temporary_bytes.fetch_sub(slab.share.range().len(), Relaxed);
                class.temporary_used.fetch_sub(1, Relaxed)
            }
            _ => class.total.fetch_sub(slab.buffers, Relaxed),
        };
        self.stock.totals.note_removed(&slab);
        slab.check_free().unwrap_or_else(|error| self.note_fault(&error));
        slab
    }

    /// Closes the gates, and makes each slab's `idle` right for as long as they stay closed.
    pub(super) fn count_idle(&mut self) {
        self.close_gates();
        if !mem::replace(&mut self.books.counted, true) {
            self.books.slabs.values_mut().for_each(|slab| slab.idle = 0);
            for bin in &self.stock.bins {
                for shelf in Shelf::ALL {
                    let ids = bin.depot.take_all(shelf);
                    ids.iter().for_each(|&id| self.slab_of(id).expect(LISTED).idle += 1);
                    bin.depot.give(shelf, &ids);
                }
            }
        }
    }

    /// Takes wholly idle slabs out of the books until they cost `bytes`: each time the smallest
    /// that is enough, or else the largest. It aims for no more than `spare` bytes.
    pub(super) fn remove_idle(&mut self, bytes: usize, spare: usize) -> Vec<PoolSlab> {
        self.count_idle();
        let idle = self.books.slabs.iter().filter(|(_, slab)| slab.idle == slab.buffers);
        let mut idle: Vec<_> = idle.map(|(&name, slab)| (slab.share.cost(), name)).collect();
        idle.sort_unstable();
        // Each call looks at the whole pool, so a pool with many idle slabs gives up several.
        let several = idle[..idle.len() / 32].iter().map(|&(cost, _)| cost).sum();
        let mut bytes = bytes.max(several).min(spare);
        let mut removed = Vec::new();
        while bytes > 0 && !idle.is_empty() {
            let enough = idle.partition_point(|&(cost, _)| cost < bytes);
            let (cost, name) = idle.remove(enough.min(idle.len() - 1));
            bytes = bytes.saturating_sub(cost);
            removed.push(self.remove(name));
        }
        removed.sort_unstable_by_key(|slab| slab.bin);
        for slabs in removed.chunk_by(|one, other| one.bin == other.bin) {
            let bin = &self.stock.bins[slabs[0].bin];
            for shelf in Shelf::ALL {
                let mut ids = bin.depot.take_all(shelf);
                let gone = ids.extract_if(.., |id| self.slab_of(*id).is_none()).count();
                if shelf != Shelf::Fresh {
                    self.stock.classes[bin.class].touched.fetch_sub(gone, Relaxed);
                }
                bin.depot.give(shelf, &ids);
            }
        }
        invariants::check(self.stock, &self.books);
        removed
    }

    fn note_fault(&mut self, error: &Error) {
        say!(Error, "{error}");
        self.books.fault.get_or_insert_with(|| error.to_string());
    }

    /// In a checked pool, reports a fault that was caught earlier, or looks at every free buffer.
    pub(super) fn find_fault(&mut self) -> Result<()> {
        match self.books.fault.take() {
            Some(message) => Err(Error::new(ErrorKind::Corrupt, message)),
            None => self.books.slabs.values().try_for_each(PoolSlab::check_free),
        }
    }
}

impl Drop for LockedBooks<'_> {
    fn drop(&mut self) {
        let (stock, books) = (self.stock, &mut *self.books);
        let must_stay_closed = books.waiters > 0
            || books.orphan.is_some()
            || stock.settings.checked
            || !stock.settings.keep_keys && stock.device().is_room_awaited();
        if !books.gates_open && !must_stay_closed {
            (books.gates_open, books.counted) = (true, false);
            self.end_backfilling();
            let asymmetric = barrier::is_asymmetric();
            self.gates().for_each(|gate| gate.open(asymmetric));
        }
    }
}
