//! The requests that wait on one budget.
//!
//! Waiters stand in *lanes*, one for each size class of each pool, and have tickets in order of
//! arrival. Nothing is handed to a waiter: the first of each lane is woken and tries for itself, so
//! a wait that is cancelled has nothing to give back. A lane is *hungry* while its first waiter
//! needs others' regions to end. Later requests then stand back, so that slabs drain and a large one
//! gets its turn.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::runtime::callback::when_unlocked;
use crate::sys::sync::lock;

/// A pool, and a size class in it.
pub(crate) type WaitListId = (usize, usize);

/// A place in the order of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Arrival(u64);

impl Arrival {
    /// For a request that does not wait, and so comes after all that do.
    pub(crate) const LAST: Self = Self(u64::MAX);
}

/// Whose regions a lane's first waiter needs to end.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Hunger {
    #[default]
    None,
    /// Those of the domain with this number, whose registrar takes no more.
    Domain(u64),
    /// Those of any domain on the budget.
    Budget,
}

#[derive(Default)]
struct Lane {
    /// A waker is the caller's code, so none is cloned, woken or dropped under the lock.
    waiters: BTreeMap<Arrival, Arc<Waker>>,
    hunger: Hunger,
}

impl Lane {
    fn is_before(&self, ticket: Arrival) -> bool {
        self.waiters.first_key_value().is_some_and(|(&first, _)| first < ticket)
    }
}

#[derive(Default)]
struct Lanes {
    lanes: HashMap<WaitListId, Lane>,
    next_ticket: u64,
}

/// The flags mirror the lanes, for those who must not take the lock for nothing. They are SeqCst,
/// though the locks already order them: a waiter sets them before it tries, and whoever frees
/// something reads them after the lock that the try also takes.
#[derive(Default)]
pub(crate) struct Queue {
    lanes: Mutex<Lanes>,
    occupied: AtomicBool,
    hungry: AtomicBool,
}

impl Queue {
    fn change<T>(&self, change: impl FnOnce(&mut Lanes) -> T) -> T {
        let mut all = lock(&self.lanes);
        let result = change(&mut all);
        all.lanes.retain(|_, lane| !lane.waiters.is_empty());
        self.occupied.store(!all.lanes.is_empty(), SeqCst);
        self.hungry.store(all.lanes.values().any(|lane| lane.hunger != Hunger::None), SeqCst);
        result
    }

    /// Joins the lane, or with a ticket, keeps that place and only changes the waker.
    pub(crate) fn wait(&self, lane: WaitListId, ticket: Option<Arrival>, waker: &Waker) -> Arrival {
        let waker = Arc::new(waker.clone());
        let (ticket, _old) = self.change(|all| {
            all.next_ticket += 1;
            let ticket = ticket.unwrap_or(Arrival(all.next_ticket));
            (ticket, all.lanes.entry(lane).or_default().waiters.insert(ticket, waker))
        });
        ticket
    }

    pub(crate) fn leave(&self, lane: WaitListId, ticket: Arrival) {
        let old = self.change(|all| all.lanes.get_mut(&lane)?.waiters.remove(&ticket));
        when_unlocked(USE_WAKER, || drop(old));
        self.wake();
    }

    /// Ends the lanes of a pool that is dropped. Only a future that was leaked can still be in one.
    pub(crate) fn end_lanes_of(&self, pool: usize) {
        let ended: Vec<_> =
            self.change(|all| all.lanes.extract_if(|lane, _| lane.0 == pool).collect());
        for waker in ended.into_iter().flat_map(|(_, lane)| lane.waiters.into_values()) {
            when_unlocked(USE_WAKER, || drop(waker));
        }
        self.wake();
    }

    /// Says what the lane needs. Returns whether that is news.
    pub(crate) fn set_hunger(&self, lane: WaitListId, hunger: Hunger) -> bool {
        self.change(|all| {
            let lane = all.lanes.get_mut(&lane);
            lane.is_some_and(|lane| std::mem::replace(&mut lane.hunger, hunger) != hunger)
        })
    }

    pub(crate) fn has_earlier_in(&self, lane: WaitListId, ticket: Arrival) -> bool {
        self.occupied.load(SeqCst)
            && lock(&self.lanes).lanes.get(&lane).is_some_and(|lane| lane.is_before(ticket))
    }

    /// Whether a waiter that came before `ticket`, in a pool that `pools` picks, needs the regions
    /// of the domain with that number to end.
    pub(crate) fn has_earlier_hungry(
        &self,
        domain: u64,
        ticket: Arrival,
        pools: impl Fn(usize) -> bool,
    ) -> bool {
        let counts = |(id, lane): (&WaitListId, &Lane)| {
            [Hunger::Budget, Hunger::Domain(domain)].contains(&lane.hunger)
                && pools(id.0)
                && lane.is_before(ticket)
        };
        self.hungry.load(SeqCst) && lock(&self.lanes).lanes.iter().any(counts)
    }

    /// Wakes the first waiter of each lane. The caller holds no lock, or else a `Hush`.
    pub(crate) fn wake(&self) {
        if self.occupied.load(SeqCst) {
            let first = |lane: &Lane| lane.waiters.values().next().cloned();
            let wakers: Vec<_> = lock(&self.lanes).lanes.values().filter_map(first).collect();
            for waker in wakers {
                when_unlocked(USE_WAKER, move || waker.wake_by_ref());
            }
        }
    }
}

const USE_WAKER: &str = "use the waker of a request that waits for a buffer";
