//! A pool's data, without its registrar's type. The files above this one add the operations.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use super::classes::ClassTable;
use super::depot::{Depot, MAX_BATCH, Shelf};
use super::gate::Gate;
use super::id::BufferId;
use super::plan::{PoolSettings, SlabPlanner};
use super::slab::{PoolSlab, SlabTotals};
use super::stack::{Stack, ThreadStacks};
use crate::domain::{Account, Arrival, Device, DomainCore, WaitListId};
use crate::memory::per_thread::{Current, ThreadTable};
use crate::memory::placement;
use crate::runtime::timed::TimedLock;
use crate::sys::map::Mapping;
use crate::sys::sync::Padded;
use crate::{Error, Result};

/// The buffers of one size class on one NUMA node.
///
/// Each node has one more bin, of size 0, for temporary buffers. Its stacks are always both empty
/// and full, so the hot paths need no test for it.
pub(super) struct Bin {
    /// The rank of the bin's node; 0 if all threads use the same bins.
    pub(super) node: usize,
    pub(super) size: usize,
    pub(super) class: usize,
    pub(super) stock: Weak<Stock>,
    pub(super) depot: Depot,
}

/// A size class, over all nodes. The last one has size 0, and stands for all larger lengths.
/// The atomics are Relaxed: they change under a lock or are only statistics.
#[derive(Default)]
pub(super) struct SizeClass {
    pub(super) size: usize,
    pub(super) limit: usize,
    /// Held while a slab is made, so that threads that all find the class empty make just one.
    pub(super) growing: TimedLock,
    /// The buffers in the class's slabs.
    pub(super) total: AtomicUsize,
    /// How many of those buffers are not fresh.
    pub(super) touched: AtomicUsize,
    pub(super) peak: AtomicUsize,
    pub(super) temporary_used: AtomicUsize,
    pub(super) temporary_bytes: AtomicUsize,
    pub(super) waiters: AtomicUsize,
    pub(super) temporary: AtomicU64,
    pub(super) failures: AtomicU64,
}

impl SizeClass {
    pub(super) fn touch_one(&self) {
        self.peak.fetch_max(self.touched.fetch_add(1, Relaxed) + 1, Relaxed);
    }
}

/// What the pool's lock guards.
#[derive(Default)]
pub(super) struct Books {
    /// The pages of each [`ThreadStacks`], with the rank of its node.
    pub(super) threads: Vec<(Mapping, usize)>,
    pub(super) gates_open: bool,
    /// Whether each slab's `idle` is right. That ends when the gates open.
    pub(super) counted: bool,
    pub(super) waiters: usize,
    /// The waiter that requests have passed since the gates closed, if any.
    pub(super) passed: Option<Arrival>,
    /// The slabs, by [`BufferId::slab`].
    pub(super) slabs: HashMap<usize, PoolSlab>,
    /// After teardown, the pool keeps itself alive for as long as buffers are out.
    pub(super) orphan: Option<Arc<Stock>>,
    /// The first misuse that checked mode caught where it could return no error.
    pub(super) fault: Option<String>,
    /// The pool's name, for the log.
    pub(super) name: Option<Arc<str>>,
}

#[repr(C, align(128))] // The hot path's fields come first, away from the `Arc`'s counts.
pub(super) struct Stock {
    /// Each thread's [`ThreadStacks`] on each node. A row's label points to its node's bins.
    pub(super) threads: ThreadTable<Gate>,
    pub(super) table: ClassTable,
    /// How far apart two nodes' bins of one class are; 0 if all threads use the same bins.
    stride: usize,
    pub(super) bins: Box<[Bin]>,
    pub(super) classes: Box<[SizeClass]>,
    pub(super) settings: PoolSettings,
    pub(super) planner: SlabPlanner,
    pub(super) totals: SlabTotals,
    pub(super) domain: Arc<DomainCore>,
    pub(super) account: Arc<Account>,
    pub(super) books: Padded<Mutex<Books>>,
}

impl Stock {
    /// `classes` are sizes, rounded and in order, with their limits.
    pub(super) fn new(
        domain: &Arc<DomainCore>,
        settings: PoolSettings,
        classes: &[(usize, usize)],
    ) -> Result<Arc<Self>> {
        let nodes = if settings.node.is_some() { 1 } else { placement::nodes().len() };
        let threads =
            ThreadTable::by_node(nodes > 1).map_err(|e| Error::no_memory("a pool", &e))?;
        let planner = SlabPlanner::new(&domain.device, settings);
        let table = ClassTable::new(&Vec::from_iter(classes.iter().map(|&(size, _)| size)));
        let class = |&(size, limit)| SizeClass { size, limit, ..SizeClass::default() };
        let classes: Box<[SizeClass]> = classes.iter().chain([&(0, 0)]).map(class).collect();
        let stock = Arc::new_cyclic(|stock| {
            let bin = |index| {
                let (node, class) = (index / classes.len(), index % classes.len());
                let SizeClass { size, limit, .. } = classes[class];
                // What a thread keeps to itself stays a small part of the budget and of the class.
                let batch = (planner.batch_bytes / size.max(1)).min(limit / 8).clamp(1, MAX_BATCH);
                Bin { node, size, class, stock: stock.clone(), depot: Depot::new(batch) }
            };
            Self {
                bins: (0..nodes * classes.len()).map(bin).collect(),
                stride: if nodes > 1 { classes.len() } else { 0 },
                threads,
                table,
                classes,
                settings,
                planner,
                totals: SlabTotals::default(),
                account: Account::new(&domain.device.budget),
                domain: domain.clone(),
                books: Padded::default(),
            }
        });
        for (node, bins) in stock.bins.chunks(stock.classes.len()).enumerate() {
            stock.threads.row(node).label.store(bins.as_ptr().cast_mut().cast(), Relaxed);
        }
        Ok(stock)
    }

    pub(super) fn device(&self) -> &Device {
        &self.domain.device
    }

    /// The number under which this pool owns wait lists in the budget's queue.
    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(super) fn wait_list(&self, class: usize) -> WaitListId {
        (self.id(), class)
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

    /// Takes one buffer from the depot of `bin`, inside a gate or under the pool's lock.
    pub(super) fn take_one(&self, bin: &Bin, shelf: Shelf) -> Option<BufferId> {
        let id = *bin.depot.take(shelf, &mut [BufferId::default()]).first()?;
        if shelf == Shelf::Fresh {
            self.classes[bin.class].touch_one();
        }
        Some(id)
    }

    /// The stack of `bin` among `stacks`. Both must be this pool's.
    pub(super) fn stack_in(&self, stacks: ThreadStacks, bin: &Bin) -> &Stack {
        // SAFETY: `self` lives, and the bin is one of its own.
        unsafe { stacks.stack(bin.class) }
    }

    /// How many of a class's buffers seem to be in threads' stacks.
    pub(super) fn in_stacks(&self, class: usize) -> usize {
        let count = |gate, bin: &Bin| self.stack_in(ThreadStacks(gate), bin).count();
        let in_bin =
            |bin: &Bin| self.threads.row(bin.node).iter().map(|gate| count(gate, bin)).sum();
        self.bins_of(class).map::<usize, _>(in_bin).sum()
    }

    pub(super) fn in_depots(&self, class: usize) -> usize {
        self.bins_of(class).flat_map(|bin| Shelf::ALL.map(|shelf| bin.depot.len(shelf))).sum()
    }

    pub(super) fn seems_free(&self, class: usize) -> bool {
        // A batch may leave a stack for a depot between the first two looks.
        self.in_depots(class) > 0 || self.in_stacks(class) > 0 || self.in_depots(class) > 0
    }
}
