//! Finding room for a block: near first, then anywhere, then in what can be taken back or evicted.

use std::ops::Range;

use super::format::{Geometry, flag};
use super::heap::Shape;
use super::keys::{Eviction, Purpose, Survey};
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

/// How often an allocation chooses another place after a reader or a writer got there first.
const ATTEMPTS: usize = 256;
/// While a run of this many bytes is free, no key or value goes to another node to save a slab.
const ROOMY: usize = 1 << 20;

impl Client<'_> {
    /// Makes a block that this client owns, and returns its offset.
    #[inline]
    pub(crate) fn allocate(
        self,
        shape: Shape,
        home: &Home,
        purpose: &Purpose<'_>,
    ) -> Result<usize> {
        if purpose.key.is_some()
            && let Some(offset) = self.take_vacated_slot(shape, home)?
        {
            return Ok(offset);
        }
        if let Some(heap) = unless_busy(self.heap(home.sub_pool, Patience::Brief))?
            && let Some(offset) = heap.take(shape)?
        {
            return Ok(offset);
        }
        self.allocate_anywhere(shape, home, purpose)
    }

    /// Takes a slot that a removal has left in another sub-pool, if the alternative is a new slab at
    /// home. That slab's pages may be the room that the same removal made for a value.
    #[inline]
    fn take_vacated_slot(self, shape: Shape, home: &Home) -> Result<Option<usize>> {
        let (keys, has_slot) = (&self.header().writer, |index| self.has_free_slot(index, shape));
        if shape.has_own_extent()
            || has_slot(home.sub_pool)
            || keys.entries.get() >= keys.peak.get()
        {
            return Ok(None);
        }
        let is_tight = !self.may_have_room(Shape::new(ROOMY, 1));
        let far = (0..self.geometry.sub_pools).filter(|_| is_tight);
        let Some(sub_pool) = home.nearest().chain(far).find(|&index| has_slot(index)) else {
            return Ok(None);
        };
        unless_busy(self.heap(sub_pool, Patience::Brief))?.map_or(Ok(None), |heap| heap.take(shape))
    }

    #[cold]
    fn allocate_anywhere(
        self,
        mut shape: Shape,
        home: &Home,
        purpose: &Purpose<'_>,
    ) -> Result<usize> {
        if self.may_have_room(shape)
            && let Some(offset) = self.take_free(shape, home)?
        {
            return Ok(offset);
        }
        shape.thorough = true;
        let found = match self.geometry.has(flag::EVICT) {
            true => self.evict_until_room(shape, home, purpose)?,
            false => self.last_resort(shape, home)?,
        };
        found.ok_or_else(|| self.full(shape))
    }

    /// Makes a block if there is free room in a sub-pool that is not busy.
    pub(crate) fn take_free(self, shape: Shape, home: &Home) -> Result<Option<usize>> {
        unless_busy(self.search(shape, home, Patience::Brief)).map(Option::flatten)
    }

    /// Searches in all that can be taken back. It waits for a busy sub-pool only if no other has
    /// room.
    fn last_resort(self, shape: Shape, home: &Home) -> Result<Option<usize>> {
        let is_reclaimed = self.reclaim_before_refusal(Patience::Brief).is_ok();
        match unless_busy(self.search(shape, home, Patience::Brief))? {
            Some(found) if is_reclaimed || found.is_some() => Ok(found),
            _ => {
                self.reclaim_before_refusal(Patience::Full)?;
                self.search(shape, home, Patience::Full)
            }
        }
    }

    fn evict_until_room(
        self,
        shape: Shape,
        home: &Home,
        purpose: &Purpose<'_>,
    ) -> Result<Option<usize>> {
        let (mut lead, mut has_reclaimed) = (None, false);
        for _ in 0..ATTEMPTS {
            let keys = self.lock_keys(Patience::Full)?;
            self.reclaim_before_eviction(&keys)?;
            let eviction = match unless_busy(self.search(shape, home, Patience::Brief))? {
                Some(None) => keys.evict_for(shape, purpose, lead.take())?,
                Some(found) => return Ok(found),
                None => {
                    // The busy sub-pool may have room. Other writers need not wait for it too.
                    drop(keys);
                    match self.search(shape, home, Patience::Full)? {
                        None => continue,
                        found => return Ok(found),
                    }
                }
            };
            drop(keys);
            let may_find_more = match eviction {
                Eviction::Made(offset) => return Ok(Some(offset)),
                Eviction::Lost => continue,
                // An arena that is full of spared keys would take a lap for every refusal.
                Eviction::NoPlace => purpose.spared.is_none(),
                // What is taken back below may be room for the key.
                Eviction::Pointless => purpose.spared.is_none() && !has_reclaimed,
            };
            if let Some(offset) = self.last_resort(shape, home)? {
                return Ok(Some(offset));
            }
            has_reclaimed = true;
            let lap = || Survey::new(self.segment, shape, &self.protected(), None).lap();
            lead = may_find_more.then(lap).flatten();
            if lead.is_none() {
                break;
            }
        }
        // Another client may have made room that is less than a whole place.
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

    fn full(self, shape: Shape) -> Error {
        let quarantine = ", and keeps a dead client's blocks until its devices are done";
        let message = format!(
            "cannot allocate {}: the arena, of {}, has no free run that long{}. Free blocks, {}, \
             or create a larger arena.",
            ByteSize(shape.len),
            ByteSize(self.geometry.size),
            if self.has_quarantine() { quarantine } else { "" },
            if self.geometry.has(flag::EVICT) { "drop views" } else { "remove keys" },
        );
        Error::new(ErrorKind::Exhausted, message)
    }
}
