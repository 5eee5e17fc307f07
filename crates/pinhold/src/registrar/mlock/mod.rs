//! The registrar that needs no device.

mod kernel;
mod strays;

use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Mutex;

use super::failure::zero_limit_as_no_room;
use super::{access::Access, interface::Registrar, limits::Limits};
use crate::memory::{coverage::Coverage, remaps};
use crate::runtime::fork::{Generation, PerProcess};
use crate::sys::sync::lock;
use crate::sys::{map, page_size, page_span};
use strays::Strays;

/// The kernel keeps one lock bit for a page, so all registrars must count together. A forked
/// child inherits no locks, and so starts with no counts.
static LOCKS: PerProcess<Mutex<Locks>> = PerProcess::new();

#[derive(Default)]
struct Locks {
    regions: Coverage,
    /// The regions' pages that the program had locked itself, each counted once.
    programs: Coverage,
    strays: Strays,
}

/// Keeps memory resident with `mlock`. It needs no device, so it works in any container.
///
/// Regions may overlap, also between registrars: a page is unlocked when its last region ends.
/// A page that the program had locked before its first region, as with `mlockall`, is left alone.
///
/// ```
/// use pinhold::{Access, Registrar, registrar::Mlock};
/// use std::ptr::NonNull;
///
/// let mut secret = [0u8; 64];
/// let (start, mlock) = (NonNull::from(&mut secret).cast(), Mlock::new());
/// // SAFETY: `secret` outlives the registration, which ends with the key that began it.
/// unsafe {
///     let key = mlock.register(start, 64, Access::LOCAL_WRITE)?;
///     mlock.deregister(start, 64, key)?;
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Mlock;

/// The key of [`Mlock`], which has nothing to tell a device.
#[derive(Debug)]
pub struct MlockKey {
    locked_in: Generation,
    /// [`remaps::count`] when the region was locked.
    remaps: u64,
}

impl Mlock {
    /// Makes the registrar.
    pub const fn new() -> Self {
        Self
    }
}

impl Registrar for Mlock {
    type Key = MlockKey;

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<MlockKey> {
        let (pages, remaps) = (page_span(start.addr().get(), len), remaps::count());
        // No other thread unlocks pages that are counted, so the slow call needs no mutex.
        let to_lock = lock(LOCKS.get()).begin(&pages);
        if let Err(error) = to_lock.iter().try_for_each(kernel::lock) {
            // A failed call may have locked a part of the range.
            lock(LOCKS.get()).end(pages, remaps);
            return Err(zero_limit_as_no_room(error));
        }
        if to_lock.first() != Some(&pages) {
            // The program's lock may be one that takes effect only as pages are touched.
            let _ = map::populate(&pages, access.contains(Access::LOCAL_WRITE));
        }
        Ok(MlockKey { locked_in: Generation::current(), remaps })
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: MlockKey) -> io::Result<()> {
        if key.locked_in.is_current() {
            lock(LOCKS.get()).end(page_span(start.addr().get(), len), key.remaps);
        }
        Ok(())
    }

    fn name(&self) -> &str {
        "mlock"
    }

    fn limits(&self) -> Limits {
        Limits::default().without_verbs()
    }
}

impl Locks {
    /// Counts a region, and returns the parts of it to lock. Those include pages that were counted
    /// before, since they may have been replaced.
    fn begin(&mut self, pages: &Range<usize>) -> Vec<Range<usize>> {
        let unsure = [self.regions.gaps(pages), self.disown(pages)].concat();
        for part in unsure.into_iter().flat_map(kernel::locked_parts) {
            self.programs.add(part);
        }
        self.regions.add(pages.clone());
        self.programs.gaps(pages)
    }

    /// Stops counting the locks on `pages` as the program's, and returns the parts that had them.
    fn disown(&mut self, pages: &Range<usize>) -> Vec<Range<usize>> {
        let parts = self.programs.runs(pages);
        parts.iter().for_each(|part| _ = self.programs.remove(part.clone()));
        parts
    }

    fn is_all_ours(regions: &Coverage, programs: &Coverage, pages: &Range<usize>) -> bool {
        regions.gaps(pages).is_empty() && !programs.any_in(pages)
    }

    /// Ends a region. Unlocking outside the mutex could undo the lock of a region begun meanwhile.
    fn end(&mut self, pages: Range<usize>, remaps_before: u64) {
        let uncovered = self.regions.remove(pages.clone());
        // Where another region remains, a lock may be that region's, and hide the loss of ours.
        let mut may_be_lost = self.regions.any_in(&pages);
        for part in uncovered.into_iter().rev() {
            for ours in self.programs.gaps(&part) {
                let (was_there, next) = (kernel::has_lock(&ours), ours.end..ours.end + page_size());
                may_be_lost |= !(kernel::unlock(ours) && was_there);
                if !Self::is_all_ours(&self.regions, &self.programs, &next)
                    && kernel::has_lock(&next)
                {
                    self.strays.may_have_grown_past(next.start);
                }
            }
            self.disown(&part);
        }
        self.strays.may_have_moved |= may_be_lost && remaps::any_since(remaps_before);
        // A mapping can move again during a search, so the search is repeated a few times.
        for _ in 0..4 {
            let Self { regions, programs, strays } = self;
            let ours = regions.covered() - programs.covered();
            let found = strays.find(ours, |pages| Self::is_all_ours(regions, programs, pages));
            for stray in &found {
                self.disown(stray);
                self.regions.gaps(stray).into_iter().for_each(|part| _ = kernel::unlock(part));
            }
            if found.is_empty() {
                break;
            }
        }
    }
}
