//! CLOCK, in its form as a queue with a second chance: the order in which idle memory is evicted.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// What a [`Clock`] keeps.
pub(crate) trait Resident {
    /// Where the clock notes the resident's place. Relaxed: the clock's owner has a lock.
    fn place(&self) -> &AtomicU64;
    fn bytes(&self) -> usize;
    /// Clears the reference bit, and returns whether it was set.
    fn take_recent(&self) -> bool;
}

pub(crate) struct Clock<T> {
    /// Oldest first. A resident that is removed leaves a gap.
    queue: VecDeque<Option<T>>,
    /// The place of the queue's front. No place is given twice, and none is 0.
    first_place: u64,
    len: usize,
    bytes: usize,
}

impl<T> Default for Clock<T> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), first_place: 1, len: 0, bytes: 0 }
    }
}

impl<T: Resident> Clock<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.queue.iter().flatten()
    }

    pub(crate) fn push(&mut self, resident: T) {
        (self.len, self.bytes) = (self.len + 1, self.bytes + resident.bytes());
        resident.place().store(self.first_place + self.queue.len() as u64, Relaxed);
        self.queue.push_back(Some(resident));
    }

    fn take(&mut self, index: usize) -> Option<T> {
        let resident = self.queue.get_mut(index)?.take()?;
        (self.len, self.bytes) = (self.len - 1, self.bytes - resident.bytes());
        // The front is never a gap.
        while self.queue.pop_front_if(|front| front.is_none()).is_some() {
            self.first_place += 1;
        }
        Some(resident)
    }

    /// Removes the resident that `copy` stands for.
    pub(crate) fn remove(&mut self, copy: &T) -> Option<T> {
        let index = copy.place().load(Relaxed).checked_sub(self.first_place)?;
        let removed = self.take(index as usize);
        // The gaps are closed once they outnumber the residents, so that cost is amortised.
        if self.queue.len() > 2 * self.len {
            self.remove_if(|_| false);
        }
        removed
    }

    /// Removes the residents that `pick` picks, and closes all gaps.
    pub(crate) fn remove_if(&mut self, pick: impl Fn(&T) -> bool) -> Vec<T> {
        let first_place = self.first_place + self.queue.len() as u64;
        let (old, mut picked) =
            (mem::replace(self, Self { first_place, ..Self::default() }), Vec::new());
        for resident in old.queue.into_iter().flatten() {
            if pick(&resident) { picked.push(resident) } else { self.push(resident) }
        }
        picked
    }

    /// Evicts idle residents until `count` of them and `bytes` are gone, or none is idle. It goes
    /// on to `batch` of them, but only with those that were not used recently.
    pub(crate) fn evict(
        &mut self,
        (count, bytes): (usize, usize),
        batch: usize,
        is_idle: impl Fn(&T) -> bool,
    ) -> Vec<T> {
        let (len, total, mut evicted) = (self.len(), self.bytes, Vec::new());
        // The second lap ignores the reference bits, which may be set as fast as they are cleared.
        for is_first_lap in (0..2 * len).map(|step| step < len) {
            let wanted = if is_first_lap { count.max(batch) } else { count };
            let is_done = evicted.len() >= wanted && total - self.bytes >= bytes;
            let Some(oldest) = (!is_done).then(|| self.take(0)).flatten() else { break };
            if oldest.take_recent() && is_first_lap || !is_idle(&oldest) {
                self.push(oldest);
            } else {
                evicted.push(oldest);
            }
        }
        debug_assert_eq!(self.len() + evicted.len(), len, "no resident is lost");
        evicted
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::rc::Rc;

    use super::*;

    /// Its place, and a size that also names it.
    type Numbered = Rc<(AtomicU64, usize)>;

    impl Resident for Numbered {
        fn place(&self) -> &AtomicU64 {
            &self.0
        }

        fn bytes(&self) -> usize {
            self.1
        }

        fn take_recent(&self) -> bool {
            false
        }
    }

    #[test]
    fn gaps_stay_few_and_change_neither_the_order_nor_the_places() {
        let (mut clock, all) =
            (Clock::default(), Vec::from_iter((0..100).map(|it| Rc::new((0.into(), it)))));
        all.iter().for_each(|it: &Numbered| clock.push(it.clone()));
        for gone in all.iter().filter(|it| it.1 % 10 != 0) {
            assert_eq!(clock.remove(gone).map(|it| it.1), Some(gone.1));
            assert!(clock.remove(gone).is_none() && clock.queue.len() <= 2 * clock.len());
        }
        assert_eq!((clock.len(), clock.bytes()), (10, 450));
        let evicted = clock.evict((3, 0), 0, |it| it.1 != 10);
        assert_eq!(Vec::from_iter(evicted.iter().map(|it| it.1)), [0, 20, 30]);
        assert_eq!(Vec::from_iter(clock.iter().map(|it| it.1)), [40, 50, 60, 70, 80, 90, 10]);
    }
}
