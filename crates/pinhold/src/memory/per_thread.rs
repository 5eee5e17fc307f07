//! Tables with an entry for each thread.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::placement;
use crate::runtime::fork::Generation;
pub(crate) use crate::runtime::thread::Current;
use crate::runtime::thread::{MAX_THREADS, indexes};
use crate::sys::map::Mapping;

impl Current {
    /// Gives the thread an index if it has none and can have one, and notes its NUMA node.
    pub(crate) fn refresh() -> Self {
        Generation::current(); // This adds the fork handler that clears the index.
        Self::renew((placement::current_rank() * ROW_SIZE) as u32)
    }

    /// Where the thread's node stood in [`placement::nodes`] at its last [`Current::refresh`].
    #[inline(always)]
    pub(crate) fn node_rank(self) -> usize {
        self.row() as usize / ROW_SIZE
    }
}

/// A pointer for each thread index. The row's user owns what they point to.
#[repr(C, align(256))]
pub(crate) struct Row<T> {
    entries: [AtomicPtr<T>; MAX_THREADS],
    /// It leads from a row back to its user. Relaxed: it is set before the table is shared.
    pub(crate) label: AtomicPtr<()>,
}

const ROW_SIZE: usize = size_of::<Row<()>>();

impl<T> Row<T> {
    /// The calling thread's entry.
    #[inline(always)]
    pub(crate) fn get(&self, thread: Current) -> Option<NonNull<T>> {
        // Relaxed: this thread stored it, or one whose index it took over with Acquire.
        NonNull::new(self.entries[thread.index()].load(Relaxed))
    }

    /// Sets the entry of the calling thread, which must have an index.
    pub(crate) fn set(&self, thread: Current, record: NonNull<T>) {
        assert_ne!(thread.index(), 0, "a thread without an index has no entry");
        // Release: publishes the record to `iter`.
        self.entries[thread.index()].store(record.as_ptr(), Release);
    }

    /// The entries that threads of this process have set.
    pub(crate) fn iter(&self) -> impl Iterator<Item = NonNull<T>> {
        // Acquire: pairs with `set`.
        self.entries[indexes()].iter().filter_map(|entry| NonNull::new(entry.load(Acquire)))
    }

    /// The row's address and a small number, in one word.
    #[inline(always)]
    pub(crate) fn tagged(&self, tag: u8) -> TaggedRow<T> {
        TaggedRow(NonNull::from(self).map_addr(|address| address | usize::from(tag)))
    }
}

/// One [`Row`], which it derefs to, or one for each NUMA node. Only used pages take memory.
pub(crate) struct ThreadTable<T> {
    rows: Mapping,
    /// All ones, or 0 if all nodes use the first row.
    row_mask: u32,
    _rows: PhantomData<Row<T>>,
}

impl<T> ThreadTable<T> {
    pub(crate) fn new() -> io::Result<Self> {
        Self::by_node(false)
    }

    pub(crate) fn by_node(row_each: bool) -> io::Result<Self> {
        let (count, row_mask) = if row_each { (placement::nodes().len(), !0) } else { (1, 0) };
        let rows = Mapping::anonymous(count * size_of::<Row<T>>())?;
        Ok(Self { rows, row_mask, _rows: PhantomData })
    }

    pub(crate) fn row(&self, node_rank: usize) -> &Row<T> {
        assert!(node_rank < self.rows.len() / size_of::<Row<T>>());
        // SAFETY: the mapping has that row, and zeroes are null pointers.
        unsafe { self.rows.start().cast().add(node_rank).as_ref() }
    }

    /// The row of the calling thread's own node.
    #[inline(always)]
    pub(crate) fn near(&self, thread: Current) -> &Row<T> {
        let start = (thread.row() & self.row_mask) as usize;
        // SAFETY: that is the first row or a node's, so it lies in the mapping.
        unsafe { self.rows.start().byte_add(start).cast().as_ref() }
    }
}

impl<T> Deref for ThreadTable<T> {
    type Target = Row<T>;

    #[inline(always)]
    fn deref(&self) -> &Row<T> {
        // SAFETY: the mapping has at least one row.
        unsafe { self.rows.start().cast().as_ref() }
    }
}

/// See [`Row::tagged`]. It does not keep the table alive.
pub(crate) struct TaggedRow<T>(NonNull<Row<T>>);

impl<T> TaggedRow<T> {
    /// # Safety
    ///
    /// The table lives while the row is used.
    #[inline(always)]
    pub(crate) unsafe fn parts<'a>(self) -> (&'a Row<T>, u8) {
        // SAFETY: rows are aligned to 256 bytes, so that is the row's address again.
        (unsafe { &*self.0.as_ptr().map_addr(|it| it & !0xff) }, self.tag())
    }

    #[inline(always)]
    pub(crate) fn tag(self) -> u8 {
        self.0.addr().get() as u8
    }
}

impl<T> PartialEq for TaggedRow<T> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Clone for TaggedRow<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for TaggedRow<T> {}
