//! Finding room for a block: near first, then anywhere, then in what can be taken back.

use std::ops::Range;

use super::format::{Geometry, PAGE, flag};
use super::heap::Shape;
use super::keys::Clearing;
use super::shared::{Client, Patience, unless_busy};
use crate::{ByteSize, Error, ErrorKind, Result};

/// Where a thread's blocks come from while there is room.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Home {
    pub(super) sub_pool: usize,
    /// The sub-pools that are equally near, `sub_pool` included.
    pub(super) near: Range<usize>,
}

impl Home {
    pub(super) fn only(sub_pool: usize) -> Self {
        Self { sub_pool, near: sub_pool..sub_pool + 1 }
    }

    /// The home of a client id that the user names.
    pub(super) fn of_client(geometry: &Geometry, id: u64) -> Self {
        Self::only((id % geometry.sub_pools as u64) as usize)
    }

    /// The sub-pools that are near, starting with `sub_pool`.
    pub(super) fn nearest(&self) -> impl Iterator<Item = usize> + use<> {
        (self.sub_pool..self.near.end).chain(self.near.start..self.sub_pool)
    }
}

/// How often an allocation tries again after finding a free run. Another client may take the run
/// first, or this block may be unable to use it.
const IDLE_ROUNDS: usize = 32;

/// What one allocation has done about eviction so far.
#[derive(Default)]
struct Effort {
    /// The bytes of the oldest entries that were evicted.
    evicted: usize,
    /// How often a run was found that had nothing to evict.
    idle_rounds: usize,
}

impl Client<'_> {
    /// Makes a block that this client owns, and returns its offset.
    #[inline]
    pub(crate) fn allocate(self, shape: Shape, home: &Home) -> Result<usize> {
        if let Some(heap) = unless_busy(self.heap(home.sub_pool, Patience::Brief))?
            && let Some(offset) = heap.take(shape)?
        {
            return Ok(offset);
        }
        self.allocate_anywhere(shape, home)
    }

    #[cold]
    fn allocate_anywhere(self, mut shape: Shape, home: &Home) -> Result<usize> {
        if let Some(Some(offset)) = unless_busy(self.search(shape, home, Patience::Brief))? {
            return Ok(offset);
        }
        shape.thorough = true;
        let mut effort = Effort::default();
        loop {
            if self.reclaim(Patience::Brief).is_ok()
                && let Some(found) = unless_busy(self.search(shape, home, Patience::Brief))?
            {
                if let Some(offset) = found {
                    return Ok(offset);
                }
            } else if let Some(offset) = self.search_patiently(shape, home)? {
                return Ok(offset);
            }
            if !self.geometry.has(flag::EVICT) {
                return Err(self.full(shape));
            }
            if !self.evict_for(shape, &mut effort)? {
                // Another client may have made room that is less than a whole run.
                return self.search(shape, home, Patience::Full)?.ok_or_else(|| self.full(shape));
            }
        }
    }

    /// Searches after a lock was busy: first in what was reclaimed without it, then by waiting.
    fn search_patiently(self, shape: Shape, home: &Home) -> Result<Option<usize>> {
        if let Some(Some(offset)) = unless_busy(self.search(shape, home, Patience::Brief))? {
            return Ok(Some(offset));
        }
        self.reclaim(Patience::Full)?;
        self.search(shape, home, Patience::Full)
    }

    /// Searches near, and then far. This fails if a sub-pool that might have had room was busy.
    fn search(self, shape: Shape, home: &Home, patience: Patience) -> Result<Option<usize>> {
        let (near, all) = (home.near.clone(), 0..self.geometry.sub_pools);
        let far = (near.end..all.end).chain(0..near.start);
        match self.search_in(shape, home.nearest(), near.clone(), patience) {
            Ok(None) if near != all => self.search_in(shape, far, all, patience),
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                self.search_in(shape, far, 0..0, patience)?.map(Some).ok_or(error)
            }
            outcome => outcome,
        }
    }

    /// Tries each of `sub_pools`, and then the borders within `across`.
    fn search_in(
        self,
        shape: Shape,
        sub_pools: impl Iterator<Item = usize>,
        across: Range<usize>,
        patience: Patience,
    ) -> Result<Option<usize>> {
        let mut outcome = Ok(());
        for sub_pool in sub_pools {
            let heap = match self.heap(sub_pool, patience) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    outcome = Err(error);
                    continue;
                }
                heap => heap?,
            };
            let mut found = heap.take(shape)?;
            if found.is_none() && heap.has_garbage() {
                heap.sweep(false)?;
                found = heap.take(shape)?;
            }
            if found.is_some() {
                return Ok(found);
            }
        }
        outcome.and_then(|()| self.take_spanning(shape, across, patience))
    }

    /// Takes back all that nobody uses. It does what it can before it reports a busy lock.
    pub(crate) fn reclaim(self, patience: Patience) -> Result<()> {
        let mut outcome = self.bury_dead(patience);
        let keys = &self.header().writer;
        if keys.retired.get() != 0 || keys.lock.get() != 0 || self.depth() > 0 {
            outcome =
                outcome.and(self.lock_keys(patience).and_then(|writer| writer.collect_garbage()));
        }
        for lane in self.used_lanes() {
            // A busy sub-pool is not reported here, because its sweep below fails too.
            self.clear_shelves(lane, patience)?;
        }
        for sub_pool in 0..self.geometry.sub_pools {
            outcome = outcome.and(self.heap(sub_pool, patience).and_then(|heap| heap.sweep(true)));
        }
        outcome
    }

    /// Evicts some entries if that could help, and says whether to look for room again.
    fn evict_for(self, shape: Shape, effort: &mut Effort) -> Result<bool> {
        let (writer, needed) = (self.lock_keys(Patience::Full)?, shape.run() as usize * PAGE);
        let batch = needed.max(self.geometry.size / 1024);
        // The oldest entries may lie too far apart to make room for this block, and readers may
        // use every entry before the hand comes to it.
        if needed <= self.geometry.size / 16
            && effort.evicted < 4 * batch
            && let bytes @ 1.. = writer.evict_oldest(batch)?
        {
            effort.evicted += bytes;
            return Ok(true);
        }
        Ok(match writer.evict_run(shape.run())? {
            Clearing::Changed => true,
            Clearing::Needless => {
                effort.idle_rounds += 1;
                effort.idle_rounds < IDLE_ROUNDS
            }
            Clearing::Impossible => false,
        })
    }

    fn full(self, shape: Shape) -> Error {
        let quarantine = ", and keeps a dead client's blocks until its devices are done";
        let waiting = self.used_seats().iter().any(|seat| seat.dead_since.get() != 0);
        let message = format!(
            "cannot allocate {}: the arena, of {}, has no free run that long{}. Free blocks, {}, \
             or create a larger arena.",
            ByteSize(shape.len),
            ByteSize(self.geometry.size),
            if waiting { quarantine } else { "" },
            if self.geometry.has(flag::EVICT) { "drop views" } else { "remove keys" },
        );
        Error::new(ErrorKind::Exhausted, message)
    }
}
