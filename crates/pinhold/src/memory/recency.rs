//! CLOCK, in its form as a queue with a second chance: the order in which idle memory is evicted.

use std::collections::BTreeMap;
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
    /// By place, oldest first.
    queue: BTreeMap<u64, T>,
    last_place: u64,
    bytes: usize,
}

impl<T> Default for Clock<T> {
    fn default() -> Self {
        Self { queue: BTreeMap::new(), last_place: 0, bytes: 0 }
    }
}

impl<T: Resident> Clock<T> {
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.queue.values()
    }

    pub(crate) fn push(&mut self, resident: T) {
        self.last_place += 1;
        self.bytes += resident.bytes();
        resident.place().store(self.last_place, Relaxed);
        self.queue.insert(self.last_place, resident);
    }

    /// Removes the resident that `copy` stands for.
    pub(crate) fn remove(&mut self, copy: &T) -> Option<T> {
        self.queue.remove(&copy.place().load(Relaxed)).inspect(|it| self.bytes -= it.bytes())
    }

    pub(crate) fn remove_if(&mut self, pick: impl Fn(&T) -> bool) -> Vec<T> {
        let picked = self.queue.extract_if(.., |_, resident| pick(resident));
        picked.map(|(_, resident)| resident).inspect(|it| self.bytes -= it.bytes()).collect()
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
            let Some(oldest) = self.queue.first_entry().filter(|_| !is_done) else { break };
            let oldest = oldest.remove();
            self.bytes -= oldest.bytes();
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
