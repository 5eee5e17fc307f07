//! The table from any address to the regions that touch it.
//!
//! It is a radix tree of two levels: a root entry for each 16 MiB span, and under it a leaf entry
//! for each 4 KiB. Each entry heads a chain of regions, newest first. A region that covers a whole
//! span is in the root entry's chain instead of the leaves', so a huge region takes few entries.
//!
//! Readers take no lock. Nothing that they can reach is freed while the table lives, and they check
//! what they find against the region itself, so a reader that races a writer may miss a region but
//! never gets a wrong one. For the same reason, addresses 1 TiB apart can share entries.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{io, iter, ptr};

use super::region::Region;
use crate::sys::map::Mapping;
use crate::sys::out_of_line;
use crate::sys::sync::lock;

const GRAIN_BITS: u32 = 12;
const SPAN_BITS: u32 = 24;
const LEAF_LEN: usize = 1 << (SPAN_BITS - GRAIN_BITS);
const ROOT_LEN: usize = 1 << 16;
/// A reader gives up after this many links, because links that were used again can form a loop.
pub(super) const PATIENCE: usize = 64;

/// Null, a chain's last region, or a `ChainNode` with the low bit set. Stores are Release and loads
/// Acquire, so that whoever follows a link sees what it points to.
#[derive(Default)]
#[repr(transparent)]
pub(super) struct Link(AtomicPtr<()>);

#[derive(Default)]
struct ChainNode {
    region: Link,
    next: Link,
}

#[inline(always)]
fn is_node(link: *mut ()) -> bool {
    link.addr() & 1 == 1
}

impl Link {
    #[inline(always)]
    fn get(&self) -> *mut () {
        self.0.load(Acquire)
    }

    fn set(&self, value: *mut ()) {
        self.0.store(value, Release);
    }

    #[inline(always)]
    fn node(&self, value: *mut ()) -> Option<&ChainNode> {
        // SAFETY: a tagged link points to a node, and nodes live as long as the table of `self`.
        is_node(value).then(|| unsafe { &*value.map_addr(|addr| addr - 1).cast() })
    }

    /// The first region that `pick` picks, without the lock. It is laid out for a chain of one.
    #[inline(always)]
    pub(super) fn find(&self, pick: impl Fn(&Region) -> bool) -> Option<&'static Region> {
        // SAFETY: an untagged link is null or points to a region, and those are never freed.
        let picked =
            |link: *mut ()| unsafe { link.cast::<Region>().as_ref() }.filter(|it| pick(it));
        let mut value = self.get();
        if is_node(value) {
            out_of_line();
            for _ in 0..PATIENCE {
                let Some(node) = self.node(value) else { break };
                if let Some(region) = picked(node.region.get()) {
                    return Some(region);
                }
                value = node.next.get();
            }
            if is_node(value) {
                return None;
            }
        }
        picked(value)
    }

    #[inline(always)]
    pub(super) fn regions(&self) -> impl Iterator<Item = &'static Region> {
        let mut value = self.get();
        iter::from_fn(move || {
            let region = match self.node(value) {
                Some(node) => {
                    value = node.next.get();
                    node.region.get()
                }
                None => std::mem::replace(&mut value, ptr::null_mut()),
            };
            // SAFETY: an untagged link is null or points to a region, and those are never freed.
            unsafe { region.cast::<Region>().as_ref() }
        })
    }
}

type Grains = [Link; LEAF_LEN];

#[repr(C)]
struct Span {
    leaf: AtomicPtr<Grains>,
    whole: Link,
}

impl Span {
    #[inline(always)]
    fn leaf(&self) -> Option<&Grains> {
        // SAFETY: leaves live as long as the table. Acquire: pairs with `TableWriter::leaf_of`.
        unsafe { self.leaf.load(Acquire).as_ref() }
    }

    #[inline(always)]
    fn fine(&self, address: usize) -> Option<&Link> {
        self.leaf().map(|leaf| &leaf[(address >> GRAIN_BITS) % LEAF_LEN])
    }
}

/// The nodes of a table's chains. Unlike a `Box`, an `Arc` may move while readers point into it.
#[derive(Default)]
pub(super) struct ChainNodes {
    all: Vec<Arc<ChainNode>>,
    /// Links to the nodes that are in no chain.
    spare: Vec<Link>,
}

impl ChainNodes {
    /// A link to a node that is in no chain.
    fn spare_node(&mut self) -> Link {
        self.spare.pop().unwrap_or_else(|| {
            let node = Arc::<ChainNode>::default();
            let link = Arc::as_ptr(&node).cast_mut().map_addr(|addr| addr + 1);
            self.all.push(node);
            Link(AtomicPtr::new(link.cast()))
        })
    }

    /// Puts `region` first in a chain, whose table must live no longer than `self`.
    pub(super) fn link(&mut self, head: &Link, region: &'static Region) {
        let region = ptr::from_ref(region).cast_mut().cast();
        if head.get().is_null() {
            return head.set(region);
        }
        let link = self.spare_node().get();
        let node = head.node(link).expect("the link is tagged");
        node.region.set(region);
        node.next.set(head.get());
        head.set(link);
    }

    /// Undoes [`ChainNodes::link`].
    pub(super) fn unlink(&mut self, mut link: &Link, region: &'static Region) {
        let region = ptr::from_ref(region).cast_mut().cast();
        while let Some(node) = link.node(link.get()) {
            let rest = match (node.region.get(), node.next.get()) {
                (first, next) if first == region => next,
                (first, last) if last == region => first,
                _ => {
                    link = &node.next;
                    continue;
                }
            };
            self.spare.push(Link(AtomicPtr::new(link.get())));
            return link.set(rest);
        }
        debug_assert_eq!(link.get(), region, "a listed region is in each of its chains");
        link.set(ptr::null_mut());
    }
}

/// What the table has allocated.
#[derive(Default)]
struct TableStorage {
    leaves: Vec<Arc<Grains>>,
    nodes: ChainNodes,
}

pub(crate) struct AddressTable {
    root: Mapping,
    storage: Box<crate::sys::sync::Padded<Mutex<TableStorage>>>,
}

impl AddressTable {
    pub(crate) fn new() -> io::Result<Self> {
        let root = Mapping::anonymous(ROOT_LEN * size_of::<Span>())?;
        Ok(Self { root, storage: Box::default() })
    }

    #[inline(always)]
    fn span(&self, address: usize) -> &Span {
        // SAFETY: the table lives.
        unsafe { self.view().span(address) }
    }

    /// Every region that covers `range` is in one of these two chains.
    #[inline(always)]
    fn chains(&self, range: &Range<usize>) -> (Option<&Link>, &Link) {
        let span = self.span(middle(range));
        (span.fine(middle(range)), &span.whole)
    }

    fn all_covering(&self, range: &Range<usize>) -> impl Iterator<Item = &'static Region> {
        let (fine, whole) = self.chains(range);
        fine.into_iter().flat_map(Link::regions).chain(whole.regions())
    }

    /// A way to read the table that saves a hot path the loads of its address.
    #[inline(always)]
    pub(crate) fn view(&self) -> AddressTableView {
        AddressTableView(self.root.start().cast())
    }

    /// The newest region that seems to cover `range`.
    #[inline]
    pub(crate) fn first_covering(&self, range: &Range<usize>) -> Option<&'static Region> {
        let (fine, whole) = self.chains(range);
        let first = |link: &Link| link.find(|region| region.covers(range));
        fine.and_then(first).or_else(|| first(whole))
    }

    /// Regions that seem to cover `range`, without the lock. Some may be missing.
    pub(crate) fn covering(&self, range: &Range<usize>) -> impl Iterator<Item = &'static Region> {
        self.all_covering(range).take(PATIENCE).filter(|region| region.covers(range))
    }

    pub(crate) fn lock(&self) -> TableWriter<'_> {
        TableWriter { table: self, storage: lock(&self.storage) }
    }
}

/// The part of a buffer least likely to share a page with its neighbours, so its chain is shortest.
#[inline(always)]
fn middle(range: &Range<usize>) -> usize {
    range.start + (range.end - range.start) / 2
}

/// The root of an [`AddressTable`], which it does not keep alive.
#[derive(Clone, Copy)]
pub(crate) struct AddressTableView(NonNull<[Span; ROOT_LEN]>);

impl AddressTableView {
    /// # Safety
    ///
    /// The table lives while the result is used.
    #[inline(always)]
    unsafe fn span<'a>(self, address: usize) -> &'a Span {
        // SAFETY: the mapping holds `ROOT_LEN` spans, and zeroes are empty ones.
        &(unsafe { self.0.as_ref() })[(address >> SPAN_BITS) % ROOT_LEN]
    }

    /// The hot path: the region in the middle of `range`, if there is just one. The caller checks it.
    ///
    /// # Safety
    ///
    /// The table lives.
    #[inline(always)]
    pub(crate) unsafe fn only(self, range: &Range<usize>) -> Option<&'static Region> {
        // SAFETY: by the contract.
        let link = unsafe { self.span(middle(range)) }.fine(middle(range))?;
        let value = Some(link.get()).filter(|&value| !is_node(value))?;
        // SAFETY: an untagged link is null or points to a region, and those are never freed.
        unsafe { value.cast::<Region>().as_ref() }
    }
}

/// The table under its lock. The lock is never held across a call to the registrar.
pub(crate) struct TableWriter<'a> {
    table: &'a AddressTable,
    storage: MutexGuard<'a, TableStorage>,
}

/// `range` cut at the borders of spans: each part's first address, and its entries in the leaf.
fn parts(range: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
    let (first, last) = (range.start >> GRAIN_BITS, (range.end - 1) >> GRAIN_BITS);
    // A range that goes all the way round the root has every span whole.
    let wraps = last / LEAF_LEN - first / LEAF_LEN >= ROOT_LEN;
    let (first, last) = if wraps { (0, ROOT_LEN * LEAF_LEN - 1) } else { (first, last) };
    (first / LEAF_LEN..=last / LEAF_LEN).map(move |span| {
        let base = span * LEAF_LEN;
        (span << SPAN_BITS, first.max(base) - base..(last - base).min(LEAF_LEN - 1) + 1)
    })
}

impl<'a> TableWriter<'a> {
    fn leaf_of(&mut self, span: &'a Span) -> &'a Grains {
        if span.leaf().is_none() {
            // SAFETY: zeroes are empty links.
            let leaf = unsafe { Arc::<Grains>::new_zeroed().assume_init() };
            // Release: publishes the zeroes.
            span.leaf.store(Arc::as_ptr(&leaf).cast_mut(), Release);
            self.storage.leaves.push(leaf);
        }
        span.leaf().expect("it was just set")
    }

    fn for_each_chain(&mut self, region: &Region, change: impl Fn(&mut ChainNodes, &Link)) {
        for (address, entries) in parts(&region.range()) {
            let span = self.table.span(address);
            if entries.len() == LEAF_LEN {
                change(&mut self.storage.nodes, &span.whole);
            } else {
                for head in &self.leaf_of(span)[entries] {
                    change(&mut self.storage.nodes, head);
                }
            }
        }
    }

    pub(super) fn insert(&mut self, region: &'static Region) {
        self.for_each_chain(region, |nodes, head| nodes.link(head, region));
    }

    pub(super) fn remove(&mut self, region: &'static Region) {
        self.for_each_chain(region, |nodes, head| nodes.unlink(head, region));
    }

    /// Every region that covers `range`.
    pub(crate) fn covering(&self, range: &Range<usize>) -> impl Iterator<Item = &'static Region> {
        self.table.all_covering(range).filter(|region| region.covers(range))
    }

    /// Every region that overlaps `range`, once.
    pub(crate) fn overlapping(&self, range: &Range<usize>) -> Vec<&'static Region> {
        let mut found: Vec<&Region> = Vec::new();
        if range.is_empty() {
            return found;
        }
        for (address, entries) in parts(range) {
            let span = self.table.span(address);
            let fine = span.leaf().map_or(&[][..], |leaf| &leaf[entries]);
            for region in fine.iter().chain([&span.whole]).flat_map(Link::regions) {
                let again = found.iter().rev().take(4).any(|&seen| ptr::eq(seen, region));
                if !again && region.overlaps(range) {
                    found.push(region);
                }
            }
        }
        found.sort_unstable_by_key(|&region| ptr::from_ref(region));
        found.dedup_by_key(|region| ptr::from_ref(*region));
        found
    }
}
