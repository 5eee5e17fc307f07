//! Misses, and the registrations that are under way for them. A *flight* counts against the limits,
//! and other misses that it will serve wait for it (single flight).

use std::ops::Range;

use crate::Access;
use crate::memory::overlap;
use crate::sys::page_span;

pub(super) fn pages(range: &Range<usize>) -> Range<usize> {
    page_span(range.start, range.len())
}

pub(super) struct Miss {
    pub(super) start: *const u8,
    pub(super) asked: Range<usize>,
    /// The smallest entry for the request: its whole pages, unless a peer is to have access, the
    /// rest of them would be in the program's way, or they are a GPU's.
    pub(super) least: Range<usize>,
    pub(super) access: Access,
}

/// What a miss tries to register. If more than the least fails, it falls back on that.
pub(super) enum Width {
    Least,
    /// A guess at what later requests will need.
    Wide(Range<usize>),
    /// All of a tracked block, or as much of it as a region can have.
    Whole(Range<usize>),
}

pub(super) struct Flight {
    pub(super) serial: u64,
    range: Range<usize>,
    /// The part of the range that was needed. Nobody waits for the rest, which is only a guess.
    least: Range<usize>,
    access: Access,
    /// It will serve only requests for its very range.
    is_exact: bool,
    /// The bytes that it has booked against the limits, once it has booked any.
    pub(super) cost: Option<usize>,
    /// The range was invalidated meanwhile, so the result must not be kept.
    pub(super) spoiled: bool,
}

impl Flight {
    pub(super) fn new(serial: u64, miss: &Miss, width: &Width) -> Self {
        let (range, least) = match width {
            Width::Least => (miss.least.clone(), miss.least.clone()),
            Width::Wide(wide) => (wide.clone(), miss.least.clone()),
            // Otherwise each thread that misses in the block would register all of it.
            Width::Whole(whole) => (whole.clone(), whole.clone()),
        };
        let is_exact = miss.access.is_remote() && !matches!(width, Width::Whole(_));
        Self { serial, range, least, access: miss.access, is_exact, cost: None, spoiled: false }
    }

    pub(super) fn spoil_if_in(&mut self, range: &Range<usize>) {
        self.spoiled |= overlap(&self.range, range);
    }

    /// Whether the flight will serve `miss`, or takes pages that the registrar gives only once.
    pub(super) fn holds_up(&self, miss: &Miss, allows_overlap: bool) -> bool {
        let covers = self.least.start <= miss.asked.start && miss.asked.end <= self.least.end;
        let will_serve = match self.access.is_remote() {
            true => {
                self.access == miss.access && covers && (!self.is_exact || self.range == miss.asked)
            }
            false => self.access.can_stand_in_for(miss.access) && covers,
        };
        will_serve || !allows_overlap && overlap(&pages(&self.range), &pages(&miss.asked))
    }
}
