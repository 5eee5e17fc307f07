//! The domain as its users see it.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::budget::{Account, Budget, Order};
use super::core::{DomainCore, checked_range};
use super::device::{Device, FORKED};
use super::hold::Hold;
use super::table::AddressTable;
use crate::registrar::Typed;
use crate::snapshot::snapshot;
use crate::sys::page_size;
use crate::{Access, ByteSize, Error, Registrar, Result};

/// One registrar, one budget of pinned bytes, and one table from any address to its region and
/// key. Pools and caches are built on it. Clones are the same domain.
///
/// The registrar is dropped when the domain and all its regions have ended. In a forked child, an
/// inherited domain refuses every request and deregisters nothing.
pub struct Domain<R: Registrar> {
    pub(crate) core: Arc<DomainCore>,
    _registrar: Typed<R>,
}

/// The settings of a [`Domain`].
#[must_use]
pub struct DomainBuilder<R: Registrar> {
    registrar: R,
    budget: Option<Budget>,
}

impl<R: Registrar> DomainBuilder<R> {
    /// The most bytes that may be pinned. The default is that of [`Budget::default`].
    pub fn budget(self, bytes: usize) -> Self {
        self.shared_budget(&Budget::new(bytes))
    }

    /// Counts against a budget that other domains use too. Under pressure, each then gives up its
    /// idle regions for the others.
    pub fn shared_budget(self, budget: &Budget) -> Self {
        Self { budget: Some(budget.clone()), ..self }
    }

    /// Builds the domain. It registers nothing yet.
    pub fn build(self) -> Result<Domain<R>> {
        crate::settings::check()?;
        if self.budget.as_ref().is_some_and(Budget::is_inherited) {
            return Err(FORKED);
        }
        if let Some(budget) = self.budget.as_ref().filter(|budget| budget.limit() < page_size()) {
            return Err(Error::invalid(format!(
                "a budget of {} cannot hold even one page of {}. Raise it.",
                ByteSize(budget.limit()),
                ByteSize(page_size())
            )));
        }
        let device = Arc::new(Device::new(self.registrar, self.budget)?);
        let table =
            AddressTable::new().map_err(|error| Error::no_memory("a domain's table", &error))?;
        if device.limits.is_single_threaded() {
            device.budget.add_tenant(Order::First, Arc::downgrade(&device) as _);
        }
        let account = Account::new(&device.budget);
        let core = DomainCore {
            table,
            exact: Default::default(),
            mirrors: Default::default(),
            id: device.id,
            device,
            account,
            explicit_regions: 0.into(),
        };
        Ok(Domain { core: Arc::new(core), _registrar: PhantomData })
    }
}

impl<R: Registrar> Domain<R> {
    /// Starts to build a domain on `registrar`.
    pub fn builder(registrar: R) -> DomainBuilder<R> {
        DomainBuilder { registrar, budget: None }
    }

    /// The registrar.
    pub fn registrar(&self) -> &R {
        self.core.device.registrar().downcast_ref().expect("it was built from an `R`")
    }

    /// The budget.
    pub fn budget(&self) -> &Budget {
        &self.core.device.budget
    }

    /// A hold on a region that has all `len` bytes at `start` and allows `access`, if there is
    /// one: of a pool, an arena, a registration or a cache, whose entries pass the checks of a hit.
    /// It never registers. A length of 0 asks about the byte at `start`.
    ///
    /// The key is valid at `start`. An arena's view has none there: use [`Domain::locate`].
    pub fn lookup(&self, start: *const u8, len: usize, access: Access) -> Result<Option<Hold<R>>> {
        self.core.device.check_process()?;
        let range = checked_range(start, len.max(1))?;
        // SAFETY: the region is this domain's.
        Ok(self.core.find_serving(&range, access).map(|held| unsafe { Hold::new(held) }))
    }

    /// What a region of `len` bytes at `start` would cost against the budget. The range need not
    /// be mapped.
    pub fn cost(&self, start: *const u8, len: usize) -> Result<usize> {
        match checked_range(start, len)? {
            range if range.is_empty() => Ok(0),
            range => self.core.device.cost(range.start, len),
        }
    }

    /// Deregisters now what would otherwise wait: the regions of memory that was freed and, for a
    /// registrar that only one thread may call, those that ended on other threads. Call it on that
    /// thread from time to time, and after freeing device memory that a cache has had.
    pub fn maintain(&self) -> Result<()> {
        let device = &self.core.device;
        device.check_thread()?;
        device.tidy();
        device.run_deferred();
        Ok(())
    }

    /// The domain's statistics.
    pub fn stats(&self) -> DomainStats {
        let counts = &self.core.device.counts;
        // Relaxed: statistics.
        DomainStats {
            regions: counts.regions.load(Relaxed),
            explicit_regions: self.core.explicit_regions.load(Relaxed),
            pinned_bytes: counts.pinned_bytes.load(Relaxed),
            leaked_bytes: counts.leaked_bytes.load(Relaxed),
            deferred: counts.deferred.load(Relaxed),
            registrations: counts.registrations.load(Relaxed),
            deregistrations: counts.deregistrations.load(Relaxed),
            failures: counts.failures.load(Relaxed),
        }
    }
}

impl<R: Registrar> Clone for Domain<R> {
    fn clone(&self) -> Self {
        Self { core: self.core.clone(), _registrar: PhantomData }
    }
}

impl<R: Registrar> fmt::Debug for Domain<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut domain = f.debug_struct("Domain");
        domain.field("registrar", &self.core.device.name).field("budget", self.budget()).finish()
    }
}

impl<R: Registrar> fmt::Debug for DomainBuilder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DomainBuilder").field("budget", &self.budget).finish_non_exhaustive()
    }
}

snapshot! {
    /// What a domain has registered. The figures are read one after another, not at one instant.
    pub struct DomainStats {
        /// Regions that pinhold has registered and not yet deregistered.
        regions: usize,
        /// Regions of explicit registrations, and adopted ones.
        explicit_regions: usize,
        /// What this domain's regions cost against the budget.
        pinned_bytes: usize,
        /// The part of that which stays charged for good, because deregistering failed.
        leaked_bytes: usize,
        /// Deregistrations that wait for the registrar's thread.
        deferred: usize,
        /// Successful registrations so far.
        registrations: u64,
        /// Successful deregistrations so far.
        deregistrations: u64,
        /// Calls to the registrar that failed or panicked.
        failures: u64,
    }
}
