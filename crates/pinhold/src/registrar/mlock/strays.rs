//! Finding locks of ours that have left their regions.
//!
//! `mremap`, and so `realloc`, takes a lock along when it moves a mapping, and extends it over all
//! that the mapping grows by. So when a region's lock has gone in such a call, or goes on past its
//! end, the mappings are searched for our mark, the on-fault flag.

use std::mem;
use std::ops::Range;
use std::time::Instant;

use super::kernel;
use crate::sys::vma::{self, Vma};

/// A lock past a region's end is mostly the program's own. So after a search that finds nothing,
/// the next one for such a lock waits this many times as long as that search took.
const REST: u32 = 200;
/// How many ends of regions are remembered during that wait.
const MOST_ENDS: usize = 64;

pub(super) struct Strays {
    /// Whether a lock may have moved since the kernel's sum of locked bytes last equalled ours.
    pub(super) may_have_moved: bool,
    /// The ends of regions past which there was a lock.
    ends: Vec<usize>,
    /// Whether the program had locks with our mark before we had any.
    mark_is_shared: bool,
    not_before: Option<Instant>,
}

/// The mappings with our mark, except those kept out of dumps, which hold somebody's secrets.
fn marked() -> impl Iterator<Item = Vma> {
    vma::with_flags(|flags| flags.contains(&"lf") && !flags.contains(&"dd")).into_iter().flatten()
}

impl Default for Strays {
    /// Looks for the mark, and so must run before any region is locked.
    fn default() -> Self {
        let mark_is_shared = kernel::locked_bytes() != Some(0) && marked().next().is_some();
        Self { may_have_moved: false, ends: Vec::new(), mark_is_shared, not_before: None }
    }
}

impl Strays {
    pub(super) fn may_have_grown_past(&mut self, end: usize) {
        if self.ends.len() == MOST_ENDS {
            self.ends.remove(0);
        }
        self.ends.push(end);
    }

    /// The mappings that a lock of ours has strayed to. We know of locks on `ours` bytes.
    pub(super) fn find(
        &mut self,
        ours: usize,
        is_all_ours: impl Fn(&Range<usize>) -> bool,
    ) -> Vec<Range<usize>> {
        let start = Instant::now();
        let is_due = !self.ends.is_empty() && self.not_before.is_none_or(|time| start >= time);
        if !(self.may_have_moved || is_due) || self.mark_is_shared {
            return Vec::new();
        }
        let locked = kernel::locked_bytes().unwrap_or(0);
        // A shortfall means regions that are unmapped and not yet ended, which may hide a stray.
        if locked < ours {
            return Vec::new();
        }
        let (anywhere, ends) = (mem::take(&mut self.may_have_moved), mem::take(&mut self.ends));
        if locked == ours {
            return Vec::new();
        }
        let mut found = Vec::from_iter(marked().filter(|vma| !is_all_ours(&vma.range)));
        // Code or a file has the mark after the program's `mlockall` with `MCL_ONFAULT`.
        let is_mlockall = found.iter().any(|vma| !vma.private_anonymous);
        found.retain(|vma| {
            !is_mlockall && (anywhere || ends.iter().any(|end| vma.range.contains(end)))
        });
        if found.is_empty() {
            self.not_before = Some(start + start.elapsed() * REST);
        } else {
            // A mapping that is growing step by step may have moved on since the search.
            self.may_have_moved = anywhere;
        }
        found.into_iter().map(|vma| vma.range).collect()
    }
}
