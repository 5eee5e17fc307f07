//! Making slabs: how large, on which pages and on which node.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::books::Slab;
use super::builder::Settings;
use super::entry::{Entry, MAX_OFFSET};
use super::stock::{Bin, Lease, Stock};
use crate::HugePages;
use crate::domain::{Device, PinRequest, RawHold, Share};
use crate::memory::limits;
use crate::memory::per_thread::Current;
use crate::memory::placement;
use crate::memory::placement::huge_pages;
use crate::runtime::callback::say;
use crate::sys::map::Mapping;
use crate::sys::numa::{self, Policy};
use crate::sys::page_size;
use crate::{ByteSize, Error, ErrorKind, Result};

/// A class's first slab. Each later one doubles the class.
const FIRST_SLAB: usize = 64 << 10;
const LARGEST_SLAB: usize = 64 << 20;
/// Added to the tag of a slab that has room for more buffers than its class allowed it.
const SHORT: usize = 1;

#[derive(Clone, Copy)]
pub(super) struct Placement {
    huge: bool,
    bound: bool,
}

/// A pool's rules for slabs, and Relaxed statistics on them.
#[derive(Default)]
pub(super) struct Slabs {
    /// What can really be pinned: the budget, or the memlock limit if that is less.
    pinnable: usize,
    /// The most bytes in a slab of several buffers. One buffer in use keeps all of them pinned.
    largest: usize,
    huge_page: Option<usize>,
    pub(super) count: AtomicUsize,
    /// How many were taken out of the books so far.
    pub(super) removals: AtomicUsize,
    pub(super) huge_bytes: AtomicUsize,
    pub(super) unbound_bytes: AtomicUsize,
}

impl Slabs {
    pub(super) fn new(device: &Device, settings: &Settings) -> Self {
        let memlock = device.limits.counts_as_memlock().then(limits::memlock).flatten();
        let pinnable = device.budget.limit().min(memlock.unwrap_or(usize::MAX));
        let largest = (pinnable / 16).min(LARGEST_SLAB).min(device.limits.max_region_len());
        let wanted = match settings.huge_pages {
            HugePages::Auto => huge_pages().transparent,
            HugePages::Always => true,
            HugePages::Never => false,
        };
        let huge_page = Some(huge_pages().size).filter(|&size| wanted && size <= largest);
        Self {
            pinnable,
            largest: largest / page_size() * page_size(),
            huge_page,
            ..Self::default()
        }
    }

    /// The most bytes in a batch. A thread keeps up to two batches of each class, and one buffer.
    pub(super) fn batch_bytes(&self) -> usize {
        (self.pinnable / 64).min(4 << 20)
    }

    fn totals(&self, slab: &Slab) -> [(&AtomicUsize, usize); 3] {
        let (len, Placement { huge, bound }) = (slab.share.range().len(), slab.placement);
        let (huge, unbound) = (len * usize::from(huge), len * usize::from(!bound));
        [(&self.count, 1), (&self.huge_bytes, huge), (&self.unbound_bytes, unbound)]
    }

    pub(super) fn note_added(&self, slab: &Slab) {
        for (total, part) in self.totals(slab) {
            total.fetch_add(part, Relaxed);
        }
    }

    pub(super) fn note_removed(&self, slab: &Slab) {
        for (total, part) in self.totals(slab) {
            total.fetch_sub(part, Relaxed);
        }
        self.removals.fetch_add(1, Relaxed);
    }
}

/// The shape of a slab.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    len: usize,
    buffers: usize,
    huge: bool,
}

/// Whether a registration may take others' idle regions.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effort {
    Gentle,
    Reclaim,
}

impl Stock {
    /// A slab of about `bytes` for a class, which may have `most` more buffers.
    fn plan(&self, size: usize, bytes: usize, most: usize) -> Plan {
        let shape = |len: usize, huge| Plan {
            len,
            buffers: (len / size).min(most).min(MAX_OFFSET.div_ceil(size)),
            huge,
        };
        let used = (bytes.min(self.slabs.largest) / size).clamp(1, most) * size;
        let always = self.settings.huge_pages == HugePages::Always && bytes > 0;
        let huge = self.slabs.huge_page.filter(|&page| always || bytes.max(used) >= page);
        huge.map(|page| shape(used.next_multiple_of(page), true))
            .filter(|plan| always || plan.len - plan.buffers * size <= plan.len / 8)
            .filter(|plan| plan.len <= self.device().limits.max_region_len())
            .unwrap_or_else(|| shape(used.next_multiple_of(page_size()), false))
    }

    /// What that many bytes of whole pages would cost.
    pub(super) fn cost(&self, len: usize) -> Result<usize> {
        self.device().cost(page_size(), len.next_multiple_of(page_size()))
    }

    /// Adds a slab that costs at most `allowed`, if one can, and returns its first buffer. The caller
    /// holds the class's `growing` lock, and has seen that it is below its limit.
    pub(super) fn grow(&self, class: usize, allowed: usize, effort: Effort) -> Result<Lease> {
        let (device, bin) = (self.device(), self.near_bin(class));
        let total = self.classes[class].total.load(Relaxed);
        let most = self.classes[class].limit - total;
        // Once half of the registrar's regions are taken, the rest must go further.
        let scarce = device.regions() >= device.limits.max_regions() / 2;
        let mut bytes =
            if scarce { self.slabs.largest } else { (total * bin.size).max(FIRST_SLAB) };
        // Room is made for a whole slab, or slabs would get smaller each time that they change
        // hands. If that fails, nothing idle is left, and the sizes between need not ask again.
        let mut between = effort;
        loop {
            let plan = self.plan(bin.size, bytes, most);
            let effort = if bytes == 0 { effort } else { between };
            let room =
                if effort == Effort::Reclaim { allowed } else { allowed.min(self.account.room()) };
            if bytes == 0 || self.cost(plan.len)? <= room {
                match self.add_slab(bin, class, plan, effort, 1) {
                    Err(error) if error.kind() == ErrorKind::Exhausted && bytes > 0 => {
                        between = Effort::Gentle
                    }
                    result => return result,
                }
            }
            bytes = Some(bytes.min(plan.len) / 2).filter(|&half| half > bin.size).unwrap_or(0);
        }
    }

    /// Makes slabs until the class has `buffers`. Nobody else has the pool yet.
    pub(super) fn preallocate(&self, class: usize, buffers: usize) -> Result<()> {
        let (bin, state) = (self.near_bin(class), &self.classes[class]);
        while let missing @ 1.. = buffers.saturating_sub(state.total.load(Relaxed)) {
            let mut plan = self.plan(bin.size, missing * bin.size, missing);
            // Padding to whole huge pages would take room that the next class may need.
            if self.settings.huge_pages != HugePages::Always
                || self.cost(plan.len)? > self.account.room()
            {
                plan.len = (plan.buffers * bin.size).next_multiple_of(page_size());
            }
            self.add_slab(bin, class, plan, Effort::Reclaim, 0)?;
        }
        Ok(())
    }

    /// A registration of its own for one buffer.
    pub(super) fn temporary(&self, class: usize, len: usize) -> Result<Lease> {
        let len = len.max(1).next_multiple_of(page_size());
        let huge = self.slabs.huge_page.is_some_and(|page| len >= page);
        let bin = self.near_bin(self.classes.len() - 1);
        self.add_slab(bin, class, Plan { len, buffers: 1, huge }, Effort::Reclaim, 1)
    }

    /// Returns the slab's first buffer, which is the caller's only if `keep` is 1.
    fn add_slab(
        &self,
        bin: &Bin,
        class: usize,
        plan: Plan,
        effort: Effort,
        keep: usize,
    ) -> Result<Lease> {
        let device = &self.domain.device;
        device.check_thread()?;
        let (mapping, placement) = self.map(plan)?;
        if !crate::settings::overrides().core_dump {
            // A kernel that refuses writes no dumps.
            let _ = mapping.keep_out_of_dumps();
        }
        if self.settings.wipe_on_fork
            && let Err(error) = mapping.wipe_on_fork()
        {
            say!(Warn, "a fork will copy a slab of {}: {error}", ByteSize(plan.len));
        }
        let request = PinRequest::owning(&self.account, mapping, self.settings.access);
        let pinned = match effort {
            Effort::Gentle => device.try_pin(request)?,
            Effort::Reclaim => device.pin(request)?,
        };
        let short = bin.size != 0 && plan.buffers < plan.len / bin.size;
        let tag = ptr::from_ref(bin).addr() + if short { SHORT } else { 0 };
        let share = Share::new(device, pinned, tag);
        let lease = self.lease(Entry::new(share.region(), 0), bin);
        let bin = self.bin_index(share.tag()).expect("the bin is this pool's");
        let (buffers, in_use) = (plan.buffers, Box::default());
        let mut slab = Slab { share, bin, class, buffers, idle: 0, placement, in_use };
        if self.settings.checked {
            self.start_checking(&mut slab, keep);
        }
        self.domain.list(&slab.share);
        self.books().add(slab, keep);
        device.budget.queue().wake();
        Ok(lease)
    }

    /// The place in `bins` of the bin at that address. A slab's region has it as its tag.
    pub(super) fn bin_index(&self, address: usize) -> Option<usize> {
        let index = address.checked_sub(self.bins.as_ptr().addr())? / size_of::<Bin>();
        (index < self.bins.len()).then_some(index)
    }

    /// The buffer that starts at `address`, which is inside `slab`, if one of this pool's does.
    pub(super) fn buffer_at(&self, slab: &RawHold, address: usize) -> Option<Lease> {
        let bin = &self.bins[self.bin_index(slab.tag())?];
        let buffers = match bin.size {
            0 => 1,
            size if slab.tag() & SHORT == 0 => slab.range().len() / size,
            _ => self.books().books.slabs.get(&Entry::new(slab.region(), 0).slab())?.buffers,
        };
        let offset = address - slab.range().start;
        let starts_one = offset.is_multiple_of(bin.size) && offset / bin.size.max(1) < buffers;
        starts_one.then(|| self.lease(Entry::new(slab.region(), offset), bin))
    }

    fn map(&self, Plan { len, huge, .. }: Plan) -> Result<(Mapping, Placement)> {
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
            (mapping, Placement { huge, bound: placed.is_ok() })
        };
        if let Some(page) = self.slabs.huge_page.filter(|&page| huge && len >= page) {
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
