//! What a registrar can take.

use crate::runtime::thread;
use crate::{Error, Result};

/// What a registrar can take. The default has no limit but the process's memlock limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    max_region_len: usize,
    max_regions: usize,
    thread: Option<u64>,
    overlap: bool,
    memlock: bool,
    /// Only pinhold's own registrars can clear these two flags.
    pub(crate) may_split_mappings: bool,
    pub(crate) may_use_verbs: bool,
    /// The device finds a region by its address, for the program's own calls too, and refuses a
    /// range that crosses a region's end. So a region must not end inside a buffer, and needs no
    /// page of its own.
    pub(crate) works_by_address: bool,
    /// Whether a cache may keep regions that nobody holds.
    pub(crate) may_cache: bool,
    /// Set if its addresses are those of device memory.
    pub(crate) gpu: Option<GpuMemory>,
}

/// A GPU on which a registrar keeps a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) struct GpuMemory {
    pub(crate) ordinal: u32,
    pub(crate) bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_region_len: usize::MAX,
            max_regions: usize::MAX,
            thread: None,
            overlap: true,
            memlock: true,
            may_split_mappings: true,
            may_use_verbs: true,
            works_by_address: false,
            may_cache: true,
            gpu: None,
        }
    }
}

impl Limits {
    /// No region may be longer than this, which must be at least a page.
    #[must_use]
    pub fn with_max_region_len(self, bytes: usize) -> Self {
        Self { max_region_len: bytes, ..self }
    }

    /// No more regions than this may be registered at once.
    #[must_use]
    pub fn with_max_regions(self, count: usize) -> Self {
        Self { max_regions: count, ..self }
    }

    /// The registrar may be called only on the thread that calls this.
    #[must_use]
    pub fn on_this_thread_only(self) -> Self {
        Self { thread: Some(thread::serial()), ..self }
    }

    /// No two regions may share a page.
    #[must_use]
    pub fn without_overlap(self) -> Self {
        Self { overlap: false, ..self }
    }

    /// The kernel does not count this registrar's regions against the memlock limit, so the
    /// default budget need not follow it.
    #[must_use]
    pub fn without_memlock(self) -> Self {
        Self { memlock: false, ..self }
    }

    /// The length of the largest region.
    pub fn max_region_len(&self) -> usize {
        self.max_region_len
    }

    /// How many regions may be registered at once.
    pub fn max_regions(&self) -> usize {
        self.max_regions
    }

    /// Whether only one thread may call the registrar.
    pub fn is_single_threaded(&self) -> bool {
        self.thread.is_some()
    }

    /// The limits that suit all of `members`.
    pub(super) fn joint(members: impl IntoIterator<Item = Self>) -> Result<Self> {
        let message = "cannot combine registrars that must be called on different threads. Give \
                       each a domain of its own; the domains can share a budget.";
        let none = Self::default().without_memlock().without_splits().without_verbs();
        members.into_iter().try_fold(none, Self::and).ok_or_else(|| Error::invalid(message))
    }

    /// The tighter of each limit, or `None` if no thread suits both.
    fn and(self, other: Self) -> Option<Self> {
        let conflict = self.thread.zip(other.thread).is_some_and(|(ours, theirs)| ours != theirs);
        (!conflict).then_some(Self {
            max_region_len: self.max_region_len.min(other.max_region_len),
            max_regions: self.max_regions.min(other.max_regions),
            thread: self.thread.or(other.thread),
            overlap: self.overlap && other.overlap,
            memlock: self.memlock || other.memlock,
            may_split_mappings: self.may_split_mappings || other.may_split_mappings,
            may_use_verbs: self.may_use_verbs || other.may_use_verbs,
            works_by_address: self.works_by_address || other.works_by_address,
            may_cache: self.may_cache && other.may_cache,
            gpu: self.gpu.or(other.gpu),
        })
    }

    /// A region adds no mapping to the process.
    pub(super) fn without_splits(self) -> Self {
        Self { may_split_mappings: false, ..self }
    }

    /// The registrar does not call libibverbs.
    pub(super) fn without_verbs(self) -> Self {
        Self { may_use_verbs: false, ..self }
    }

    pub(crate) fn allows_this_thread(&self) -> bool {
        self.thread.is_none_or(|owner| owner == thread::serial())
    }

    pub(crate) fn allows_overlap(&self) -> bool {
        self.overlap && !self.works_by_address
    }

    pub(crate) fn allows_shared_pages(&self) -> bool {
        self.overlap
    }

    pub(crate) fn counts_as_memlock(&self) -> bool {
        self.memlock
    }
}
