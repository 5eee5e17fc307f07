//! Giving registered memory back to forked children.
//!
//! After anyone's `ibv_fork_init`, libibverbs marks what it registers `MADV_DONTFORK`. A child then
//! dies on memory that the program thinks unregistered, and on its neighbours in the same pages.
//! From Linux 5.12 the mark is needless, because pinned pages stay the parent's, so it is undone.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::time::Duration;
use std::{fs, io, thread};

use super::library::{self, RangeCall};
use crate::sys::{page_size, page_span, version, vma};

const UNKNOWN: u8 = 0;
const MARKS: u8 = 1;
const LEAVES_ALONE: u8 = 2;

/// What libibverbs does, which its first registration settles for good. Relaxed: every thread
/// finds the same answer.
static HABIT: AtomicU8 = AtomicU8::new(UNKNOWN);

/// For the domain of a registrar that may go through libibverbs.
#[derive(Clone, Copy)]
pub(crate) struct Unmarker {
    dontfork_range: RangeCall,
    dofork_range: RangeCall,
}

impl Unmarker {
    /// `None` unless this process has an RDMA device open.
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

    /// Runs `register`, which does not unwind, and undoes the mark that it leaves on the range.
    pub(crate) fn around<T>(
        self,
        start: NonNull<u8>,
        len: usize,
        register: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        if HABIT.load(Relaxed) == LEAVES_ALONE {
            return register();
        }
        let _no_fork = Marked::begin();
        let key = register()?;
        if self.marks() {
            let pages = page_span(start.addr().get(), len);
            // Huge pages are marked whole, and the kernel refuses to cut one.
            let unmark = |size: &usize| {
                let wide = pages.start / size * size..pages.end.next_multiple_of(*size);
                let Range { start, end } =
                    if wide == pages { wide } else { in_same_mappings(&wide, &pages) };
                // SAFETY: the advice changes no contents.
                let status = unsafe {
                    libc::madvise(
                        ptr::without_provenance_mut(start),
                        end - start,
                        libc::MADV_DOFORK,
                    )
                };
                status == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EINVAL)
            };
            let huge = crate::memory::placement::huge_pages().size;
            let _ = [page_size(), huge, 1 << 30].iter().any(unmark);
        }
        Ok(key)
    }

    /// `ibv_is_fork_initialized` does not tell on these kernels. So libibverbs is asked to mark a
    /// page that is never mapped, which fails only if it tries. That makes it too late for
    /// `ibv_fork_init`, as any registration does.
    fn marks(self) -> bool {
        if HABIT.load(Relaxed) == UNKNOWN {
            let unmapped: *mut c_void = ptr::without_provenance_mut(page_size());
            // SAFETY: neither call touches the memory, and the second undoes the first.
            let status: c_int = unsafe { (self.dontfork_range)(unmapped, 1) };
            if status == 0 {
                // SAFETY: as above.
                unsafe { (self.dofork_range)(unmapped, 1) };
            }
            HABIT.store(if status == 0 { LEAVES_ALONE } else { MARKS }, Relaxed);
        }
        HABIT.load(Relaxed) == MARKS
    }
}

/// The part of `wide` that lies in the mappings of `pages`. Marks beyond are somebody else's.
fn in_same_mappings(wide: &Range<usize>, pages: &Range<usize>) -> Range<usize> {
    let all = vma::within(wide).into_iter().flatten().map(|vma| vma.range);
    let same = all.filter(|it| it.start < pages.end && pages.start < it.end);
    same.fold(pages.clone(), |sum, it| sum.start.min(it.start)..sum.end.max(it.end))
}

// SeqCst: a registration counts itself and then looks for a fork, and a fork does the reverse.
static REGISTERING: AtomicUsize = AtomicUsize::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// This thread's part of `REGISTERING`. A registrar may fork, or call another.
    static OWN: Cell<usize> = const { Cell::new(0) };
}

/// Polls for about ten seconds at most, since the other side may need a lock that this thread has.
fn wait_until(mut is_clear: impl FnMut() -> bool) -> bool {
    (0..50_000).any(|_| is_clear() || (thread::sleep(Duration::from_micros(150)), false).1)
}

/// Keeps forks waiting while a range may have the mark.
struct Marked;

impl Marked {
    fn begin() -> Self {
        let is_nested = OWN.replace(OWN.get() + 1) > 0;
        let entered = wait_until(|| {
            REGISTERING.fetch_add(1, SeqCst);
            let may_go_on = is_nested || FORKING.load(SeqCst) == 0;
            REGISTERING.fetch_sub(usize::from(!may_go_on), SeqCst);
            may_go_on
        });
        REGISTERING.fetch_add(usize::from(!entered), SeqCst);
        Self
    }
}

impl Drop for Marked {
    fn drop(&mut self) {
        OWN.set(OWN.get() - 1);
        REGISTERING.fetch_sub(1, SeqCst);
    }
}

fn watch_forks() {
    extern "C" fn before() {
        FORKING.fetch_add(1, SeqCst);
        wait_until(|| REGISTERING.load(SeqCst) <= OWN.get());
    }
    extern "C" fn in_parent() {
        FORKING.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        FORKING.store(0, SeqCst);
        REGISTERING.store(OWN.get(), SeqCst);
    }
    // No `Once`, which a fork could leave locked. Threads that race each add the handlers, which
    // does no harm. Acquire and Release: whoever reads `true` comes after they were added.
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Acquire) {
        // SAFETY: the handlers touch only atomics and a constant thread-local.
        let added = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        WATCHING.store(added == 0, Release);
    }
}
