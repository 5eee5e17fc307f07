//! The allocations under a range of device memory. Nothing reports their end, but the driver never
//! repeats a buffer id, so asking for it again shows whether an address still has the same memory.

use std::io;
use std::ops::Range;

use super::driver::{self, Driver, PointerFacts};
use super::gpus::PrimaryContext;
use crate::{Error, ErrorKind, Result};

pub(super) struct Allocation {
    pub(super) range: Range<usize>,
    pub(super) ordinal: u32,
    id: u64,
}

/// In order, with no gaps. There are several where the program maps segments side by side.
pub(crate) struct Allocations {
    driver: &'static Driver,
    pub(super) each: Box<[Allocation]>,
}

impl Allocations {
    /// Those that `range` touches. The GPU with that ordinal has a context already.
    pub(crate) fn under(ordinal: u32, range: &Range<usize>) -> Result<Self> {
        Self::find(&PrimaryContext::retain(ordinal)?, range).map_err(|error| {
            let is_input = error.kind() == io::ErrorKind::InvalidInput;
            let kind = if is_input { ErrorKind::InvalidInput } else { ErrorKind::Registrar };
            let (len, start) = (range.len(), range.start);
            Error::new(kind, format!("cannot register {len} bytes at {start:#x}: {error}."))
        })
    }

    pub(super) fn find(context: &PrimaryContext, range: &Range<usize>) -> io::Result<Self> {
        let (mut each, mut next) = (Vec::new(), range.start);
        while next < range.end {
            let facts = context.enter(|driver| driver.facts(next))?;
            check(&facts, next)?;
            let (mut start, mut len) = (0, 0);
            // The facts have the range of a whole reservation, and this call that of one segment.
            // SAFETY: the call writes two words, and does not read the address.
            context.enter(|it| unsafe { (it.address_range)(&mut start, &mut len, next) }.ok())?;
            if !(start..start + len).contains(&next) {
                return Err(io::Error::other("the driver gave a range that lacks the address"));
            }
            next = start + len;
            each.push(Allocation { range: start..next, ordinal: facts.ordinal, id: facts.id });
        }
        Ok(Self { driver: context.driver, each: each.into() })
    }

    /// All their bytes.
    pub(crate) fn bounds(&self) -> Range<usize> {
        self.each[0].range.start..self.each[self.each.len() - 1].range.end
    }

    /// Whether none of them has been freed or unmapped. It asks the driver once for each.
    pub(crate) fn are_intact(&self) -> bool {
        self.each.iter().all(|it| self.driver.buffer_id(it.range.start) == Ok(it.id))
    }

    /// Whether `range` has a byte of each. A caller keeps only those allocations from being freed,
    /// and a free can end the whole of a region.
    pub(crate) fn are_all_kept_by(&self, range: &Range<usize>) -> bool {
        range.start < self.each[0].range.end
            && self.each[self.each.len() - 1].range.start < range.end
    }
}

fn check(facts: &PointerFacts, address: usize) -> io::Result<()> {
    let why = if facts.is_managed != 0 {
        "it is managed memory, which no card can reach. Allocate it with cudaMalloc".into()
    } else if facts.memory_type != driver::MEMORY_DEVICE || facts.id == 0 {
        format!(
            "{address:#x} is not in a GPU's memory. Check the pointer and the length, and give \
             host memory to a domain on verbs itself"
        )
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::InvalidInput, why))
}
