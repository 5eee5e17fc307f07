//! The free buffers that all threads share: Treiber stacks of batches, which are the magazines.
//!
//! A batch is a node with room for a fixed number of ids. A *link* is a node's number and how many
//! of its ids are valid, so one exchange can take part of a batch. A stack's head is a link with an
//! ABA tag, which fools a delayed thread only after an exact multiple of 2^31 changes.
//!
//! Nodes are used again but not freed, so a delayed thread reads stale ids at worst, and its
//! exchange then fails.

use std::sync::OnceLock;

use super::id::BufferId;
use crate::sys::sync::Padded;
use crate::sys::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::atomic::{AtomicU64, AtomicUsize};

/// The most ids in a batch.
pub(super) const MAX_BATCH: usize = 64;

const NODE_BITS: u32 = if cfg!(loom) { 3 } else { 26 };
const COUNT_BITS: u32 = 7;
const LINK: u64 = (1 << (NODE_BITS + COUNT_BITS)) - 1;

/// Nodes are numbered from 1, so the link 0 is the end of a stack.
fn link(node: usize, count: usize) -> u64 {
    (node << COUNT_BITS | count) as u64
}

fn parts(link: u64) -> (usize, usize) {
    ((link & LINK) as usize >> COUNT_BITS, link as usize % (1 << COUNT_BITS))
}

/// Fresh buffers, which were never handed out or were taken from idle threads, are taken last and
/// one at a time. So the count of all other buffers bounds the most that were in use, and new slabs
/// stay idle if they can.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shelf {
    Returned,
    Fresh,
    /// Returned buffers whose slab is to fall idle for a waiter. It is empty while gates are open.
    Draining,
}

impl Shelf {
    pub(super) const ALL: [Self; 3] = [Self::Returned, Self::Draining, Self::Fresh];
}

#[derive(Default)]
struct Heads {
    shelves: [AtomicU64; 3],
    /// Relaxed hints. They rise before a give and fall after a take, so a batch that is on its way
    /// is counted twice rather than not at all.
    lens: [AtomicUsize; 3],
    spare: AtomicU64,
    nodes: AtomicUsize,
}

/// A node's words: its link to the next node, and then its ids.
type DepotNode = OnceLock<Box<[AtomicU64]>>;

pub(super) struct Depot {
    heads: Padded<Heads>,
    batch: usize,
    /// Part `k` has the nodes from `2^k` up, so no node moves when more are made.
    directory: [OnceLock<Box<[DepotNode]>>; NODE_BITS as usize],
}

impl Depot {
    pub(super) fn new(batch: usize) -> Self {
        assert!((1..=MAX_BATCH).contains(&batch));
        Self { heads: Padded::default(), batch, directory: Default::default() }
    }

    pub(super) fn batch(&self) -> usize {
        self.batch
    }

    pub(super) fn len(&self, shelf: Shelf) -> usize {
        self.heads.lens[shelf as usize].load(Relaxed)
    }

    /// Where the directory keeps `node`. The first node of each part allocates that part.
    fn place(&self, node: usize) -> &DepotNode {
        let (part, first) = (&self.directory[node.ilog2() as usize], 1 << node.ilog2());
        &part.get_or_init(|| (0..first).map(|_| OnceLock::new()).collect())[node - first]
    }

    fn node(&self, node: usize) -> (&AtomicU64, &[AtomicU64]) {
        let words = self.place(node).get().expect("only `new_node` gives out numbers");
        (&words[0], &words[1..])
    }

    #[cold]
    fn new_node(&self) -> usize {
        // Relaxed: the number only has to be unique.
        let node = self.heads.nodes.fetch_add(1, Relaxed) + 1;
        self.place(node).get_or_init(|| (0..=self.batch).map(|_| AtomicU64::new(0)).collect());
        node
    }

    fn push(&self, head: &AtomicU64, node: usize, count: usize) {
        let next = self.node(node).0;
        // Release: publishes the node to `pop`. That covers the Relaxed store of the link.
        let _ = head.fetch_update(Release, Relaxed, |old| {
            next.store(old & LINK, Relaxed);
            Some((old | LINK).wrapping_add(1) | link(node, count))
        });
    }

    /// Takes ids from the top node. Returns how many, and the node if that emptied it.
    fn pop(&self, head: &AtomicU64, out: &mut [BufferId]) -> Option<(usize, Option<usize>)> {
        let mut result = None;
        // Acquire: pairs with `push`, and the exchange succeeds only on a head that was so loaded.
        // Release: these Relaxed reads come before a thread takes the rest and refills the node.
        let changed = head.fetch_update(Release, Acquire, |old| {
            let (node, count) = Some(parts(old)).filter(|&(node, _)| node != 0)?;
            let (next, ids) = self.node(node);
            let left = count.saturating_sub(out.len());
            for (to, from) in out.iter_mut().zip(&ids[left..count]) {
                *to = BufferId(from.load(Relaxed));
            }
            result = Some((count - left, (left == 0).then_some(node)));
            let top = if left == 0 { next.load(Relaxed) } else { link(node, left) };
            Some((old | LINK).wrapping_add(1) | top)
        });
        changed.ok().and(result)
    }

    pub(super) fn give(&self, shelf: Shelf, ids: &[BufferId]) {
        self.heads.lens[shelf as usize].fetch_add(ids.len(), Relaxed);
        for batch in ids.chunks(self.batch) {
            let spare = self.pop(&self.heads.spare, &mut []).and_then(|(_, node)| node);
            let node = spare.unwrap_or_else(|| self.new_node());
            for (to, from) in self.node(node).1.iter().zip(batch) {
                // Relaxed: `push` publishes the node.
                to.store(from.0, Relaxed);
            }
            self.push(&self.heads.shelves[shelf as usize], node, batch.len());
        }
    }

    /// Takes up to one batch into `out`. Returns the part of `out` that it filled.
    pub(super) fn take<'a>(&self, shelf: Shelf, out: &'a mut [BufferId]) -> &'a [BufferId] {
        self.take_and(shelf, out, |_| ())
    }

    /// Like `take`, but the ids stay counted here until `arrive` has run on them.
    pub(super) fn take_and<'a>(
        &self,
        shelf: Shelf,
        out: &'a mut [BufferId],
        arrive: impl FnOnce(&[BufferId]),
    ) -> &'a [BufferId] {
        let Some((count, emptied)) = self.pop(&self.heads.shelves[shelf as usize], out) else {
            return &[];
        };
        arrive(&out[..count]);
        let len = self.heads.lens[shelf as usize].fetch_sub(count, Relaxed);
        debug_assert!(len >= count, "a depot gave more buffers than it was given");
        if let Some(node) = emptied {
            self.push(&self.heads.spare, node, 0);
        }
        &out[..count]
    }

    /// Gives one id, and adds it to the top batch if that has room. Meanwhile the top
    /// batch is out of sight, so only the holder of the pool's lock may do this.
    pub(super) fn give_one(&self, shelf: Shelf, id: BufferId) {
        let mut batch = [BufferId::default(); MAX_BATCH + 1];
        let count = self.take(shelf, &mut batch).len();
        batch[count] = id;
        self.give(shelf, &batch[..=count]);
    }

    /// Takes everything, in the order in which it was given.
    pub(super) fn take_all(&self, shelf: Shelf) -> Vec<BufferId> {
        let (mut all, mut batch) = (Vec::new(), [BufferId::default(); MAX_BATCH]);
        while let taken @ [_, ..] = self.take(shelf, &mut batch) {
            all.extend(taken.iter().rev());
        }
        all.reverse();
        all
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_counted_until_it_has_arrived() {
        let depot = Depot::new(2);
        depot.give(Shelf::Returned, &[1, 2, 3, 4].map(BufferId));
        let mut on_the_way = 0;
        let mut out = [BufferId::default(); 2];
        depot.take_and(Shelf::Returned, &mut out, |_| on_the_way = depot.len(Shelf::Returned));
        assert_eq!((out, on_the_way, depot.len(Shelf::Returned)), ([3, 4].map(BufferId), 4, 2));
    }
}
