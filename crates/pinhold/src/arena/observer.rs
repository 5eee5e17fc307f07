//! Looking at an arena without joining it, for `pinhold top`.

use super::backing::DiskStats;
use super::counters::ArenaCounters;
use super::disk::DiskObserver;
use super::format::flag;
use super::shared::Segment;
use super::stats::ArenaStats;
use crate::Result;

/// For the `pinhold` command, and not a part of the API: an arena that is only looked at.
///
/// An observer is no client. It takes no seat and no lock and writes nothing, so it works in an arena
/// that is full or whose writer is stopped, and no client can tell that it is there. It does keep
/// the memory of a removed arena until it is dropped.
#[doc(hidden)]
pub struct Observer(pub(super) Segment);

impl Observer {
    fn disk(&self) -> Result<Option<DiskObserver<'_>>> {
        self.0.geometry.has(flag::DISK).then(|| DiskObserver::new(&self.0)).transpose()
    }

    /// As [`Arena::id`](super::Arena::id).
    pub fn id(&self) -> u64 {
        self.0.geometry.id
    }

    /// As [`Arena::size`](super::Arena::size).
    pub fn size(&self) -> usize {
        self.0.geometry.size
    }

    /// As [`Arena::capacity`](super::Arena::capacity).
    pub fn capacity(&self) -> usize {
        self.0.geometry.size - self.0.geometry.payload
    }

    /// As [`Arena::counters`](super::Arena::counters).
    pub fn counters(&self) -> Result<ArenaCounters> {
        Ok(ArenaCounters::of(&self.0, self.disk()?.map(|disk| disk.counts())))
    }

    /// As [`Arena::disk_stats`](super::Arena::disk_stats), but for the ways of reading.
    pub fn disk_stats(&self) -> Result<Option<DiskStats>> {
        Ok(self.disk()?.map(|disk| disk.stats()))
    }

    /// As [`Arena::stats`](super::Arena::stats), but removed values count until a writer frees them.
    pub fn stats(&self) -> Result<ArenaStats> {
        Ok(ArenaStats::without_locks(&self.0, self.counters()?))
    }

    /// Calls `visit` with each key in memory and its value's length. The list is exact only if nobody
    /// writes meanwhile.
    pub fn keys_in_memory(&self, visit: impl FnMut(&[u8], usize)) {
        self.0.glance_at_keys(visit);
    }

    /// The same for the disk. Says whether there is one, and all its files could be read from here.
    pub fn keys_on_disk(&self, visit: impl FnMut(&[u8], usize)) -> Result<bool> {
        Ok(self.disk()?.is_some_and(|disk| disk.glance_at_keys(visit)))
    }
}
