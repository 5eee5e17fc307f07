//! Finding a buffer when the thread's stack has none, from the cheapest way to the dearest: the
//! depot, a new slab, other threads' stacks, others' idle regions, a temporary registration.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::books::Locked;
use super::slabs::Effort;
use super::stock::{Lease, Stock};
use crate::domain::{Arrival, Need};
use crate::memory::per_thread::Current;
use crate::runtime::callback::Hush;
use crate::{ByteSize, Error, ErrorKind, Result};

/// Why there is no buffer, and what a waiter would wait for.
pub(super) struct Refusal {
    pub(super) error: Error,
    pub(super) remedy: Remedy,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Remedy {
    /// Waiting cannot help.
    None,
    /// Earlier waiters come first.
    Turn,
    /// A buffer of the class has to come back.
    Buffer,
    /// That, or the end of any region of this domain.
    Region,
    /// That, or anything else that frees some of the budget.
    Budget,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, remedy: Remedy::None }
    }
}

const BEHIND: Refusal = Refusal {
    error: Error::fixed(&(
        ErrorKind::Exhausted,
        "the pool is short of memory, and earlier requests are waiting for it. Wait too, with \
         `get_timeout` or `get_async`, or give this pool a reserve.",
    )),
    remedy: Remedy::Turn,
};

/// The search goes on to a temporary buffer, so no caller sees it.
const CROWDED: Refusal = Refusal {
    error: Error::fixed(&(
        ErrorKind::Exhausted,
        "other default budgets keep all that may be kept.",
    )),
    remedy: Remedy::Budget,
};

const NONE_FREE: Error = Error::fixed(&(
    ErrorKind::WouldBlock,
    "no registered buffer of that size is free right now. Use `get`, which can register more, or \
     preallocate.",
));

/// How often a request starts again because slabs were given up while it looked.
const ROUNDS: usize = 32;

/// How far to look for a free buffer.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// The thread's stack and its node's depot.
    Near,
    /// All depots too, and other threads' stacks if they seem to have one.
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
        self.supply(len, Arrival::LAST).map_err(|refusal| self.fail(len, refusal.error))
    }

    #[cold]
    #[inline(never)]
    pub(super) fn try_get_slow(&self, len: usize) -> Result<Lease> {
        self.device().check_process()?;
        let class = self.class_of(len);
        let found = match self.take(class, Arrival::LAST, Reach::Near) {
            Ok(None) if self.seems_free(class) => self.take(class, Arrival::LAST, Reach::Far),
            found => found,
        };
        match found {
            Ok(Some(lease)) => Ok(lease),
            Err(Refusal { error, remedy: Remedy::None }) => Err(self.fail(len, error)),
            _ => Err(self.fail(len, NONE_FREE)),
        }
    }

    pub(super) fn seems_free(&self, class: usize) -> bool {
        // A batch may leave a stack for a depot between the first two looks.
        self.in_depots(class) > 0 || self.in_stacks(class) > 0 || self.in_depots(class) > 0
    }

    /// One try at getting a buffer, for the request that has `ticket`.
    pub(super) fn supply(&self, len: usize, ticket: Arrival) -> Result<Lease, Refusal> {
        self.device().check_caller()?;
        self.device().run_deferred();
        let class = self.class_of(len);
        if self.classes[class].size == 0 {
            return self.oversize(len, ticket);
        }
        let mut round = 0;
        loop {
            // Relaxed: the search takes the lock that it changes under.
            let removals = self.slabs.removals.load(Relaxed);
            round += 1;
            match self.search(class, len, ticket) {
                // The free buffers that it missed have turned into room that it has not tried.
                Err(Refusal {
                    remedy: Remedy::Buffer | Remedy::Region | Remedy::Budget, ..
                }) if round < ROUNDS && self.slabs.removals.load(Relaxed) != removals => {}
                result => return result,
            }
        }
    }

    fn search(&self, class: usize, len: usize, ticket: Arrival) -> Result<Lease, Refusal> {
        if let Some(lease) = self.take(class, ticket, Reach::Near)? {
            return Ok(lease);
        }
        let refusal = match self.add(class, ticket, Effort::Gentle) {
            Ok(lease) => return Ok(lease),
            Err(refusal) => refusal,
        };
        if let Some(lease) = self.take(class, ticket, Reach::Far)? {
            return Ok(lease);
        }
        let at_limit = self.is_at_limit(class) || !self.make_room_to_keep(class)?;
        let result = match refusal.error.kind() {
            ErrorKind::Exhausted if !at_limit => self.add(class, ticket, Effort::Reclaim),
            _ => Err(refusal),
        };
        // Whole pages for the request may fit where a buffer of the class does not.
        let smaller = self.classes[class].size - len >= crate::sys::page_size();
        let result = result.or_else(|refusal| match refusal.error.kind() {
            ErrorKind::Exhausted if self.settings.temporary && (at_limit || smaller) => {
                self.register(class, len, ticket, |_| self.temporary(class, len))
            }
            _ => Err(refusal),
        });
        result.or_else(|refusal| self.take(class, ticket, Reach::Everywhere)?.ok_or(refusal))
    }

    fn oversize(&self, len: usize, ticket: Arrival) -> Result<Lease, Refusal> {
        let class = self.classes.len() - 1;
        let why = if len > isize::MAX as usize / 2 {
            "no address space is that large. Check the length.".into()
        } else if !self.settings.temporary {
            let largest = ByteSize(self.classes[class - 1].size);
            format!("the largest class is {largest}. Add a class, or allow temporary buffers.")
        } else if self.device().budget.queue().has_earlier_in(self.lane(class), ticket) {
            return Err(BEHIND);
        } else {
            Current::refresh();
            return self.register(class, len, ticket, |_| self.temporary(class, len));
        };
        Err(Error::invalid(format!("cannot get a buffer of {}: {why}", ByteSize(len))).into())
    }

    fn take(&self, class: usize, ticket: Arrival, reach: Reach) -> Result<Option<Lease>, Refusal> {
        if reach == Reach::Near
            && let Ok(found) = self.take_unlocked(class)
        {
            return Ok(found);
        }
        let mut locked = self.books();
        if self.must_stand_back(class, ticket) {
            return Err(BEHIND);
        }
        let near = self.near_bin(class);
        let far = self.bins_of(class).filter(|&bin| reach != Reach::Near && !ptr::eq(bin, near));
        let take = |locked: &mut Locked<'_>| {
            let mut bins = [near].into_iter().chain(far.clone());
            bins.find_map(|bin| locked.take(bin).transpose()).transpose()
        };
        let mut found = take(&mut locked)?;
        let may_be_in_stacks = match reach {
            Reach::Near => false,
            Reach::Far => found.is_none() && self.seems_free(class),
            Reach::Everywhere => self.classes[class].total.load(Relaxed) > 0,
        };
        if found.is_none() && may_be_in_stacks {
            locked.close();
            found = take(&mut locked)?;
        }
        Ok(found)
    }

    fn is_at_limit(&self, class: usize) -> bool {
        self.classes[class].total.load(Relaxed) >= self.classes[class].limit
    }

    /// As [`Budget::room_to_keep`](crate::Budget), for a pool that could serve a request without
    /// keeping a slab, and has not been told to keep some.
    fn room_to_keep(&self) -> usize {
        let is_told = self.settings.keep_keys || self.account.unused_reserve() > 0;
        let is_free = self.settings.temporary && !is_told;
        if is_free { self.device().budget.room_to_keep() } else { usize::MAX }
    }

    /// Gives up this budget's idle regions until a slab of the class may be kept, if that helps.
    fn make_room_to_keep(&self, class: usize) -> Result<bool> {
        let (cost, budget) = (self.cost(self.classes[class].size)?, &self.device().budget);
        let short = || cost.saturating_sub(self.room_to_keep());
        if (1..=budget.pinned()).contains(&short()) {
            budget.reclaim(|| Need { bytes: short(), domain: None, account: &self.account });
        }
        Ok(short() == 0)
    }

    /// A buffer from a new slab, or from the one that another thread has just added.
    fn add(&self, class: usize, ticket: Arrival, effort: Effort) -> Result<Lease, Refusal> {
        let state = &self.classes[class];
        let _hush = Hush::new();
        let growing = state.growing.take(self.device().budget.patience());
        let _growing = growing.ok_or_else(|| self.device().stuck())?;
        if let Some(lease) = self.take(class, ticket, Reach::Near)? {
            return Ok(lease);
        }
        if !self.is_at_limit(class) {
            let room = self.room_to_keep();
            if effort == Effort::Gentle && room < self.cost(state.size)? {
                return Err(CROWDED);
            }
            let grow = |most: usize| self.grow(class, most.min(room), effort);
            return self.register(class, state.size, ticket, grow);
        }
        let message = format!(
            "all {} buffers of the {} class are in use. Free one, wait, raise the class's count or \
             allow temporary buffers.",
            state.limit,
            ByteSize(state.size)
        );
        Err(Refusal { error: Error::new(ErrorKind::Exhausted, message), remedy: Remedy::Buffer })
    }

    /// Calls `make`, with the most that it may use, if the request may register `least` bytes.
    fn register(
        &self,
        class: usize,
        least: usize,
        ticket: Arrival,
        make: impl FnOnce(usize) -> Result<Lease>,
    ) -> Result<Lease, Refusal> {
        let (budget, account) = (&self.device().budget, &self.account);
        self.device().check_len(least)?;
        let cost = self.cost(least.max(1))?;
        let class_has_some = self.classes[class].total.load(Relaxed) > 0;
        let unless_some_come_back = if class_has_some { Remedy::Buffer } else { Remedy::None };
        let kept = |class: &super::stock::Class| class.total.load(Relaxed) * class.size;
        let kept = self.classes.iter().filter(|_| self.settings.keep_keys).map(kept).sum();
        if cost > account.ceiling().saturating_sub(kept) {
            return Err(Refusal {
                error: budget.refusal("pin", cost),
                remedy: unless_some_come_back,
            });
        }
        let allowed = self.allowance(cost, ticket).ok_or(BEHIND)?;
        let (refunds, failures) = (budget.refunds(), self.device().failures());
        let is_full = || self.device().regions() >= self.device().limits.max_regions();
        make(allowed).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::Exhausted if is_full() && cost <= account.room() => Remedy::Region,
                // If the registrar refuses while nothing is pinned, no free is to come.
                ErrorKind::Exhausted
                    if budget.pinned() > 0
                        || budget.refunds() != refunds
                        || self.device().failures() == failures =>
                {
                    Remedy::Budget
                }
                ErrorKind::WrongThread => unless_some_come_back,
                _ => Remedy::None,
            };
            Refusal { error, remedy }
        })
    }
}
