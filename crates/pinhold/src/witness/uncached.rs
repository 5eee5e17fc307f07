//! Why a request is registered for one use only.

/// Why a cache registered a request for that one use, from
/// [`Hold::uncached`](crate::Hold::uncached).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Uncached {
    /// The memory is shared, from a file, or mapped with `PROT_NONE`.
    NotPrivate,
    /// The memory is not tracked, and this process has no userfaultfd.
    NoUserfaultfd,
    /// The kernel would not watch the mapping, or mappings are scarce.
    WatchRefused,
    /// Other threads kept unmapping watched memory.
    Unsettled,
    /// The limits left no room, a pool was waiting for budget, or the range was invalidated while
    /// it was being registered.
    Full,
    /// The registrar is CUDA's, and caching was not allowed for it.
    NotAllowed,
}

impl Uncached {
    /// What happened, and how to avoid it.
    pub const fn advice(self) -> &'static str {
        match self {
            Self::NotPrivate => {
                "Shared, file and PROT_NONE mappings are registered for each use, since nothing \
                 reports their end. Declare them with `TrackedRange`, or register them with the \
                 domain."
            }
            Self::NoUserfaultfd => {
                "This process has no userfaultfd, so untracked memory is registered for each use. \
                 Use `TrackingAllocator` or `TrackedRange`, or allow the call; `pinhold doctor` \
                 says how."
            }
            Self::WatchRefused => {
                "A mapping was not watched, because another userfaultfd has it or the process is \
                 near half of vm.max_map_count, so it is registered for each use. Use \
                 `TrackingAllocator` or `TrackedRange`."
            }
            Self::Unsettled => {
                "Other threads kept unmapping watched memory, so requests were registered for one \
                 use. Tracked memory is not affected: use `TrackingAllocator` or `TrackedRange`."
            }
            Self::Full => {
                "The cache had no room, so requests were registered for one use. Raise its limits \
                 or the budget, or hold fewer registrations at once."
            }
            Self::NotAllowed => {
                "CUDA's memory is pinned for each use, since an idle entry would change what the \
                 program's own CUDA calls do. Use a pool, register the memory with the domain, or \
                 see `Cuda::allow_caching`."
            }
        }
    }
}
