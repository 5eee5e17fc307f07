//! Giving registered memory back to forked children.
//!
//! After anyone's `ibv_fork_init`, libibverbs marks what it registers `MADV_DONTFORK`. A child then
//! dies on memory that the program thinks unregistered, and on its neighbours in the same pages.
//! From Linux 5.12 the mark is needless, because pinned pages stay the parent's, so it is undone.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use super::fork_gate::ForkGate;
use super::library::{self, RangeCall};
use crate::memory::{overlap, placement::huge_pages};
use crate::runtime::fork::{ForkHandlers, PerProcess};
use crate::sys::{page_size, page_span, version, vma};

const UNKNOWN: u8 = 0;
const MARKS: u8 = 1;
const LEAVES_ALONE: u8 = 2;

/// What libibverbs does to registered pages, which its first registration settles for good.
/// Relaxed: every thread finds the same answer.
static HABIT: AtomicU8 = AtomicU8::new(UNKNOWN);
static GATE: PerProcess<ForkGate> = PerProcess::new();

thread_local! {
    /// This thread's count of registrations, since a registrar may fork or call another.
    static OWN: Cell<usize> = const { Cell::new(0) };
}

/// Undoes the marks of a registrar that may go through libibverbs.
#[derive(Clone, Copy)]
pub(crate) struct Unmarker {
    dontfork_range: RangeCall,
    dofork_range: RangeCall,
}

impl Unmarker {
    /// Gives `None` unless this process has an RDMA device open.
    pub(crate) fn new() -> Option<Self> {
        let [dontfork_range, dofork_range] = library::fork_calls_if_loaded()?;
        let is_device = |entry: fs::DirEntry| {
            fs::read_link(entry.path()).is_ok_and(|file| file.starts_with("/dev/infiniband"))
        };
        let has_device = fs::read_dir("/proc/thread-self/fd").ok()?.flatten().any(is_device);
        (has_device && version::is_at_least(5, 12)).then(|| {
            watch_forks();
            Self { dontfork_range, dofork_range }
        })
    }

    /// Runs `register`, which does not unwind, and undoes its mark before any fork can see it.
    pub(crate) fn around<T>(
        self,
        start: NonNull<u8>,
        len: usize,
        register: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        if HABIT.load(Relaxed) == LEAVES_ALONE {
            return register();
        }
        let gate = GATE.get_or_inherit();
        gate.begin_registration(OWN.replace(OWN.get() + 1) > 0);
        let outcome = register();
        if outcome.is_ok() && self.marks() {
            let pages = page_span(start.addr().get(), len);
            // Huge pages are marked whole, and the kernel refuses to cut one.
            _ = [page_size(), huge_pages().size, 1 << 30].iter().any(|&size| unmark(&pages, size));
        }
        OWN.set(OWN.get() - 1);
        gate.end_registration();
        outcome
    }

    /// Asks libibverbs to mark a page that is never mapped, which fails only if it tries.
    /// `ibv_is_fork_initialized` does not tell on these kernels. Like any registration, the call
    /// makes it too late for `ibv_fork_init`.
    fn marks(self) -> bool {
        if HABIT.load(Relaxed) == UNKNOWN {
            let page = ptr::without_provenance_mut(page_size());
            // SAFETY: neither call touches the memory, and the second undoes the first.
            let has_tried = unsafe { (self.dontfork_range)(page, 1) } != 0;
            if !has_tried {
                // SAFETY: as above.
                unsafe { (self.dofork_range)(page, 1) };
            }
            HABIT.store(if has_tried { MARKS } else { LEAVES_ALONE }, Relaxed);
        }
        HABIT.load(Relaxed) == MARKS
    }
}

/// Unmarks `pages`, widened to multiples of `size`. False means that their pages are larger still.
fn unmark(pages: &Range<usize>, size: usize) -> bool {
    let mut wide = pages.start / size * size..pages.end.next_multiple_of(size);
    if wide != *pages {
        // Marks outside the mappings of `pages` are somebody else's.
        let all = vma::within(&wide).into_iter().flatten().map(|vma| vma.range);
        let same = all.filter(|it| overlap(it, pages));
        wide = same.fold(pages.clone(), |sum, it| sum.start.min(it.start)..sum.end.max(it.end));
    }
    let start = ptr::without_provenance_mut(wide.start);
    // SAFETY: the advice changes no contents.
    let status = unsafe { libc::madvise(start, wide.len(), libc::MADV_DOFORK) };
    status == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EINVAL)
}

fn watch_forks() {
    extern "C" fn before() {
        GATE.get_or_inherit().begin_fork(OWN.get());
    }
    extern "C" fn in_parent() {
        GATE.get_or_inherit().end_fork();
    }
    extern "C" fn in_child() {
        GATE.get_or_inherit().reset_in_child(OWN.get());
    }
    // The gate is made here, so that no handler allocates.
    GATE.get_or_inherit();
    // SAFETY: the handlers touch only atomics and a constant thread-local, and they nest.
    static HANDLERS: ForkHandlers =
        unsafe { ForkHandlers::new(Some(before), Some(in_parent), in_child) };
    HANDLERS.add();
}
