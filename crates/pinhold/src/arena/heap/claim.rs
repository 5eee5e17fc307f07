//! Reaching the record of a block that the caller does not own, as a claim must.

use super::keep::slab_line;
use super::spot::Spot;
use crate::Result;
use crate::arena::format::Word;
use crate::arena::shared::{Client, Patience, unless_busy};

impl<'a> Client<'a> {
    /// Runs `work` on the spot at `offset`, whose record is a real one until `work` returns. This
    /// waits for a stopped client only if `protect` finds every hazard taken.
    pub(crate) fn with_true_spot<T>(
        self,
        offset: usize,
        protect: impl FnOnce(u64) -> Result<&'a Word>,
        work: impl FnOnce(Option<Spot<'a>>) -> Result<T>,
    ) -> Result<T> {
        let (segment, sub_pool) = (self.segment, self.geometry.sub_pool_at(offset));
        let Some((spot, first)) = segment.spot(offset).and_then(|it| Some((it, it.slab?))) else {
            // A record in the table of pages never becomes user data. A slab that has appeared
            // since the first look cannot have the block that the caller seeks.
            return work(segment.spot(offset).filter(|spot| spot.slab.is_none()));
        };
        let _locked = match unless_busy(self.heap(sub_pool, Patience::Brief))? {
            Some(heap) => heap,
            None => match protect(slab_line(first)) {
                Ok(hazard) => return self.with_slab_kept(spot, hazard, work),
                Err(_) => self.heap(sub_pool, Patience::Full)?,
            },
        };
        work(segment.spot(offset))
    }
}
