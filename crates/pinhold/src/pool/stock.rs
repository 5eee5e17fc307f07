//! A pool without its registrar's type, and the ways in and out of it that take no lock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use super::books::Books;
use super::builder::Settings;
use super::classes::ClassTable;
use super::depot::{Depot, MAX_BATCH, Shelf};
use super::entry::Entry;
use super::gate::{Gate, Pass};
use super::slabs::Slabs;
use super::stack::{Record, Stack};
use crate::domain::{self, Account, Device};
use crate::memory::per_thread::{Current, NodeTable, TaggedView};
use crate::memory::placement;
use crate::runtime::timed::TimedLock;
use crate::sys::sync::Padded;
use crate::{Error, Result};

/// The buffers of one size class on one NUMA node.
///
/// Each node has one more bin, of size 0, for temporary buffers. Its stacks are always both empty
/// and full, so the hot paths need no test for it.
pub(super) struct Bin {
    /// The rank of its node; 0 if all threads use the same bins.
    pub(super) node: usize,
    pub(super) size: usize,
    pub(super) class: usize,
    pub(super) stock: Weak<Stock>,
    pub(super) depot: Depot,
}

/// One size class, or last, the lengths above all of them. The atomics are Relaxed: they change
/// under a lock or are only statistics.
#[derive(Default)]
pub(super) struct Class {
    pub(super) size: usize,
    pub(super) limit: usize,
    /// Held while a slab is made, so that threads that all find the class empty make just one.
    pub(super) growing: TimedLock,
    /// The buffers in its slabs.
    pub(super) total: AtomicUsize,
    /// Those of them that were ever handed out.
    pub(super) touched: AtomicUsize,
    pub(super) peak: AtomicUsize,
    pub(super) temporary_used: AtomicUsize,
    pub(super) temporary: AtomicU64,
    pub(super) failures: AtomicU64,
}

impl Class {
    pub(super) fn touch_one(&self) {
        self.peak.fetch_max(self.touched.fetch_add(1, Relaxed) + 1, Relaxed);
    }
}

/// A buffer that is out of the pool. Its slab, and so the `Stock`, lives until it is put back.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub(super) entry: Entry,
    /// The records of its bin's node, and its class. A pointer to the bin would make a put wait
    /// for two more loads.
    home: TaggedView<Gate>,
}

#[repr(C, align(128))] // The hot path's fields come first, away from the `Arc`'s counts.
pub(super) struct Stock {
    /// A row's label is its node's bins.
    records: NodeTable<Gate>,
    table: ClassTable,
    /// Bins from one node to the next; 0 if all threads use the same ones.
    stride: usize,
    pub(super) bins: Box<[Bin]>,
    pub(super) classes: Box<[Class]>,
    pub(super) settings: Settings,
    pub(super) slabs: Slabs,
    pub(super) domain: Arc<domain::DomainCore>,
    pub(super) account: Arc<Account>,
    pub(super) books: Padded<Mutex<Books>>,
}

impl Stock {
    /// `classes` are sizes, rounded and in order, with their limits.
    pub(super) fn new(
        domain: &Arc<domain::DomainCore>,
        settings: Settings,
        classes: &[(usize, usize)],
    ) -> Result<Arc<Self>> {
        let nodes = if settings.node.is_some() { 1 } else { placement::nodes().len() };
        let records = NodeTable::new(nodes > 1).map_err(|e| Error::no_memory("a pool", &e))?;
        let slabs = Slabs::new(&domain.device, &settings);
        let sizes: Vec<_> = classes.iter().map(|&(size, _)| size).collect();
        let table = ClassTable::new(&sizes);
        let class = |&(size, limit)| Class { size, limit, ..Class::default() };
        let classes: Box<[Class]> = classes.iter().chain([&(0, 0)]).map(class).collect();
        let stock = Arc::new_cyclic(|stock| {
            let bin = |index| {
                let (node, class) = (index / classes.len(), index % classes.len());
                let Class { size, limit, .. } = classes[class];
                // What a thread keeps to itself stays a small part of the budget and of the class.
                let batch = (slabs.batch_bytes() / size.max(1)).min(limit / 8).clamp(1, MAX_BATCH);
                Bin { node, size, class, stock: stock.clone(), depot: Depot::new(batch) }
            };
            Self {
                bins: (0..nodes * classes.len()).map(bin).collect(),
                stride: if nodes > 1 { classes.len() } else { 0 },
                records,
                table,
                classes,
                settings,
                slabs,
                account: Account::new(&domain.device.budget),
                domain: domain.clone(),
                books: Padded::default(),
            }
        });
        for (node, bins) in stock.bins.chunks(stock.classes.len()).enumerate() {
            stock.records.set_label(node, bins.as_ptr());
        }
        Ok(stock)
    }

    pub(super) fn device(&self) -> &Device {
        &self.domain.device
    }

    /// The class for `len`, which is the last one if no other is large enough.
    pub(super) fn class_of(&self, len: usize) -> usize {
        self.classes[..self.classes.len() - 1].partition_point(|class| class.size < len)
    }

    /// The class's bin on the calling thread's node.
    pub(super) fn near_bin(&self, class: usize) -> &Bin {
        &self.bins[class + Current::get().node_rank() * self.stride]
    }

    pub(super) fn bins_of(&self, class: usize) -> impl Iterator<Item = &Bin> + Clone {
        self.bins[class..].iter().step_by(self.classes.len())
    }

    /// The hot path: a buffer from the calling thread's own stack.
    #[inline(always)]
    pub(super) fn pop(&self, len: usize) -> Option<Lease> {
        let thread = Current::get();
        let (records, class) = (self.records.near(thread), self.table.get(len)?);
        // SAFETY: `self` lives, and the class is one of its own.
        let (gate, stack) = unsafe {
            let record = Record(records.get(thread)?);
            (record.gate(), record.stack(class.into()))
        };
        let _pass = gate.try_enter()?;
        Some(Lease { entry: stack.pop()?, home: records.tagged(class) })
    }

    /// A buffer from the thread's stack or its node's depot. `Err` means that the gate is closed,
    /// or that the thread can have no record.
    pub(super) fn take_unlocked(&self, class: usize) -> Result<Option<Lease>, ()> {
        let thread = Current::refresh();
        let bin = self.near_bin(class);
        let record = self.own_record(thread, bin).ok_or(())?;
        let (_pass, stack) = self.enter(record, bin).ok_or(())?;
        let entry = stack.pop_or_trade(&bin.depot).or_else(|| self.take_one(bin, Shelf::Fresh));
        Ok(entry.map(|entry| self.lease(entry, bin)))
    }

    pub(super) fn lease(&self, entry: Entry, bin: &Bin) -> Lease {
        Lease { entry, home: self.records.view(bin.node).tagged(bin.class as u8) }
    }

    pub(super) fn take_one(&self, bin: &Bin, shelf: Shelf) -> Option<Entry> {
        let entry = *bin.depot.take(shelf, &mut [Entry::default()]).first()?;
        if shelf == Shelf::Fresh {
            self.classes[bin.class].touch_one();
        }
        Some(entry)
    }

    /// The calling thread's record on the node of `bin`.
    fn own_record(&self, thread: Current, bin: &Bin) -> Option<Record> {
        // SAFETY: `self` has the table.
        unsafe { self.records.view(bin.node).get(thread) }.map(Record).or_else(|| {
            let record = (thread.index() != 0).then(|| self.books().add_record(bin.node))??;
            self.records.set(bin.node, thread, record.0);
            Some(record)
        })
    }

    /// Goes in to the stack of `bin` in the calling thread's `record`, unless its gate is closed.
    fn enter(&self, record: Record, bin: &Bin) -> Option<(Pass<'_>, &Stack)> {
        // SAFETY: `self` lives.
        Some((unsafe { record.gate() }.enter()?, self.stack_in(record, bin)))
    }

    /// The stack of `bin` in `record`, both of which are this pool's.
    pub(super) fn stack_in(&self, record: Record, bin: &Bin) -> &Stack {
        // SAFETY: `self` lives, and the bin is one of its own.
        unsafe { record.stack(bin.class) }
    }

    /// How many of a class's buffers seem to be in threads' stacks.
    pub(super) fn in_stacks(&self, class: usize) -> usize {
        let in_bin = |bin: &Bin| -> usize {
            self.records.iter(bin.node).map(|gate| self.stack_in(Record(gate), bin).count()).sum()
        };
        self.bins_of(class).map(in_bin).sum()
    }

    pub(super) fn in_depots(&self, class: usize) -> usize {
        let len = |bin: &Bin| bin.depot.len(Shelf::Returned) + bin.depot.len(Shelf::Fresh);
        self.bins_of(class).map(len).sum()
    }
}

impl Lease {
    /// It does not ask the slab, which may be gone when a checked pool meets a double free.
    #[inline]
    fn bin(&self) -> &Bin {
        let (records, class) = self.home.parts();
        // SAFETY: a lease keeps its pool alive, and each node has a bin for each class.
        unsafe { &*records.label::<Bin>().add(class.into()) }
    }

    pub(super) fn capacity(self) -> usize {
        match self.bin().size {
            0 => self.entry.region().range().len(),
            size => size,
        }
    }

    /// The hot path: into the calling thread's own stack.
    ///
    /// The pool may be freed as soon as the last buffer is back and its gate is left, so nothing
    /// here or in `put_slow` touches it after that.
    ///
    /// # Safety
    ///
    /// The lease is the caller's, and is not used again.
    #[inline(always)]
    pub(super) unsafe fn put(self) {
        let (records, class) = self.home.parts();
        // SAFETY: a lease keeps its pool alive, with the table and the records.
        unsafe {
            if let Some(record) = records.get(Current::get()).map(Record)
                && let Some(_pass) = record.gate().try_enter()
                && record.stack(class.into()).push(self.entry)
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
                // SAFETY: the buffer is the caller's, and this long.
                unsafe { self.entry.start().write_bytes(0, bin.size) };
            }
            if let Some(record) = stock.own_record(Current::refresh(), bin)
                && let Some((_pass, stack)) = stock.enter(record, bin)
            {
                if !stock.settings.zeroed {
                    stack.allow_push(&bin.depot);
                }
                return stack.push_or_trade(self.entry, &bin.depot);
            }
        }
        bin.stock.upgrade().expect("a lease keeps its pool alive").put_locked(self.entry);
    }
}
