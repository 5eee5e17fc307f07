//! What an arena asks of its disk, of which its memory is then a cache.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;

use super::view::View;
use crate::Result;
use crate::snapshot::snapshot;

/// The disk of one opening. It has every key, and it keeps memory's copies true.
pub(super) trait Backing: Send + Sync + RefUnwindSafe + UnwindSafe {
    fn folder(&self) -> &Path;
    /// Whether a full disk evicts.
    fn evicts(&self) -> bool;
    /// Reads the value of each key that has no view yet.
    fn read(&self, keys: &[&[u8]], views: &mut [Option<View>]) -> Result<()>;
    fn value_len(&self, key: &[u8]) -> Result<Option<usize>>;
    /// Writes a value, and evicts no key that starts with `spared`.
    fn write(
        &self,
        key: &[u8],
        value: &[u8],
        replace: bool,
        spared: Option<&[u8]>,
    ) -> Result<Written>;
    /// Whether a value is still its key's. The answer holds while the caller has locked the keys.
    fn is_current(&self, receipt: &Receipt) -> bool;
    fn remove(&self, key: &[u8]) -> Result<bool>;
    fn key_count(&self) -> Result<usize>;
    fn listing(&self) -> Box<dyn Listing>;
    fn flush(&self) -> Result<()>;
    fn compact(&self) -> Result<()>;
    fn check(&self) -> Result<()>;
    /// The keys and the evictions, with no lock and no system call.
    fn counts(&self) -> (usize, u64);
    fn stats(&self) -> DiskStats;
}

/// A walk over the keys of a disk.
pub(super) trait Listing: Debug + Send + Sync + RefUnwindSafe + UnwindSafe {
    /// Adds the next few keys, or none, to `keys`. Says whether there may be more.
    fn step(&mut self, keys: &mut Vec<Vec<u8>>) -> Result<bool>;
}

#[cfg_attr(not(feature = "disk"), expect(dead_code))]
pub(super) enum Written {
    /// The key has a value already, and the caller asked to keep that.
    Present,
    OnDisk,
    /// It is on the disk, and memory should have a copy.
    Admitted(Receipt),
}

/// Names one value of one key.
#[cfg_attr(not(feature = "disk"), expect(dead_code))]
pub(super) struct Receipt {
    pub(super) digest: u128,
    pub(super) segment: u64,
    pub(super) location: u64,
}

snapshot! {
    /// An arena's disk at about one moment. The counts are over all processes, since the arena was
    /// created.
    pub struct DiskStats {
        /// The most bytes that its files may have.
        size: usize,
        /// The most bytes that live records may have. The rest of the size is room for compaction.
        capacity: usize,
        /// The bytes of its files.
        used_bytes: usize,
        /// The bytes of the records of the present values.
        live_bytes: usize,
        /// How many keys have a value.
        keys: usize,
        /// How many keys it is sure to take, given the arena's size.
        max_keys: usize,
        /// The bytes of the arena's memory that list those keys.
        catalog_bytes: usize,
        /// How many values are in memory too.
        keys_in_memory: usize,
        /// How many hits were read from the disk.
        reads: u64,
        /// How many bytes of records were written, by compaction too.
        written_bytes: u64,
        /// How many damaged records were found.
        damaged: u64,
        /// Whether this process reads batches through io_uring. If not, it uses threads.
        uses_io_uring: bool,
        /// Whether this process reads with `O_DIRECT`. If not, it reads through the page cache.
        uses_direct_io: bool,
    }
}
