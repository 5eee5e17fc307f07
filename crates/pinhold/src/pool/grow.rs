//! Adding slabs to a pool: planning, mapping, registering and listing them.

use std::sync::atomic::Ordering::Relaxed;

use super::lease::Lease;
use super::lookup::slab_tag;
use super::plan::SlabPlan;
use super::slab::PoolSlab;
use super::stock::{Bin, Stock};
use crate::domain::{PinRequest, Share};
use crate::runtime::callback::say;
use crate::sys::page_size;
use crate::{ByteSize, ErrorKind, HugePages, Result};

/// The size of a class's first slab. Each later slab doubles the class.
const FIRST_SLAB: usize = 64 << 10;

/// Whether a registration may take others' idle regions.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MayReclaim {
    No,
    Yes,
}

impl Stock {
    /// What the whole pages for `len` bytes would cost against the budget.
    pub(super) fn cost_of(&self, len: usize) -> Result<usize> {
        self.device().cost(page_size(), len.next_multiple_of(page_size()))
    }

    /// Adds a slab and returns its first buffer. A slab of several buffers costs at most `allowed`.
    /// The caller holds the class's `growing` lock, and has seen the class below its limit.
    pub(super) fn grow(&self, class: usize, allowed: usize, reclaim: MayReclaim) -> Result<Lease> {
        let (device, bin) = (self.device(), self.near_bin(class));
        let total = self.classes[class].total.load(Relaxed);
        let most = self.classes[class].limit - total;
        // Once half of the registrar's regions are taken, each further slab is as large as can be.
        let scarce = device.regions() >= device.limits.max_regions() / 2;
        let mut bytes =
            if scarce { self.planner.largest } else { (total * bin.size).max(FIRST_SLAB) };
        // Reclaim for a whole slab, or slabs would shrink each time that their room changes hands.
        // If that fails, nothing idle is left, so only the last try, for one buffer, asks again.
        let mut between = reclaim;
        loop {
            let plan = self.planner.plan(bin.size, bytes, most);
            let reclaim = if bytes == 0 { reclaim } else { between };
            let room = if reclaim == MayReclaim::Yes { allowed } else { self.account.room() };
            if bytes == 0 || self.cost_of(plan.len)? <= room.min(allowed) {
                match self.add_slab(bin, class, plan, reclaim, 1) {
                    Err(error) if error.kind() == ErrorKind::Exhausted && bytes > 0 => {
                        between = MayReclaim::No
                    }
                    result => return result,
                }
            }
            bytes = Some(bytes.min(plan.len) / 2).filter(|&half| half > bin.size).unwrap_or(0);
        }
    }

    /// Makes slabs until the class has `buffers`. Nobody else has the pool yet.
    pub(super) fn add_preallocated(&self, class: usize, buffers: usize) -> Result<()> {
        let (bin, state) = (self.near_bin(class), &self.classes[class]);
        while let missing @ 1.. = buffers.saturating_sub(state.total.load(Relaxed)) {
            let mut plan = self.planner.plan(bin.size, missing * bin.size, missing);
            // Padding to whole huge pages would take room that the next class may need.
            if self.settings.huge_pages != HugePages::Always
                || self.cost_of(plan.len)? > self.account.room()
            {
                plan.len = (plan.buffers * bin.size).next_multiple_of(page_size());
            }
            self.add_slab(bin, class, plan, MayReclaim::Yes, 0)?;
        }
        Ok(())
    }

    /// Registers a temporary buffer, which is a slab of its own.
    pub(super) fn add_temporary(&self, class: usize, len: usize) -> Result<Lease> {
        let len = len.max(1).next_multiple_of(page_size());
        let huge = self.planner.huge_page.is_some_and(|page| len >= page);
        let bin = self.near_bin(self.classes.len() - 1);
        self.add_slab(bin, class, SlabPlan { len, buffers: 1, huge }, MayReclaim::Yes, 1)
    }

    /// Adds one slab. Returns its first buffer, which is the caller's only if `keep` is 1.
    fn add_slab(
        &self,
        bin: &Bin,
        class: usize,
        plan: SlabPlan,
        reclaim: MayReclaim,
        keep: usize,
    ) -> Result<Lease> {
        let device = &self.domain.device;
        device.check_thread()?;
        let (mapping, pages) = self.planner.map(plan)?;
        if !crate::settings::overrides().core_dump {
            // A kernel that refuses this advice writes no core dumps at all.
            let _ = mapping.keep_out_of_dumps();
        }
        if self.settings.wipe_on_fork
            && let Err(error) = mapping.wipe_on_fork()
        {
            say!(Warn, "a fork will copy a slab of {}: {error}", ByteSize(plan.len));
        }
        let request = PinRequest::owning(&self.account, mapping, self.settings.access);
        let pinned = match reclaim {
            MayReclaim::No => device.try_pin(request)?,
            MayReclaim::Yes => device.pin(request)?,
        };
        let share = Share::new(device, pinned, slab_tag(bin, plan));
        let index = self.bin_index(share.tag()).expect("the bin is this pool's");
        let (size, buffers, (takers, backfilled)) = (bin.size, plan.buffers, Default::default());
        let mut slab = PoolSlab {
            share,
            bin: index,
            class,
            size,
            buffers,
            idle: 0,
            backfilled,
            pages,
            takers,
        };
        if self.settings.checked {
            slab.start_checking(keep);
        }
        let lease = self.lease(slab.buffer(0), bin);
        self.domain.list(&slab.share);
        self.books().add(slab, keep);
        device.budget.queue().wake();
        Ok(lease)
    }
}
