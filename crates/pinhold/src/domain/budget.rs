//! The budget of pinned bytes, and who is asked to give some back.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::queue::Queue;
use crate::memory::limits;
use crate::runtime::callback::Hush;
use crate::runtime::fork::{Generation, PerProcess};
use crate::runtime::timed::TimedLock;
use crate::sys::sync::lock;
use crate::sys::{page_size, page_span};
use crate::{ByteSize, Error, ErrorKind, Result};

pub(super) const RAISE_MEMLOCK: &str =
    "Raise the limit (ulimit -l; in Docker, --ulimit memlock=-1) or ask for less.";

/// A limit on pinned bytes, which any number of domains can share. Clones are the same budget.
///
/// It is pinhold's own count. The kernel keeps another, and may refuse earlier.
#[derive(Clone)]
pub struct Budget(Arc<Ledger>);

/// The atomics are Relaxed: they change under `changing`, and only hints are read outside it.
struct Ledger {
    limit: usize,
    /// For a default budget, the limit that it is a share of.
    follows: Option<Follows>,
    /// For a default budget, the bytes pinned in all default budgets that follow the same limit.
    defaults_pinned: Option<&'static AtomicUsize>,
    made_in: Generation,
    changing: Mutex<()>,
    /// The bytes that regions cost.
    pinned: AtomicUsize,
    /// The sum, over the accounts, of the pinned or the reserved bytes, whichever are more.
    committed: AtomicUsize,
    reserved: AtomicUsize,
    /// The part of `pinned` that never comes back.
    forfeited: AtomicUsize,
    refusals: AtomicU64,
    refunds: AtomicU64,
    tenants: Mutex<Vec<(Order, Weak<dyn Tenant>)>>,
    /// Held while regions are given up, so that nobody fails for bytes that are on their way back.
    reclaiming: TimedLock,
    queue: Queue,
}

impl Ledger {
    fn check(&self) {
        let [pinned, committed, reserved, forfeited] =
            [&self.pinned, &self.committed, &self.reserved, &self.forfeited]
                .map(|it| it.load(Relaxed));
        debug_assert!(committed <= self.limit, "no more is committed than the limit");
        debug_assert!(forfeited <= pinned, "forfeited bytes stay pinned");
        debug_assert!(
            (pinned.max(reserved)..=pinned.saturating_add(reserved)).contains(&committed),
            "each account commits its pinned or its reserved bytes, whichever are more"
        );
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        debug_assert!(
            !self.made_in.is_current()
                || self.pinned.get_mut() == self.forfeited.get_mut()
                || std::thread::panicking(),
            "every charge was refunded or forfeited"
        );
    }
}

/// The limit of the process that a default budget is a share of.
#[derive(Clone, Copy, PartialEq)]
enum Follows {
    Memlock,
    Memory,
}

/// Something that keeps idle regions.
pub(crate) trait Tenant: Send + Sync {
    /// Deregisters idle regions that cost `need.bytes`, or as much as it can. Returns their cost.
    /// While a waiter needs room, the tenant also makes sure that regions end when they become idle.
    fn give_up(&self, need: &Need<'_>) -> usize;

    /// Drops the regions whose memory is gone.
    fn tidy(&self) {}

    /// Deregisters its idle regions on `pages`, if it is in the domain with that number.
    fn vacate(&self, _domain: u64, _pages: &Range<usize>) {}
}

/// Which tenants are asked first: those whose regions are the least likely to be used again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Order {
    First,
    Last,
}

/// What a refused registration lacks.
pub(crate) struct Need<'a> {
    pub(crate) bytes: usize,
    /// Set if only this domain's regions help.
    pub(crate) domain: Option<u64>,
    pub(crate) account: &'a Account,
}

impl Budget {
    /// A budget of that many bytes, unless `PINHOLD_BUDGET` sets another limit.
    pub fn new(bytes: usize) -> Self {
        Self::with(bytes, None)
    }

    fn with(limit: usize, default: Option<Follows>) -> Self {
        static DEFAULTS_PINNED: PerProcess<[AtomicUsize; 2]> = PerProcess::new();
        let set = crate::settings::overrides().budget;
        let (limit, default) = set.map_or((limit, default), |set| (set, None));
        Self(Arc::new(Ledger {
            limit,
            follows: default,
            defaults_pinned: default.map(|follows| &DEFAULTS_PINNED.get()[follows as usize]),
            made_in: Generation::current(),
            changing: Mutex::default(),
            pinned: AtomicUsize::new(0),
            committed: AtomicUsize::new(0),
            reserved: AtomicUsize::new(0),
            forfeited: AtomicUsize::new(0),
            refusals: AtomicU64::new(0),
            refunds: AtomicU64::new(0),
            tenants: Mutex::default(),
            reclaiming: TimedLock::default(),
            queue: Queue::default(),
        }))
    }

    pub(super) fn for_this_process(memlock_applies: bool) -> Self {
        let half_of_memory = limits::memory() / 2;
        // The rest is for the program's own locks, rings and zero-copy sends.
        let share = |limit: usize| limit - limit / 4 / page_size() * page_size();
        match limits::memlock().map(share).filter(|&it| memlock_applies && it < half_of_memory) {
            Some(limit) => Self::with(limit, Some(Follows::Memlock)),
            None => Self::with(half_of_memory, Some(Follows::Memory)),
        }
    }

    /// How many more bytes may stay pinned while idle. Each default budget may use the same share
    /// of the process's limit, so all of them together keep only that share in idle regions.
    pub(crate) fn room_to_keep(&self) -> usize {
        let all = self.0.defaults_pinned.map(|all| all.load(Relaxed));
        all.filter(|&all| all > self.pinned())
            .map_or(usize::MAX, |all| self.limit().saturating_sub(all))
    }

    /// What a region is charged, for which its registrar asks `cost`. The memlock limit counts a
    /// page again for each card or ring. In memory it exists once, however many have pinned it.
    pub(super) fn charge_for(&self, start: usize, len: usize, cost: usize) -> usize {
        let is_share_of_memory = self.0.follows == Some(Follows::Memory);
        if is_share_of_memory { cost.min(page_span(start, len).len()) } else { cost }
    }

    /// The most that may be pinned.
    pub fn limit(&self) -> usize {
        self.0.limit
    }

    /// The bytes that are pinned now, in all domains that share the budget.
    pub fn pinned(&self) -> usize {
        self.0.pinned.load(Relaxed)
    }

    /// The bytes that are neither pinned nor reserved by a pool.
    pub fn available(&self) -> usize {
        self.0.limit - self.0.committed.load(Relaxed)
    }

    pub(super) fn is_inherited(&self) -> bool {
        !self.0.made_in.is_current()
    }

    /// A number that no other living budget has, and that is not 0.
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    #[inline]
    pub(crate) fn queue(&self) -> &Queue {
        &self.0.queue
    }

    pub(crate) fn add_tenant(&self, order: Order, tenant: Weak<dyn Tenant>) {
        let mut tenants = lock(&self.0.tenants);
        // Dead tenants are removed only when the list is full, so the cost is amortised.
        if tenants.len() == tenants.capacity() {
            tenants.retain(|(_, tenant)| tenant.strong_count() > 0);
            let alive = tenants.len();
            tenants.reserve(alive);
        }
        let place = tenants.partition_point(|&(other, _)| other <= order);
        tenants.insert(place, (order, tenant));
        drop(tenants);
        // The tenant may have idle regions, or a reserve beside which a waiter can never fit.
        self.queue().wake();
    }

    pub(super) fn tenants(&self) -> impl Iterator<Item = Arc<dyn Tenant>> + use<> {
        let tenants = lock(&self.0.tenants).clone();
        tenants.into_iter().filter_map(|(_, tenant)| tenant.upgrade())
    }

    /// Asks the tenants for room. `need` says how much, and is called after earlier askers are done.
    pub(crate) fn reclaim<'a>(&self, need: impl FnOnce() -> Need<'a>) {
        self.giving_up(|| {
            let mut need = need();
            for tenant in self.tenants() {
                if need.bytes == 0 {
                    break;
                }
                need.bytes = need.bytes.saturating_sub(tenant.give_up(&need));
            }
        });
    }

    /// Runs `work`, which ends idle regions. A request that lacks room meanwhile waits for it.
    pub(crate) fn giving_up<T>(&self, work: impl FnOnce() -> T) -> T {
        let _hush = Hush::new();
        // The lock only spares requests a needless failure, so `work` is right without it.
        let _one_at_a_time = self.0.reclaiming.take(self.patience());
        work()
    }

    /// How long a thread waits for one call that another makes to a registrar. It is far more than
    /// pinning or unpinning all that is charged could take.
    pub(crate) fn patience(&self) -> Duration {
        Duration::from_secs(10 + (self.pinned() >> 26) as u64)
    }

    /// How many regions have ended. While it moves, a refused request may still fit.
    pub(crate) fn refunds(&self) -> u64 {
        self.0.refunds.load(Relaxed)
    }

    /// The error for `bytes` that do not fit.
    pub(crate) fn refusal(&self, verb: &str, bytes: usize) -> Error {
        let (asked, limit, pinned) = (ByteSize(bytes), ByteSize(self.limit()), self.pinned());
        let set_aside = match self.0.committed.load(Relaxed).saturating_sub(pinned) {
            0 => String::new(),
            bytes => format!(" and {} more reserved by pools", ByteSize(bytes)),
        };
        let follows_memlock = self.0.follows == Some(Follows::Memlock);
        let memlock = follows_memlock.then(limits::memlock).flatten().map(ByteSize);
        let subject = memlock.map_or("the budget".into(), |all| {
            format!(
                "by its memlock limit, this process may lock {all}, of which the default budget"
            )
        });
        let fix = match memlock {
            Some(_) => RAISE_MEMLOCK,
            None if bytes > self.limit() => "Raise it, or ask for less.",
            None => "Free something, raise the domain's budget or ask for less.",
        };
        let pinned = ByteSize(pinned);
        let message = format!(
            "cannot {verb} {asked}: {subject} is {limit} and has {pinned} pinned{set_aside}. {fix}"
        );
        Error::new(ErrorKind::Exhausted, message)
    }
}

impl Default for Budget {
    /// Three quarters of the memlock limit that applies to this process, but at most half of the
    /// memory that the machine or its cgroup allows. In that case a page counts once for a region,
    /// however many devices the region is registered with.
    fn default() -> Self {
        Self::for_this_process(true)
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut budget = f.debug_struct("Budget");
        budget.field("limit", &self.limit()).field("pinned", &self.pinned()).finish()
    }
}

/// One user's part of a budget. The atomics follow the rule of those in [`Ledger`].
pub(crate) struct Account {
    budget: Budget,
    reserve: AtomicUsize,
    pinned: AtomicUsize,
}

impl Account {
    pub(crate) fn new(budget: &Budget) -> Arc<Self> {
        Arc::new(Self { budget: budget.clone(), reserve: 0.into(), pinned: 0.into() })
    }

    pub(crate) fn reserve(&self) -> usize {
        self.reserve.load(Relaxed)
    }

    pub(crate) fn pinned(&self) -> usize {
        self.pinned.load(Relaxed)
    }

    pub(crate) fn unused_reserve(&self) -> usize {
        self.reserve().saturating_sub(self.pinned())
    }

    /// How many more bytes the account could be charged now.
    pub(crate) fn room(&self) -> usize {
        self.budget.available().saturating_add(self.unused_reserve())
    }

    /// The most that the account could be charged, if every region ended.
    pub(crate) fn ceiling(&self) -> usize {
        let ledger = &self.budget.0;
        let others = ledger.reserved.load(Relaxed).saturating_sub(self.reserve());
        // The two are not added, because forfeited bytes may lie inside another's reserve.
        ledger.limit - others.max(ledger.forfeited.load(Relaxed))
    }

    /// Changes the reserve and the pinned bytes, if the budget can bear the result. Returns the
    /// number of refusals so far.
    fn change(&self, change: impl FnOnce(usize, usize) -> Option<(usize, usize)>) -> Option<u64> {
        let ledger = &self.budget.0;
        let _changing = lock(&ledger.changing);
        let (old_reserve, old_pinned) = (self.reserve(), self.pinned());
        let others = ledger.committed.load(Relaxed) - old_reserve.max(old_pinned);
        let fits =
            |&(reserve, pinned): &(usize, usize)| reserve.max(pinned) <= ledger.limit - others;
        let Some((reserve, pinned)) = change(old_reserve, old_pinned).filter(fits) else {
            ledger.refusals.fetch_add(1, Relaxed);
            return None;
        };
        ledger.committed.store(others + reserve.max(pinned), Relaxed);
        ledger.reserved.store(ledger.reserved.load(Relaxed) - old_reserve + reserve, Relaxed);
        ledger.pinned.store(ledger.pinned.load(Relaxed) - old_pinned + pinned, Relaxed);
        if let Some(all) = ledger.defaults_pinned {
            all.fetch_add(pinned.wrapping_sub(old_pinned), Relaxed);
        }
        self.reserve.store(reserve, Relaxed);
        self.pinned.store(pinned, Relaxed);
        ledger.check();
        Some(ledger.refusals.load(Relaxed))
    }

    /// Sets aside that much of the budget for this account, if there is room.
    pub(crate) fn set_reserve(&self, bytes: usize) -> bool {
        self.change(|_, pinned| Some((bytes, pinned))).is_some()
    }

    /// Sets the reserve, and has idle regions given up to make room for it.
    pub(crate) fn claim_reserve(&self, bytes: usize) -> Result<()> {
        let mut refunds = None;
        while !self.set_reserve(bytes) {
            let now = self.budget.refunds();
            if bytes > self.ceiling() || refunds.replace(now) == Some(now) {
                return Err(self.budget.refusal("reserve", bytes));
            }
            let short = || bytes.saturating_sub(self.room());
            self.budget.reclaim(|| Need { bytes: short(), domain: None, account: self });
        }
        Ok(())
    }

    /// Takes `bytes` of the budget, if they fit and `also` then agrees, under the ledger's lock.
    pub(super) fn charge(
        self: &Arc<Self>,
        bytes: usize,
        also: impl FnOnce() -> bool,
    ) -> Option<Charge> {
        let refusals = self.change(|reserve, pinned| {
            (bytes <= self.room() && also()).then(|| (reserve, pinned + bytes))
        })?;
        Some(Charge { account: self.clone(), bytes, refusals })
    }
}

/// Bytes taken from a budget. If it is merely dropped, they stay taken.
#[must_use]
pub(super) struct Charge {
    account: Arc<Account>,
    pub(super) bytes: usize,
    refusals: u64,
}

impl Charge {
    fn undo(&self) -> Option<u64> {
        self.account.change(|reserve, pinned| Some((reserve, pinned - self.bytes)))
    }

    /// Gives the bytes back because their region has ended.
    pub(super) fn refund(self) {
        self.undo();
        self.account.budget.0.refunds.fetch_add(1, Relaxed);
        self.account.budget.queue().wake();
    }

    /// Keeps the bytes taken for good. This counts as a refund, so that reclaiming goes on.
    pub(super) fn forfeit(self) {
        let ledger = &self.account.budget.0;
        let changing = lock(&ledger.changing);
        ledger.forfeited.fetch_add(self.bytes, Relaxed);
        ledger.refunds.fetch_add(1, Relaxed);
        ledger.check();
        drop(changing);
        // A waiter that can no longer fit must stop holding up the others.
        ledger.queue.wake();
    }

    /// Gives the bytes back because the registrar refused. Waiters are woken only if a request
    /// was refused meanwhile, because waking the waiter that just failed would make it spin.
    pub(super) fn cancel(self) {
        if self.undo() != Some(self.refusals) {
            self.account.budget.queue().wake();
        }
    }
}

#[cfg(all(test, debug_assertions, not(loom)))]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "every charge was refunded"]
    fn a_lost_charge_is_caught() {
        drop(Account::new(&Budget::new(100)).charge(10, || true));
    }

    #[test]
    #[should_panic = "each account commits"]
    fn a_wrong_sum_is_caught() {
        let budget = Budget::new(100);
        budget.0.committed.store(1, Relaxed);
        Account::new(&budget).set_reserve(10);
    }
}
