//! Tables with an entry for each thread.

use std::io;
use std::marker::PhantomData;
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
        Self::renew((placement::current_rank() * ROW_LEN) as u32)
    }

    /// Where the thread's node stood in [`placement::nodes`] at its last [`Current::refresh`].
    #[inline(always)]
    pub(crate) fn node_rank(self) -> usize {
        self.row() as usize / ROW_LEN
    }
}

/// A pointer for each thread index. Its user owns what they point to.
pub(crate) struct ThreadTable<T> {
    /// `MAX_THREADS` pointers. Only the pages that are used take memory.
    entries: Mapping,
    _entries: PhantomData<AtomicPtr<T>>,
}

impl<T> ThreadTable<T> {
    pub(crate) fn new() -> io::Result<Self> {
        let entries = Mapping::anonymous(MAX_THREADS * size_of::<AtomicPtr<T>>())?;
        Ok(Self { entries, _entries: PhantomData })
    }

    #[inline(always)]
    fn entries(&self) -> &[AtomicPtr<T>; MAX_THREADS] {
        // SAFETY: the mapping is that large, and zeroes are null pointers.
        unsafe { self.view().0.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> RowView<T> {
        RowView(self.entries.start().cast())
    }

    /// The calling thread's entry.
    #[inline(always)]
    pub(crate) fn get(&self, thread: Current) -> Option<NonNull<T>> {
        // SAFETY: the table lives.
        unsafe { self.view().get(thread) }
    }

    /// Sets the entry of the calling thread, which must have an index.
    pub(crate) fn set(&self, thread: Current, record: NonNull<T>) {
        set_in(self.entries(), thread, record);
    }

    /// The entries that threads of this process have set.
    pub(crate) fn iter(&self) -> impl Iterator<Item = NonNull<T>> {
        all_in(self.entries())
    }
}

/// The cells from one row to the next: the threads', the label, and padding to 256 bytes.
const ROW_LEN: usize = MAX_THREADS + 256 / size_of::<usize>();

/// A row of pointers for each NUMA node, or one for all, each like a [`ThreadTable`]. A row also
/// has a *label*, which leads from a view back to the table's user.
pub(crate) struct NodeTable<T> {
    cells: Mapping,
    /// All ones, or 0 if all nodes use the first row.
    row_mask: u32,
    _cells: PhantomData<AtomicPtr<T>>,
}

impl<T> NodeTable<T> {
    pub(crate) fn new(row_each: bool) -> io::Result<Self> {
        let (rows, row_mask) = if row_each { (placement::nodes().len(), !0) } else { (1, 0) };
        let cells = Mapping::anonymous(rows * size_of::<[AtomicPtr<T>; ROW_LEN]>())?;
        Ok(Self { cells, row_mask, _cells: PhantomData })
    }

    fn row(&self, node_rank: usize) -> &[AtomicPtr<T>; MAX_THREADS] {
        // SAFETY: the table lives, and zeroes are null pointers.
        unsafe { self.view(node_rank).0.as_ref() }
    }

    pub(crate) fn view(&self, node_rank: usize) -> RowView<T> {
        assert!(node_rank < self.cells.len() / size_of::<[AtomicPtr<T>; ROW_LEN]>());
        // SAFETY: the mapping has that row.
        RowView(
            unsafe { self.cells.start().cast::<AtomicPtr<T>>().add(node_rank * ROW_LEN) }.cast(),
        )
    }

    /// Call it before the table is shared.
    pub(crate) fn set_label<L>(&self, node_rank: usize, label: *const L) {
        // SAFETY: it is a row of this table. Relaxed: whatever shares the table publishes it.
        unsafe { self.view(node_rank).label_cell().store(label.cast_mut().cast(), Relaxed) };
    }

    /// The row of the calling thread's own node.
    #[inline(always)]
    pub(crate) fn near(&self, thread: Current) -> RowView<T> {
        let start = (thread.row() & self.row_mask) as usize;
        // SAFETY: that is the first row or a node's, so it lies in the mapping.
        RowView(unsafe { self.cells.start().cast::<AtomicPtr<T>>().add(start) }.cast())
    }

    /// As [`ThreadTable::set`], in one row.
    pub(crate) fn set(&self, node_rank: usize, thread: Current, record: NonNull<T>) {
        set_in(self.row(node_rank), thread, record);
    }

    /// As [`ThreadTable::iter`], in one row.
    pub(crate) fn iter(&self, node_rank: usize) -> impl Iterator<Item = NonNull<T>> {
        all_in(self.row(node_rank))
    }
}

fn set_in<T>(entries: &[AtomicPtr<T>], thread: Current, record: NonNull<T>) {
    assert_ne!(thread.index(), 0, "a thread without an index has no entry");
    // Release: publishes the record to `all_in`.
    entries[thread.index()].store(record.as_ptr(), Release);
}

fn all_in<T>(entries: &[AtomicPtr<T>]) -> impl Iterator<Item = NonNull<T>> {
    // Acquire: pairs with `set_in`.
    entries[indexes()].iter().filter_map(|entry| NonNull::new(entry.load(Acquire)))
}

/// The entries of a [`ThreadTable`] or of a [`NodeTable`]'s row, which it does not keep alive.
pub(crate) struct RowView<T>(NonNull<[AtomicPtr<T>; MAX_THREADS]>);

// SAFETY: it stands for a shared reference to atomics.
unsafe impl<T> Send for RowView<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for RowView<T> {}

impl<T> Clone for RowView<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for RowView<T> {}

impl<T> RowView<T> {
    /// This and a small number, in one word.
    #[inline(always)]
    pub(crate) fn tagged(self, tag: u8) -> TaggedView<T> {
        // SAFETY: mappings start on pages, and rows are a multiple of 256 bytes long.
        unsafe { std::hint::assert_unchecked(self.0.addr().get() as u8 == 0) };
        TaggedView(self.0.map_addr(|address| address | usize::from(tag)).cast())
    }

    /// # Safety
    ///
    /// It is a row of a [`NodeTable`] that lives.
    #[inline(always)]
    unsafe fn label_cell(&self) -> &AtomicPtr<()> {
        // SAFETY: such a row goes on after the threads' cells.
        unsafe { self.0.add(1).cast().as_ref() }
    }

    /// What [`NodeTable::set_label`] gave this row.
    ///
    /// # Safety
    ///
    /// It is a row of a [`NodeTable`] that lives.
    #[inline(always)]
    pub(crate) unsafe fn label<L>(&self) -> *const L {
        // SAFETY: by the contract. Relaxed: see `set_label`.
        unsafe { self.label_cell() }.load(Relaxed).cast()
    }

    /// The calling thread's entry.
    ///
    /// # Safety
    ///
    /// The table lives.
    #[inline(always)]
    pub(crate) unsafe fn get(&self, thread: Current) -> Option<NonNull<T>> {
        // SAFETY: by the contract, the mapping is there.
        let entries = unsafe { self.0.as_ref() };
        // Relaxed: this thread stored it, or one whose index it took over with Acquire.
        NonNull::new(entries[thread.index()].load(Relaxed))
    }
}

/// See [`RowView::tagged`].
pub(crate) struct TaggedView<T>(NonNull<AtomicPtr<T>>);

impl<T> TaggedView<T> {
    #[inline(always)]
    pub(crate) fn parts(self) -> (RowView<T>, u8) {
        let entries = self.0.as_ptr().map_addr(|address| address & !0xff);
        // SAFETY: that is the view's address again.
        (RowView(unsafe { NonNull::new_unchecked(entries) }.cast()), self.0.addr().get() as u8)
    }
}

impl<T> Clone for TaggedView<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for TaggedView<T> {}
