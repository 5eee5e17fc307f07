//! The registrar that needs no device.

mod counts;
mod kernel;
mod strays;

use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Mutex;

use super::failure::zero_limit_as_no_room;
use super::{Access, Limits, Registrar};
use crate::memory::remaps;
use crate::runtime::fork::{Generation, PerProcess};
use crate::sys::sync::lock;
use crate::sys::{map, page_size, page_span};
use counts::Counts;
use strays::Strays;

/// The kernel keeps one lock bit for a page, so all registrars must count together. A forked
/// child inherits no locks, and so starts with no counts.
static LOCKS: PerProcess<Mutex<Locks>> = PerProcess::new();

#[derive(Default)]
struct Locks {
    regions: Counts,
    /// The pages of those that the program had locked itself, each counted once.
    programs: Counts,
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
    /// [`remaps::count`] at that time.
    remaps: u64,
}

impl Mlock {
    /// The registrar.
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
        // Once they are counted no other thread unlocks the pages, so the slow call needs no mutex.
        let to_lock = lock(LOCKS.get()).begin(&pages);
        if let Err(error) = to_lock.iter().try_for_each(kernel::lock) {
            // A failed call may have locked a part.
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
        self.strays.prepare();
        let unsure = [self.regions.gaps(pages), self.disown(pages)].concat();
        for part in unsure.into_iter().flat_map(kernel::locked_parts) {
            self.programs.add(part);
        }
        self.regions.add(pages.clone());
        self.programs.gaps(pages)
    }

    /// Stops taking the locks on `pages` for the program's, and returns where there were any.
    fn disown(&mut self, pages: &Range<usize>) -> Vec<Range<usize>> {
        let parts = self.programs.runs(pages);
        parts.iter().for_each(|part| self.programs.remove(part.clone(), drop));
        parts
    }

    fn is_all_ours(regions: &Counts, programs: &Counts, pages: &Range<usize>) -> bool {
        regions.gaps(pages).is_empty() && programs.runs(pages).is_empty()
    }

    /// It unlocks with the mutex held, or it could undo the lock of a region that came in between.
    fn end(&mut self, pages: Range<usize>, remaps_before: u64) {
        let mut uncovered = Vec::new();
        self.regions.remove(pages.clone(), |part| uncovered.push(part));
        // Where another region goes on, the lock may be a new one.
        let mut may_be_lost = !self.regions.runs(&pages).is_empty();
        for part in uncovered {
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
