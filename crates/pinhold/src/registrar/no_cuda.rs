//! What stands in for device memory without the feature `cuda`, when no registrar has any.

use std::ops::Range;

use crate::Result;

pub(crate) enum NoAllocations {}

impl NoAllocations {
    pub(crate) fn under(_: u32, _: &Range<usize>) -> Result<Self> {
        unreachable!("only `GpuDirect` has limits with a GPU")
    }

    pub(crate) fn bounds(&self) -> Range<usize> {
        match *self {}
    }

    pub(crate) fn are_intact(&self) -> bool {
        match *self {}
    }

    pub(crate) fn are_all_kept_by(&self, _: &Range<usize>) -> bool {
        match *self {}
    }
}
