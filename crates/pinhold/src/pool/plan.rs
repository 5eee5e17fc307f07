//! A pool's settings, and what follows for its slabs: how large, on which pages and on which node.

use super::id::MAX_OFFSET;
use super::slab::SlabPages;
use crate::domain::Device;
use crate::memory::limits;
use crate::memory::per_thread::Current;
use crate::memory::placement::{self, huge_pages};
use crate::runtime::callback::say;
use crate::sys::map::Mapping;
use crate::sys::numa::{self, Policy};
use crate::sys::page_size;
use crate::{Access, ByteSize, Error, HugePages, Result};

const LARGEST_SLAB: usize = 64 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PoolSettings {
    pub(super) access: Access,
    pub(super) node: Option<u32>,
    pub(super) huge_pages: HugePages,
    pub(super) temporary: bool,
    pub(super) keep_keys: bool,
    pub(super) zeroed: bool,
    pub(super) checked: bool,
    pub(super) wipe_on_fork: bool,
}

/// The shape of a slab.
#[derive(Clone, Copy)]
pub(super) struct SlabPlan {
    pub(super) len: usize,
    pub(super) buffers: usize,
    pub(super) huge: bool,
}

pub(super) struct SlabPlanner {
    settings: PoolSettings,
    longest_region: usize,
    /// The most bytes in a batch. A thread keeps up to two batches of each class, and one buffer.
    pub(super) batch_bytes: usize,
    /// The most bytes in a slab of several buffers. One buffer in use keeps all of them pinned.
    pub(super) largest: usize,
    /// The size of a huge page, if slabs may use them.
    pub(super) huge_page: Option<usize>,
}

impl SlabPlanner {
    pub(super) fn new(device: &Device, settings: PoolSettings) -> Self {
        let memlock = device.limits.counts_as_memlock().then(limits::memlock).flatten();
        let pinnable = device.budget.limit().min(memlock.unwrap_or(usize::MAX));
        let longest_region = device.limits.max_region_len();
        let largest = (pinnable / 16).min(LARGEST_SLAB).min(longest_region);
        let wanted = match settings.huge_pages {
            HugePages::Auto => huge_pages().transparent,
            HugePages::Always => true,
            HugePages::Never => false,
        };
        let huge_page = Some(huge_pages().size).filter(|&size| wanted && size <= largest);
        let batch_bytes = (pinnable / 64).min(4 << 20);
        let largest = largest / page_size() * page_size();
        Self { settings, longest_region, batch_bytes, largest, huge_page }
    }

    /// Plans a slab of about `bytes`, with at least one and at most `most` buffers of `size`.
    pub(super) fn plan(&self, size: usize, bytes: usize, most: usize) -> SlabPlan {
        let most_buffers = most.min(MAX_OFFSET.div_ceil(size));
        let shape = |len, huge| SlabPlan { len, buffers: most_buffers.min(len / size), huge };
        let used = (bytes.min(self.largest) / size).clamp(1, most) * size;
        let always = self.settings.huge_pages == HugePages::Always && bytes > 0;
        let huge = self.huge_page.filter(|&page| always || bytes.max(used) >= page);
        huge.map(|page| shape(used.next_multiple_of(page), true))
            .filter(|plan| always || plan.len - plan.buffers * size <= plan.len / 8)
            .filter(|plan| plan.len <= self.longest_region)
            .unwrap_or_else(|| shape(used.next_multiple_of(page_size()), false))
    }

    pub(super) fn map(&self, SlabPlan { len, huge, .. }: SlabPlan) -> Result<(Mapping, SlabPages)> {
        let policy = match self.settings.node {
            Some(node) => Some(Policy::Bind(node)),
            None if placement::nodes().len() == 1 => None,
            // A thread's own node may be full or have no memory, and that is no reason to fail.
            None => Some(Policy::Prefer(placement::nodes()[Current::get().node_rank()])),
        };
        let place = |mapping: Mapping, huge| {
            let placed = policy.map_or(Ok(()), |policy| numa::place(mapping.start(), len, policy));
            if let Err(error) = &placed {
                say!(Info, "a slab of {} is bound to no NUMA node: {error}", ByteSize(len));
            }
            (mapping, SlabPages { huge, bound: placed.is_ok() })
        };
        if let Some(page) = self.huge_page.filter(|&page| huge && len >= page) {
            if self.settings.huge_pages == HugePages::Always
                && !self.settings.wipe_on_fork
                && len.is_multiple_of(page)
                && let Ok(placed) = Mapping::reserved_huge(len, page).map(|new| place(new, true))
                && placed.0.populate().is_ok()
            {
                return Ok(placed);
            }
            if huge_pages().transparent
                && let Ok(mapping) = Mapping::transparent_huge(len, page)
            {
                return Ok(place(mapping, true));
            }
        }
        let mapping = Mapping::anonymous(len);
        Ok(place(mapping.map_err(|error| Error::no_memory(ByteSize(len), &error))?, false))
    }
}
