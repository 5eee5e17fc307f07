//! Giving a new arena its pages, on all the CPUs that the calling thread may use.
//!
//! `fallocate` is the cheapest way to make a page, but holds the file's lock, so a second thread
//! gains nothing by it. Page faults cost more, but run in parallel. So the calling thread uses
//! `fallocate`, and helper threads fault pages in. Both take slices from one counter.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use crate::Result;
use crate::runtime::background::with_helpers;

/// The bytes that a thread takes at a time, unless a huge page is larger.
const SLICE: usize = 8 << 20;
/// A thread is worth starting for this many slices.
const SLICES_PER_THREAD: usize = 4;

/// The slices of a file, and how far the work on them is.
///
/// Relaxed: the counters publish nothing, and the threads are joined before the file is used.
pub(super) struct Slices {
    size: usize,
    len: usize,
    next: AtomicUsize,
    done: AtomicUsize,
}

/// Ends the helpers' work when the calling thread fails or panics.
struct CallOff<'a>(&'a Slices);

impl Drop for CallOff<'_> {
    fn drop(&mut self) {
        self.0.next.store(self.0.size, Relaxed);
    }
}

impl Slices {
    pub(super) fn new(size: usize, huge_page: Option<usize>) -> Self {
        let len = SLICE.next_multiple_of(huge_page.unwrap_or(1));
        Self { size, len, next: AtomicUsize::new(0), done: AtomicUsize::new(0) }
    }

    /// How many threads to start besides the calling one.
    pub(super) fn helpers(&self) -> usize {
        match self.size / self.len / SLICES_PER_THREAD {
            ..2 => 0,
            most => thread::available_parallelism().map_or(1, usize::from).min(most) - 1,
        }
    }

    fn take(&self) -> Option<Range<usize>> {
        let start = self.next.fetch_add(self.len, Relaxed);
        (start < self.size).then(|| start..self.size.min(start + self.len))
    }

    /// Gives each slice to `own` on this thread, or to `helped` on one of up to `helpers` others.
    /// A helper that fails ends, and leaves its slice to `own`, whose error is the one to report.
    /// `progress` runs on this thread, with the bytes that are done.
    pub(super) fn make(
        &self,
        helpers: usize,
        own: impl Fn(Range<usize>) -> Result<()>,
        helped: impl Fn(Range<usize>) -> bool + Sync,
        progress: impl Fn(usize),
    ) -> Result<()> {
        let count = |slice: &Range<usize>| self.done.fetch_add(slice.len(), Relaxed) + slice.len();
        let make = |slice: Range<usize>| own(slice.clone()).map(|()| progress(count(&slice)));
        // The room is made here, because a thread's first `malloc` can leave 64 MiB mapped for good.
        let left = Mutex::new(Vec::with_capacity(helpers));
        let help = || {
            while let Some(slice) = self.take() {
                if !helped(slice.clone()) {
                    return left.lock().expect("no holder panics").push(slice);
                }
                count(&slice);
            }
        };
        progress(0);
        with_helpers(c"pinhold-pages", helpers, &help, || {
            let _call_off = CallOff(self);
            std::iter::from_fn(|| self.take()).try_for_each(make)
        })?;
        left.into_inner().expect("no holder panics").into_iter().try_for_each(make)?;
        progress(self.size);
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn each_slice_is_made_once_even_if_every_helper_fails() {
        for helpers_succeed in [true, false] {
            let (size, made) = (40 * SLICE + 4096, Mutex::new(Vec::new()));
            // Each thread waits in its first slice, so all four are known to take part.
            let (all, arrivals) = (Barrier::new(4), AtomicUsize::new(0));
            let meet = || _ = (arrivals.fetch_add(1, Relaxed) < 4).then(|| all.wait());
            let record = |slice| made.lock().unwrap().push(slice);
            let own = |slice| {
                meet();
                record(slice);
                Ok(())
            };
            let helped = |slice| {
                meet();
                helpers_succeed.then(|| record(slice)).is_some()
            };
            Slices::new(size, None).make(3, own, helped, |_| {}).unwrap();
            let mut made = made.into_inner().unwrap();
            made.sort_by_key(|slice| slice.start);
            let end = made.iter().try_fold(0, |at, slice| (slice.start == at).then_some(slice.end));
            assert_eq!(end, Some(size));
        }
    }
}
