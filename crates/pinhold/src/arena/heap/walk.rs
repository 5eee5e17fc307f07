//! Walking a sub-pool's extents while its lock is released now and then.
//!
//! Under the lock, a page has a state exactly if it starts an extent. So a walk whose next extent
//! was merged away during a pause goes on at the next page that has a state.

use super::chain::Extent;
use super::locked::Heap;
use crate::Result;
use crate::arena::format::BlockState;
use crate::arena::shared::Locked;

/// One step reads the descriptions of at most this many pages.
pub(super) const PAGES_PER_STEP: u32 = 512;

impl Locked for Heap<'_> {
    fn is_awaited(&self) -> bool {
        self.guard.is_awaited()
    }
}

pub(crate) enum Stride {
    Extent(Extent),
    /// Pages were passed that lie inside an extent which changed during a pause. This many free
    /// ones end where the walk now is.
    Passed {
        free: u32,
    },
}

impl Stride {
    /// About how many records it takes to read what the step found.
    pub(crate) fn records(&self) -> usize {
        match self {
            Self::Extent(extent) if extent.state.is_block() => 1,
            _ => 64,
        }
    }
}

/// A place in one sub-pool. It only advances, so a walk ends, and meets no page twice.
#[derive(Default)]
pub(crate) struct Walk {
    /// The next page to read, or 0 at the start.
    at: u32,
    /// The pages before this one are accounted for.
    covered: u32,
    last: Option<Extent>,
}

impl Walk {
    /// The page at which the walk is.
    pub(super) fn at(&self) -> u32 {
        self.at
    }

    /// The extent that was found last, if one of its length still starts at its page.
    pub(super) fn last(&self, heap: &Heap<'_>) -> Option<Extent> {
        self.last.filter(|last| {
            let page = &heap.client.pages()[last.first as usize];
            page.record.state() != BlockState::BLANK && page.pages.get() == last.pages
        })
    }

    pub(crate) fn next(&mut self, heap: &Heap<'_>) -> Result<Option<Stride>> {
        if self.at == 0 {
            (self.at, self.covered) = (heap.span.start, heap.span.start);
        }
        let (first, end) = (self.at, heap.span.end);
        let has_state =
            |&page: &u32| heap.client.pages()[page as usize].record.state() != BlockState::BLANK;
        // An extent must start where a present one ends. If that page is blank, it is damaged.
        let must_start =
            || first == heap.span.start || self.last(heap).is_some_and(|last| last.end() == first);
        if first < end && !has_state(&first) && !must_start() {
            let limit = first + PAGES_PER_STEP.min(end - first);
            self.at = (first..limit).find(has_state).unwrap_or(limit);
            return Ok(Some(Stride::Passed { free: 0 }));
        }
        if self.covered < first {
            let free = heap.free_before(first).map_or(0, |start| first - start.max(self.covered));
            self.covered = first;
            return Ok(Some(Stride::Passed { free }));
        }
        if first == end {
            return Ok(None);
        }
        let page = heap.page(first)?;
        let extent = Extent { first, pages: heap.length(first, page)?, state: page.record.state() };
        (self.at, self.covered, self.last) = (extent.end(), extent.end(), Some(extent));
        Ok(Some(Stride::Extent(extent)))
    }
}
