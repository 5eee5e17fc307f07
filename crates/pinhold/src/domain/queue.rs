//! The requests that wait on one budget.
//!
//! Each waiter is in one *wait list*, and has an *arrival* that orders it among all waiters.
//! Nothing is handed to a waiter: the first of each list is woken and tries for itself, so a wait
//! that is cancelled has nothing to give back. A list is *hungry* while its first waiter needs
//! others' regions to end. Later requests then stand back, so that a large one gets its turn.

use std::collections::{BTreeMap, HashMap};
use std::mem::replace;
use std::sync::{Arc, PoisonError};
#[cfg(not(loom))]
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;

#[cfg(loom)]
use loom::sync::{Mutex, MutexGuard};

use crate::runtime::barrier;
use crate::runtime::callback::when_unlocked;
use crate::sys::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

const USE_WAKER: &str = "use the waker of a request that waits for a buffer";

/// A number for the list's owner, and the owner's number for the list.
pub(crate) type WaitListId = (usize, usize);

/// A place in the order of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Arrival(u64);

impl Arrival {
    /// The place of a request that does not wait, and so comes after all that do.
    pub(crate) const LAST: Self = Self(u64::MAX);
}

/// Whose regions the first waiter of a list needs to end.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Hunger {
    #[default]
    None,
    /// The regions of the domain with this number, whose registrar takes no more.
    Domain(u64),
    /// The regions of any domain on the budget.
    Budget,
}

#[derive(Default)]
struct WaitList {
    /// A waker is the caller's code, so none is cloned, woken or dropped under the lock.
    waiters: BTreeMap<Arrival, Arc<Waker>>,
    hunger: Hunger,
}

impl WaitList {
    fn is_before(&self, arrival: Arrival) -> bool {
        self.waiters.first_key_value().is_some_and(|(&first, _)| first < arrival)
    }
}

/// The atomics change under the lock. The flags spare their readers the lock while nobody waits.
#[derive(Default)]
pub(crate) struct Queue {
    lists: Mutex<HashMap<WaitListId, WaitList>>,
    arrivals: AtomicU64,
    /// Relaxed: the fences in `wait` and `wake` order it. Elsewhere it only decides turns.
    occupied: AtomicBool,
    /// Relaxed: a waiter sets it, and then takes each tenant's lock to ask for regions. A tenant
    /// reads it under that same lock before it keeps a region.
    hungry: AtomicBool,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, HashMap<WaitListId, WaitList>> {
        self.lists.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut HashMap<WaitListId, WaitList>) -> T) -> T {
        let mut lists = self.lock();
        let result = change(&mut lists);
        lists.retain(|_, list| !list.waiters.is_empty());
        self.occupied.store(!lists.is_empty(), Relaxed);
        self.hungry.store(lists.values().any(|list| list.hunger != Hunger::None), Relaxed);
        result
    }

    /// Joins a list, or changes the waker of a waiter that has a `place`. The caller then tries.
    pub(crate) fn wait(&self, id: WaitListId, place: Option<Arrival>, waker: &Waker) -> Arrival {
        let waker = Arc::new(waker.clone());
        let (arrival, _old) = self.change(|lists| {
            let arrival = place.unwrap_or_else(|| Arrival(self.arrivals.fetch_add(1, Relaxed)));
            (arrival, lists.entry(id).or_default().waiters.insert(arrival, waker))
        });
        // Dekker's pattern with `wake`: the try sees what was freed, or `wake` sees `occupied`.
        // Locks are not enough, since a try reads the budget's reserves and forfeits without one.
        barrier::full();
        arrival
    }

    pub(crate) fn leave(&self, id: WaitListId, arrival: Arrival) {
        let old = self.change(|lists| lists.get_mut(&id)?.waiters.remove(&arrival));
        when_unlocked(USE_WAKER, || drop(old));
        self.wake();
    }

    /// Ends the lists of an owner that is dropped. Only a leaked future can still be in one.
    pub(crate) fn end_lists_of(&self, owner: usize) {
        let ended: Vec<_> = self.change(|lists| lists.extract_if(|id, _| id.0 == owner).collect());
        for waker in ended.into_iter().flat_map(|(_, list)| list.waiters.into_values()) {
            when_unlocked(USE_WAKER, || drop(waker));
        }
        self.wake();
    }

    /// Sets a list's hunger. Returns whether that changed it.
    pub(crate) fn set_hunger(&self, id: WaitListId, hunger: Hunger) -> bool {
        let old = self.change(|lists| Some(replace(&mut lists.get_mut(&id)?.hunger, hunger)));
        old.is_some_and(|old| old != hunger)
    }

    pub(crate) fn has_earlier_in(&self, id: WaitListId, arrival: Arrival) -> bool {
        self.occupied.load(Relaxed)
            && self.lock().get(&id).is_some_and(|list| list.is_before(arrival))
    }

    /// The first waiter before `arrival`, in a list of one of `owners`, that needs regions of
    /// `domain`.
    pub(crate) fn first_hungry(
        &self,
        domain: u64,
        arrival: Arrival,
        owners: impl Fn(usize) -> bool,
    ) -> Option<Arrival> {
        let first = |(id, list): (&WaitListId, &WaitList)| {
            let needs = [Hunger::Budget, Hunger::Domain(domain)].contains(&list.hunger);
            list.waiters.keys().next().copied().filter(|_| needs && owners(id.0))
        };
        let lists = self.hungry.load(Relaxed).then(|| self.lock())?;
        lists.iter().filter_map(first).min().filter(|&first| first < arrival)
    }

    /// Whether any request seems to wait.
    #[inline]
    pub(crate) fn is_occupied(&self) -> bool {
        self.occupied.load(Relaxed)
    }

    /// Wakes the first waiter of each list. The caller holds no lock, or else holds a `Hush`.
    pub(crate) fn wake(&self) {
        self.wake_if(|_, _| true);
    }

    /// The same, for something that only the list `id` can use, and that is no room for others.
    pub(crate) fn wake_without_room(&self, id: WaitListId) {
        self.wake_if(|other, list| other == id || list.hunger == Hunger::None);
    }

    fn wake_if(&self, pick: impl Fn(WaitListId, &WaitList) -> bool) {
        barrier::full(); // It pairs with the fence in `wait`.
        if self.occupied.load(Relaxed) {
            let first = |(&id, list): (_, &WaitList)| {
                list.waiters.values().next().filter(|_| pick(id, list)).cloned()
            };
            let wakers: Vec<_> = self.lock().iter().filter_map(first).collect();
            for waker in wakers {
                when_unlocked(USE_WAKER, move || waker.wake_by_ref());
            }
        }
    }
}
