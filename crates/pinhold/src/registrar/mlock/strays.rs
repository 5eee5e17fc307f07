//! Finding locks of ours that have left their regions.
//!
//! `mremap`, and so `realloc`, takes a lock along when it moves a mapping, and extends it over all
//! that the mapping grows by. Nothing says where it went. So when a region's lock is not as it was
//! left, and more is locked than is counted, the mappings are searched for our mark.

use std::ops::Range;
use std::time::Instant;

use super::counts::Counts;
use super::kernel;
use crate::sys::vma;

/// After a search that leaves the sums apart, as the program's own locks do, the next waits this
/// many times as long as it took.
const REST: u32 = 200;

#[derive(Default)]
pub(super) struct Strays {
    /// Whether a lock may have strayed since the sums last agreed.
    pub(super) are_possible: bool,
    /// Whether the program had locks with our mark before we had any. `None` until the first.
    mark_is_shared: Option<bool>,
    not_before: Option<Instant>,
}

/// The mappings that have our mark. Those that are kept out of dumps hold somebody's secrets.
fn marked() -> impl Iterator<Item = vma::Vma> {
    vma::with_flags(|flags| flags.contains(&"lf") && !flags.contains(&"dd")).into_iter().flatten()
}

impl Strays {
    /// Call it before anything is locked.
    pub(super) fn prepare(&mut self) {
        let is_shared = || kernel::locked_bytes() != Some(0) && marked().next().is_some();
        self.mark_is_shared.get_or_insert_with(is_shared);
    }

    /// The mappings with our mark, if some part of them is not `counted`.
    pub(super) fn find(&mut self, counted: &Counts) -> Vec<Range<usize>> {
        let start = Instant::now();
        let is_resting = self.not_before.is_some_and(|time| start < time);
        if !self.are_possible || self.mark_is_shared == Some(true) || is_resting {
            return Vec::new();
        }
        // Less than is counted means regions that are gone and not yet ended, which may hide one.
        let locked = kernel::locked_bytes().unwrap_or(0);
        self.are_possible = locked != counted.covered();
        if locked <= counted.covered() {
            return Vec::new();
        }
        let marked = Vec::from_iter(marked());
        let uncounted = || marked.iter().filter(|vma| !counted.gaps(&vma.range).is_empty());
        // Code or a file has the mark after the program's `mlockall` with `MCL_ONFAULT`.
        if uncounted().next().is_none() || uncounted().any(|vma| !vma.private_anonymous) {
            (self.are_possible, self.not_before) = (false, Some(start + start.elapsed() * REST));
            return Vec::new();
        }
        marked.into_iter().map(|vma| vma.range).collect()
    }
}
