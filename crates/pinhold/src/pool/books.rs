//! What a pool does under its lock: it closes and opens the gates, and keeps the list of slabs.
//!
//! While the gates are closed, every thread's stacks are empty and every get and put comes here, so
//! the pool knows exactly what is free. They stay closed while anyone waits, in checked mode, and
//! after teardown. The lock is never held across a call to the registrar.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use super::checked::InUse;
use super::depot::Shelf;
use super::entry::Entry;
use super::gate::Gate;
use super::slabs::Placement;
use super::stack::Record;
use super::stock::{Bin, Lease, Stock};
use crate::Result;
use crate::domain::Share;
use crate::runtime::barrier;
use crate::runtime::callback::{Hush, say};
use crate::sys::map::Mapping;
use crate::sys::sync::lock;

pub(super) struct Slab {
    pub(super) share: Share,
    /// Its place in `Stock::bins`.
    pub(super) bin: usize,
    /// The class that it counts under. For a temporary buffer that is not its bin's.
    pub(super) class: usize,
    pub(super) buffers: usize,
    /// How many of them are free. It means something only while `Books::counted`.
    pub(super) idle: usize,
    pub(super) placement: Placement,
    pub(super) in_use: InUse,
}

pub(super) fn cost_of(slabs: &[Slab]) -> usize {
    slabs.iter().map(|slab| slab.share.cost()).sum()
}

#[derive(Default)]
pub(super) struct Books {
    /// Each with the rank of its node.
    records: Vec<(Mapping, usize)>,
    open: bool,
    counted: bool,
    pub(super) waiters: usize,
    pub(super) slabs: HashMap<usize, Slab>,
    /// After teardown, the pool keeps itself alive for as long as buffers are out.
    orphan: Option<Arc<Stock>>,
    /// The first misuse that checked mode caught where it could return no error.
    pub(super) fault: Option<String>,
}

/// The lock. Releasing it opens the gates, unless something still needs them closed.
pub(super) struct Locked<'a> {
    pub(super) stock: &'a Stock,
    pub(super) books: MutexGuard<'a, Books>,
    /// Last, so that it ends after the lock.
    _hush: Hush,
}

impl Stock {
    pub(super) fn books(&self) -> Locked<'_> {
        Locked { stock: self, books: lock(&self.books), _hush: Hush::new() }
    }

    pub(super) fn put_locked(self: Arc<Self>, entry: Entry) {
        let mut locked = self.books();
        let ended = locked.put(entry);
        // `self` outlives the lock, so the pool cannot be freed under it.
        locked.books.orphan = locked.books.orphan.take().filter(|_| !locked.books.slabs.is_empty());
        drop(locked);
        self.end(ended);
        self.device().budget.queue().wake();
    }

    /// Deregisters slabs that were taken out of the books. Returns whether all have ended: one that
    /// has not does so later, or has been logged and counted.
    pub(super) fn end(&self, slabs: Vec<Slab>) -> bool {
        self.domain.retire(slabs.into_iter().map(|slab| slab.share).collect()).is_ok()
    }

    /// Ends idle slabs until they have freed `bytes`, or none is left. Returns what they freed, or
    /// less. It aims for no more than `spare`.
    pub(super) fn shrink(&self, bytes: usize, spare: usize) -> usize {
        loop {
            let idle = self.books().remove_idle(bytes, spare);
            let cost = cost_of(&idle);
            // A slab that a lookup holds frees nothing yet, so another has to go.
            if self.end(idle) {
                return cost;
            }
        }
    }

    /// Ends the pool. Each slab that still has buffers out ends when the last comes back.
    pub(super) fn tear_down(self: &Arc<Self>) {
        let mut locked = self.books();
        if self.settings.checked
            && let Err(error) = locked.check()
        {
            say!(Error, "{error}");
        }
        let idle = locked.remove_idle(usize::MAX, usize::MAX);
        // Nothing is taken from here on, so the slabs' counts are all that is kept.
        for bin in &self.bins {
            drop([Shelf::Returned, Shelf::Fresh].map(|shelf| bin.depot.take_all(shelf)));
        }
        let out: usize = locked.books.slabs.values().map(|slab| slab.buffers - slab.idle).sum();
        locked.books.orphan = (out > 0).then(|| self.clone());
        drop(locked);
        if out > 0 {
            say!(Warn, "a pool was dropped with {out} of its buffers still out; they stay valid");
        }
        self.end(idle);
        self.account.set_reserve(0);
        self.device().budget.queue().end_lanes_of(self.id());
    }
}

impl Locked<'_> {
    fn records(&self) -> impl Iterator<Item = Record> + Clone {
        self.books.records.iter().map(|(pages, _)| Record(pages.start().cast()))
    }

    fn gates(&self) -> impl Iterator<Item = &Gate> + Clone {
        // SAFETY: `self` borrows the pool.
        self.records().map(|record| unsafe { record.gate() })
    }

    /// A record for the calling thread. Without memory for one, it goes on without.
    pub(super) fn add_record(&mut self, node: usize) -> Option<Record> {
        let pages = Mapping::anonymous(Record::offset_of(self.stock.classes.len())).ok()?;
        self.books.records.push((pages, node));
        if self.books.open {
            self.gates().last()?.open(barrier::is_asymmetric());
        }
        self.records().last()
    }

    /// Closes the gates, and moves every thread's free buffers to the depots.
    pub(super) fn close(&mut self) {
        if std::mem::take(&mut self.books.open) {
            Gate::close_all(self.gates());
            let classes = self.stock.classes.len();
            for (record, (_, node)) in self.records().zip(&self.books.records) {
                for bin in &self.stock.bins[node * classes..][..classes] {
                    self.stock.stack_in(record, bin).give_all(&bin.depot);
                }
            }
        }
    }

    /// Takes a buffer from the depot of `bin`.
    pub(super) fn take(&mut self, bin: &Bin) -> Result<Option<Lease>> {
        let stock = self.stock;
        let entry = stock.take_one(bin, Shelf::Returned);
        let Some(entry) = entry.or_else(|| stock.take_one(bin, Shelf::Fresh)) else {
            return Ok(None);
        };
        if stock.settings.checked {
            self.check_out(entry).inspect_err(|_| bin.depot.give_one(entry))?;
        }
        if self.books.counted {
            self.slab_of(entry).idle -= 1;
        }
        Ok(Some(self.stock.lease(entry, bin)))
    }

    pub(super) fn slab_of(&mut self, entry: Entry) -> &mut Slab {
        self.books.slabs.get_mut(&entry.slab()).expect("a slab is listed until it is all back")
    }

    /// Takes a buffer back. Returns the slab that this ends, if any.
    fn put(&mut self, entry: Entry) -> Vec<Slab> {
        if self.stock.settings.checked && !self.check_in(entry) {
            return Vec::new();
        }
        let (stock, counted) = (self.stock, self.books.counted);
        let slab = self.slab_of(entry);
        let bin = &stock.bins[slab.bin];
        if bin.size == 0 {
            return vec![self.remove(entry.slab())];
        }
        slab.idle += usize::from(counted);
        let all_back = slab.idle == slab.buffers;
        match self.books.orphan {
            Some(_) if all_back => return vec![self.remove(entry.slab())],
            Some(_) => {}
            None => bin.depot.give_one(entry),
        }
        Vec::new()
    }

    /// Lists a new slab, and shelves its buffers but for the first `keep`.
    pub(super) fn add(&mut self, mut slab: Slab, keep: usize) {
        let (bin, class) = (&self.stock.bins[slab.bin], &self.stock.classes[slab.class]);
        let entry = |index| Entry::new(slab.share.region(), index * bin.size);
        let (name, mut fresh) = (entry(0).slab(), (keep..slab.buffers).rev().map(entry));
        if bin.size == 0 {
            class.temporary.fetch_add(1, Relaxed);
            class.temporary_used.fetch_add(1, Relaxed);
        } else {
            class.total.fetch_add(slab.buffers, Relaxed);
            (0..keep).for_each(|_| class.touch_one());
            while fresh.len() > 0 {
                let batch: Vec<_> = fresh.by_ref().take(bin.depot.batch()).collect();
                bin.depot.give(Shelf::Fresh, &batch);
            }
        }
        slab.idle = slab.buffers - keep;
        self.stock.slabs.note_added(&slab);
        self.books.slabs.insert(name, slab);
    }

    fn remove(&mut self, name: usize) -> Slab {
        let slab = self.books.slabs.remove(&name).expect("it is listed");
        let class = &self.stock.classes[slab.class];
        match self.stock.bins[slab.bin].size {
            0 => class.temporary_used.fetch_sub(1, Relaxed),
            _ => class.total.fetch_sub(slab.buffers, Relaxed),
        };
        self.stock.slabs.note_removed(&slab);
        if let Err(error) = self.stock.check_slab(&slab) {
            self.note_fault(&error);
        }
        slab
    }

    /// Closes the gates, and makes each slab's `idle` right for as long as they stay closed.
    fn count(&mut self) {
        self.close();
        if !std::mem::replace(&mut self.books.counted, true) {
            self.books.slabs.values_mut().for_each(|slab| slab.idle = 0);
            for bin in &self.stock.bins {
                for shelf in [Shelf::Returned, Shelf::Fresh] {
                    let entries = bin.depot.take_all(shelf);
                    entries.iter().for_each(|&entry| self.slab_of(entry).idle += 1);
                    bin.depot.give(shelf, &entries);
                }
            }
        }
    }

    /// Takes wholly idle slabs out of the books until they cost `bytes`: each time the smallest
    /// that is enough, or else the largest. It aims for no more than `spare`.
    pub(super) fn remove_idle(&mut self, bytes: usize, spare: usize) -> Vec<Slab> {
        self.count();
        let idle = self.books.slabs.iter().filter(|(_, slab)| slab.idle == slab.buffers);
        let mut idle: Vec<_> = idle.map(|(&name, slab)| (slab.share.cost(), name)).collect();
        idle.sort_unstable();
        // This looks at the whole pool, so one that has many idle slabs gives a share of them.
        let share = idle[..idle.len() / 32].iter().map(|&(cost, _)| cost).sum();
        let mut bytes = bytes.max(share).min(spare);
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
            for shelf in [Shelf::Returned, Shelf::Fresh] {
                let mut entries = bin.depot.take_all(shelf);
                let before = entries.len();
                entries.retain(|entry| self.books.slabs.contains_key(&entry.slab()));
                if shelf == Shelf::Returned {
                    self.stock.classes[bin.class]
                        .touched
                        .fetch_sub(before - entries.len(), Relaxed);
                }
                bin.depot.give(shelf, &entries);
            }
        }
        removed
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let (stock, books) = (self.stock, &mut *self.books);
        let needed = books.waiters > 0
            || books.orphan.is_some()
            || stock.settings.checked
            || !stock.settings.keep_keys && stock.device().is_room_awaited();
        if !books.open && !needed {
            (books.open, books.counted) = (true, false);
            let asymmetric = barrier::is_asymmetric();
            self.gates().for_each(|gate| gate.open(asymmetric));
        }
    }
}
