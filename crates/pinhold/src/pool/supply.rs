//! Finding a buffer when the thread's stack has none, from the cheapest way to the dearest: the
//! depot, a new slab, other threads' stacks, others' idle regions, a temporary registration.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use self::SearchScope::{Everywhere, Far, Near};
use super::books::LockedBooks;
use super::grow::MayReclaim;
use super::lease::Lease;
use super::stock::{SizeClass, Stock};
use super::turns::Admission;
use super::wait::{Remedy, Shortage};
use crate::domain::{Arrival, Hunger, Need};
use crate::memory::per_thread::Current;
use crate::runtime::callback::Hush;
use crate::{ByteSize, Error, ErrorKind, Result};

/// Only a buffer of the class helps, so other requests need not stand back.
const ANOTHER_BUFFER: Remedy = Remedy::Room(Hunger::None);

const BEHIND: Shortage = Shortage {
    error: Error::fixed(&(
        ErrorKind::Exhausted,
        "the pool is short of memory, and earlier requests are waiting for it. Wait too, with \
         `get_timeout` or `get_async`, or give this pool a reserve.",
    )),
    remedy: Remedy::Turn,
};

/// No caller sees this shortage, because the search goes on to a temporary buffer.
const CROWDED: Shortage = Shortage {
    error: Error::fixed(&(
        ErrorKind::Exhausted,
        "other default budgets keep all that may be kept.",
    )),
    remedy: Remedy::Room(Hunger::Budget),
};

const NONE_FREE: Error = Error::fixed(&(
    ErrorKind::WouldBlock,
    "no registered buffer of that size is free right now. Use `get`, which can register more, or \
     preallocate.",
));

const KEPT_FOR_WAITERS: Error = Error::fixed(&(
    ErrorKind::WouldBlock,
    "the free buffers of that size are kept for earlier requests that are waiting. Wait too, with \
     `get_timeout` or `get_async`, or give this pool a reserve.",
));

/// How often a request starts again because slabs were given up during its search.
const ROUNDS: usize = 32;

/// Where to look for a free buffer.
#[derive(Clone, Copy, PartialEq)]
enum SearchScope {
    /// The thread's stack and its node's depot.
    Near,
    /// Also all other depots, and other threads' stacks if those seem to have a buffer.
    Far,
    /// Also a batch that another thread is moving at this moment.
    Everywhere,
}

impl Stock {
    /// Counts a request that ends without a buffer.
    pub(super) fn fail(&self, len: usize, error: Error) -> Error {
        self.classes[self.class_of(len)].failures.fetch_add(1, Relaxed);
        error
    }

    #[cold]
    #[inline(never)]
    pub(super) fn get_slow(&self, len: usize) -> Result<Lease> {
        self.supply(len, Arrival::LAST).map_err(|shortage| self.fail(len, shortage.error))
    }

    #[cold]
    #[inline(never)]
    pub(super) fn try_get_slow(&self, len: usize) -> Result<Lease> {
        self.device().check_process()?;
        let class = self.class_of(len);
        let found = match self.take(class, Arrival::LAST, Near) {
            Ok(None) if self.seems_free(class) => self.take(class, Arrival::LAST, Far),
            found => found,
        };
        match found {
            Ok(Some(lease)) => Ok(lease),
            Err(Shortage { error, remedy: Remedy::None }) => Err(self.fail(len, error)),
            Err(_) if self.seems_free(class) => Err(self.fail(len, KEPT_FOR_WAITERS)),
            _ => Err(self.fail(len, NONE_FREE)),
        }
    }

    /// Tries once to get a buffer, for a request with that place in the queue.
    pub(super) fn supply(&self, len: usize, arrival: Arrival) -> Result<Lease, Shortage> {
        self.device().check_caller()?;
        self.device().run_deferred();
        let class = self.class_of(len);
        if self.classes[class].size == 0 {
            return self.oversize(len, arrival);
        }
        let mut round = 0;
        loop {
            // Relaxed: the count changes under the pool's lock, which a failing search takes.
            let removals = self.totals.removals.load(Relaxed);
            round += 1;
            match self.search(class, len, arrival) {
                // Free buffers that the search missed have become room that it has not tried.
                Err(Shortage { remedy: Remedy::Room(_), .. })
                    if round < ROUNDS && self.totals.removals.load(Relaxed) != removals => {}
                result => return result,
            }
        }
    }

    fn search(&self, class: usize, len: usize, arrival: Arrival) -> Result<Lease, Shortage> {
        if let Some(lease) = self.take(class, arrival, Near)? {
            return Ok(lease);
        }
        // Adding begins with another look at the depot, where this puts what it finds.
        self.gather(class);
        let shortage = match self.add(class, arrival, MayReclaim::No) {
            Ok(lease) => return Ok(lease),
            Err(shortage) => shortage,
        };
        if let Some(lease) = self.take(class, arrival, Far)? {
            return Ok(lease);
        }
        let at_limit = self.is_at_limit(class) || !self.make_room_to_keep(class)?;
        let result = match shortage.error.kind() {
            ErrorKind::Exhausted if !at_limit => self.add(class, arrival, MayReclaim::Yes),
            _ => Err(shortage),
        };
        // Whole pages for the request may fit where a buffer of the class does not.
        let smaller = self.classes[class].size - len >= crate::sys::page_size();
        let result = result.or_else(|shortage| match shortage.error.kind() {
            ErrorKind::Exhausted if self.settings.temporary && (at_limit || smaller) => {
                self.register(class, len, arrival, |_| self.add_temporary(class, len))
            }
            _ => Err(shortage),
        });
        result.or_else(|shortage| self.take(class, arrival, Everywhere)?.ok_or(shortage))
    }

    fn oversize(&self, len: usize, arrival: Arrival) -> Result<Lease, Shortage> {
        let class = self.classes.len() - 1;
        let why = if len > isize::MAX as usize / 2 {
            "no address space is that large. Check the length.".into()
        } else if !self.settings.temporary {
            let largest = ByteSize(self.classes[class - 1].size);
            format!("the largest class is {largest}. Add a class, or allow temporary buffers.")
        } else if self.device().budget.queue().has_earlier_in(self.wait_list(class), arrival) {
            return Err(BEHIND);
        } else {
            Current::refresh();
            return self.register(class, len, arrival, |_| self.add_temporary(class, len));
        };
        Err(Error::invalid(format!("cannot get a buffer of {}: {why}", ByteSize(len))).into())
    }

    fn take(
        &self,
        class: usize,
        arrival: Arrival,
        scope: SearchScope,
    ) -> Result<Option<Lease>, Shortage> {
        if scope == Near
            && let Ok(found) = self.take_unlocked(class)
        {
            return Ok(found);
        }
        let mut locked = self.books();
        let near = self.near_bin(class);
        match self.admission(class, arrival) {
            Admission::Any => {}
            Admission::Backfill(waiter) => {
                for bin in [near].into_iter().chain(self.bins_of(class)) {
                    if let Some(id) = locked.backfill(bin, waiter)? {
                        return Ok(Some(self.lease(id, bin)));
                    }
                }
                return Err(BEHIND);
            }
            Admission::None => return Err(BEHIND),
        }
        let far = self.bins_of(class).filter(|&bin| scope != Near && !ptr::eq(bin, near));
        let take = |locked: &mut LockedBooks<'_>| {
            let mut from = |bin| Some(locked.take(bin).transpose()?.map(|id| self.lease(id, bin)));
            from(near).or_else(|| far.clone().find_map(from)).transpose()
        };
        let found = take(&mut locked)?;
        let may_be_in_stacks = || match scope {
            Near => false,
            Far => self.seems_free(class),
            Everywhere => self.classes[class].total.load(Relaxed) > 0,
        };
        if found.is_some() || !may_be_in_stacks() {
            return Ok(found);
        }
        locked.close_gates();
        Ok(take(&mut locked)?)
    }

    fn is_at_limit(&self, class: usize) -> bool {
        self.classes[class].total.load(Relaxed) >= self.classes[class].limit
    }

    /// How much more this pool may keep pinned while idle. The budget limits that only if the pool
    /// can fall back on temporary buffers, and neither keeps its keys nor has unused reserve.
    fn room_to_keep(&self) -> usize {
        let is_told = self.settings.keep_keys || self.account.unused_reserve() > 0;
        let is_free = self.settings.temporary && !is_told;
        if is_free { self.device().budget.room_to_keep() } else { usize::MAX }
    }

    /// Whether a slab of the class may be kept, after giving up idle regions if that helps.
    fn make_room_to_keep(&self, class: usize) -> Result<bool> {
        let (cost, budget) = (self.cost_of(self.classes[class].size)?, &self.device().budget);
        let short = || cost.saturating_sub(self.room_to_keep());
        if (1..=budget.pinned()).contains(&short()) {
            budget.reclaim(|| Need { bytes: short(), domain: None, account: &self.account });
        }
        Ok(short() == 0)
    }

    /// Takes a buffer from a new slab, or from a slab that another thread has just added.
    fn add(&self, class: usize, arrival: Arrival, reclaim: MayReclaim) -> Result<Lease, Shortage> {
        let state = &self.classes[class];
        let _hush = Hush::new();
        let growing = state.growing.take(self.device().budget.patience());
        let _growing = growing.ok_or_else(|| self.device().stuck())?;
        if let Some(lease) = self.take(class, arrival, Near)? {
            return Ok(lease);
        }
        if !self.is_at_limit(class) {
            let room = self.room_to_keep();
            if reclaim == MayReclaim::No && room < self.cost_of(state.size)? {
                return Err(CROWDED);
            }
            let grow = |most: usize| self.grow(class, most.min(room), reclaim);
            return self.register(class, state.size, arrival, grow);
        }
        let message = format!(
            "all {} buffers of the {} class are in use. Free one, wait, raise the class's count or \
             allow temporary buffers.",
            state.limit,
            ByteSize(state.size)
        );
        Err(Shortage { error: Error::new(ErrorKind::Exhausted, message), remedy: ANOTHER_BUFFER })
    }

    /// If the request may register `least` bytes, calls `make` with the most that it may register.
    fn register(
        &self,
        class: usize,
        least: usize,
        arrival: Arrival,
        make: impl FnOnce(usize) -> Result<Lease>,
    ) -> Result<Lease, Shortage> {
        let (device, budget, account) = (self.device(), &self.device().budget, &self.account);
        device.check_len(least)?;
        let cost = self.cost_of(least.max(1))?;
        let class_has_some = self.classes[class].total.load(Relaxed) > 0;
        let own_buffers = if class_has_some { ANOTHER_BUFFER } else { Remedy::None };
        let kept = |class: &SizeClass| class.total.load(Relaxed) * class.size;
        let kept = self.classes.iter().filter(|_| self.settings.keep_keys).map(kept).sum();
        if cost > account.ceiling().saturating_sub(kept) {
            return Err(Shortage { error: budget.refusal("pin", cost), remedy: own_buffers });
        }
        let allowed = self.allowance(cost, arrival).ok_or(BEHIND)?;
        let (refunds, failures) = (budget.refunds(), device.failures());
        make(allowed).map_err(|error| {
            let is_full = device.regions() >= device.limits.max_regions() && cost <= account.room();
            // If the registrar refuses while nothing is pinned, no free is to come.
            let was_empty = budget.pinned() == 0 && budget.refunds() == refunds;
            let is_final = was_empty && device.failures() != failures;
            let remedy = match error.kind() {
                ErrorKind::Exhausted if is_full => Remedy::Room(Hunger::Domain(self.domain.id)),
                ErrorKind::Exhausted if !is_final => Remedy::Room(Hunger::Budget),
                ErrorKind::WrongThread => own_buffers,
                _ => Remedy::None,
            };
            Shortage { error, remedy }
        })
    }
}
