//! Calling the registrar: the budget, its limits, its thread, and what its failures mean.

use std::any::Any;
use std::io;
use std::mem::{self, ManuallyDrop};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::budget::{Account, Budget, Charge, Need, RAISE_MEMLOCK, Tenant};
use super::erased::{AnyRegistrar, ErasedKey};
use super::grants::Grants;
use super::queue::Arrival;
use super::spares::Spares;
use crate::memory::limits;
use crate::registrar::{LeftRegistered, Limits, Unmarker, in_own_words};
use crate::runtime::callback::{Hush, caught, say, when_unlocked};
use crate::runtime::fork::Generation;
use crate::runtime::reentry;
use crate::sys::map::Mapping;
use crate::sys::page_size;
use crate::sys::sync::lock;
use crate::{Access, ByteSize, Error, ErrorKind, Registrar, Result};

/// How often a request tries again while others keep taking the room that it makes.
const ROUNDS: u32 = 32;

/// A range that is registered.
pub(crate) struct Pinned {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    pub(super) access: Access,
    pub(super) key: ErasedKey,
    /// `None` for an adopted region, which is neither charged nor deregistered.
    charge: Option<Charge>,
    /// The memory, if it is ours.
    mapping: Option<Mapping>,
}

// SAFETY: `start` is only an address to give to the registrar; the rest is `Send` and `Sync`.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub(super) fn adopted(start: NonNull<u8>, len: usize, access: Access, key: ErasedKey) -> Self {
        Self { start, len, access, key, charge: None, mapping: None }
    }

    pub(super) fn cost(&self) -> usize {
        self.charge.as_ref().map_or(0, |charge| charge.bytes)
    }
}

/// What to register.
pub(crate) struct PinRequest<'a> {
    account: &'a Arc<Account>,
    start: NonNull<u8>,
    len: usize,
    access: Access,
    mapping: Option<Mapping>,
}

impl<'a> PinRequest<'a> {
    /// The caller's memory.
    ///
    /// # Safety
    ///
    /// The range is mapped, not empty, and its owner allows `access` until it is deregistered.
    pub(crate) unsafe fn new(
        account: &'a Arc<Account>,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Self {
        Self { account, start, len, access, mapping: None }
    }

    /// Memory of our own, which is unmapped once it is deregistered.
    pub(crate) fn owning(account: &'a Arc<Account>, mapping: Mapping, access: Access) -> Self {
        Self { account, start: mapping.start(), len: mapping.len(), access, mapping: Some(mapping) }
    }
}

/// Why one try at registering failed.
enum PinFailure {
    /// The budget lacks room for this cost.
    Budget(usize),
    /// The registrar has as many regions as it can take.
    Regions,
    Registrar(io::Error),
    Final(Error),
}

fn means_no_room(error: &io::Error) -> bool {
    use io::ErrorKind::{OutOfMemory, QuotaExceeded, StorageFull, WouldBlock};
    matches!(error.kind(), OutOfMemory | QuotaExceeded | StorageFull | WouldBlock)
}

/// Statistics, all Relaxed. `regions` also enforces a limit, under the budget's lock.
#[derive(Default)]
pub(super) struct DeviceCounts {
    pub(super) regions: AtomicUsize,
    pub(super) pinned_bytes: AtomicUsize,
    pub(super) leaked_bytes: AtomicUsize,
    pub(super) deferred: AtomicUsize,
    pub(super) registrations: AtomicU64,
    pub(super) deregistrations: AtomicU64,
    pub(super) failures: AtomicU64,
}

/// The part of a domain that its regions keep alive.
pub(crate) struct Device {
    pub(crate) id: u64,
    pub(crate) made_in: Generation,
    pub(crate) limits: Limits,
    pub(crate) budget: Budget,
    pub(crate) name: String,
    /// The registrar's number in the wait-for graph.
    number: usize,
    pub(crate) grants: Grants,
    pub(super) counts: DeviceCounts,
    pub(super) spares: Spares,
    registrar: ManuallyDrop<Box<dyn AnyRegistrar>>,
    unmarker: Option<Unmarker>,
    /// Regions that ended on a thread that may not call the registrar.
    deferred: Mutex<Vec<Pinned>>,
}

impl Device {
    pub(super) fn new(registrar: impl Registrar, budget: Option<Budget>) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (name, limits) =
            caught(|| (registrar.name().to_owned(), registrar.limits())).map_err(|error| {
                Error::new(ErrorKind::Registrar, format!("cannot ask the registrar: {error}"))
            })?;
        if limits.max_regions() == 0 || limits.max_region_len() < page_size() {
            return Err(Error::invalid(format!(
                "the limits of {name} leave no room. It must take at least one region of a page."
            )));
        }
        Ok(Self {
            // Relaxed: it only has to be unique.
            id: NEXT_ID.fetch_add(1, Relaxed),
            made_in: Generation::current(),
            limits,
            budget: budget.unwrap_or_else(|| match limits.gpu {
                Some(gpu) => Budget::new(gpu.bytes),
                None => Budget::for_this_process(limits.counts_as_memlock()),
            }),
            number: reentry::number_of(&name),
            name,
            grants: Grants::new(&limits),
            counts: DeviceCounts::default(),
            spares: Spares::new(),
            registrar: ManuallyDrop::new(Box::new(registrar)),
            unmarker: limits.may_use_verbs.then(Unmarker::new).flatten(),
            deferred: Mutex::default(),
        })
    }

    pub(super) fn registrar(&self) -> &dyn Any {
        &**self.registrar
    }

    /// How many regions the registrar has.
    pub(crate) fn regions(&self) -> usize {
        self.counts.regions.load(Relaxed)
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if self.made_in.is_current() { Ok(()) } else { Err(FORKED) }
    }

    /// Refuses a forked child, and a registrar that calls back and so would wait for itself.
    pub(crate) fn check_caller(&self) -> Result<()> {
        self.check_process()?;
        if self.may_wait() { Ok(()) } else { Err(CALLED_BACK) }
    }

    /// Whether this thread may wait for others' calls to the registrar, and make its own.
    pub(crate) fn may_wait(&self) -> bool {
        reentry::may_enter(self.budget.id())
    }

    /// The error of a wait for another thread's call that outlasted [`Budget::patience`].
    pub(crate) fn stuck(&self) -> Error {
        let message = format!(
            "gave up after {:?} on another thread's call to {}. If that call waits for this \
             thread, the registrar has called back through it. Give this thread a domain with a \
             budget of its own.",
            self.budget.patience(),
            self.name
        );
        Error::new(ErrorKind::TimedOut, message)
    }

    /// How many calls to the registrar have failed.
    pub(crate) fn failures(&self) -> u64 {
        self.counts.failures.load(Relaxed)
    }

    /// Fails unless this thread may register now.
    pub(crate) fn check_thread(&self) -> Result<()> {
        self.check_caller()?;
        if self.limits.allows_this_thread() {
            return Ok(());
        }
        let message = format!(
            "cannot register memory on this thread: {} may be called only on the thread that made \
             it, as with a SINGLE_ISSUER ring. Preallocate or register on that thread.",
            self.name
        );
        Err(Error::new(ErrorKind::WrongThread, message))
    }

    /// Serves [`Tenant::give_up`] by calling `evict`, which retires idle regions of this domain and
    /// returns their cost.
    pub(crate) fn give_up_by(&self, need: &Need<'_>, evict: impl Fn() -> usize) -> usize {
        while self.can_help(need) {
            let (refunds, freed) = (self.budget.refunds(), evict());
            // Try again if each retired region was held just then. With no refund, the request
            // would conclude that no idle region is left.
            if freed == 0 || self.budget.refunds() != refunds {
                return freed;
            }
        }
        0
    }

    /// Whether this domain's idle regions would meet `need`, if the calling thread gave them up.
    pub(crate) fn can_help(&self, need: &Need<'_>) -> bool {
        self.limits.allows_this_thread() && need.domain.is_none_or(|id| id == self.id)
    }

    /// Whether a waiting request needs this domain's regions to end.
    pub(crate) fn is_room_awaited(&self) -> bool {
        self.budget.queue().first_hungry(self.id, Arrival::LAST, |_| true).is_some()
    }

    /// As [`Budget::room_to_keep`], for regions that later requests may share. It is unlimited
    /// if the registrar refuses overlaps, since a region that is not kept would make them fail.
    pub(crate) fn room_to_share(&self) -> usize {
        if self.limits.allows_overlap() { self.budget.room_to_keep() } else { usize::MAX }
    }

    /// Calls the registrar. Neither its panic nor any code in its error gets out of here.
    fn call<T>(&self, call: impl FnOnce(&dyn AnyRegistrar) -> io::Result<T>) -> io::Result<T> {
        let _hush = Hush::new();
        let guarded = || caught(|| call(&**self.registrar).map_err(in_own_words));
        reentry::inside_registrar(self.budget.id(), self.number, guarded)?
    }

    /// What a region would cost against the budget.
    pub(crate) fn cost(&self, start: usize, len: usize) -> Result<usize> {
        self.check_caller()?;
        self.call(|registrar| Ok(self.budget.charge_for(start, len, registrar.cost(start, len))))
            .map_err(|error| self.explain(len, PinFailure::Registrar(error)))
    }

    /// The error for a length that the registrar cannot take as one region.
    pub(crate) fn check_len(&self, len: usize) -> Result<()> {
        let most = self.limits.max_region_len();
        if len <= most {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "cannot register {} as one region: {} takes at most {}. Ask for it in parts.",
            ByteSize(len),
            self.name,
            ByteSize(most)
        )))
    }

    /// Notes that the registrar has the range. If the registrar refuses overlaps, the idle regions
    /// on the range's pages are ended first.
    fn grant(&self, start: NonNull<u8>, len: usize, access: Access) -> Result<()> {
        if self.grants.add(start, len, access) {
            return Ok(());
        }
        let needed = self.grants.needed_for(start, len);
        self.budget.tenants().for_each(|tenant| tenant.vacate(self.id, &needed));
        self.run_deferred();
        if self.grants.add(start, len, access) {
            return Ok(());
        }
        let message = format!(
            "cannot register {len} bytes at {start:p}: {} refuses overlaps, and a region in use \
             shares a page with them. Drop that one first, or register both as one range.",
            self.name
        );
        Err(Error::new(ErrorKind::Busy, message))
    }

    fn attempt(&self, request: &mut PinRequest<'_>) -> Result<Pinned, PinFailure> {
        let PinRequest { account, start, len, access, .. } = *request;
        self.check_thread().and_then(|()| self.check_len(len)).map_err(PinFailure::Final)?;
        self.run_deferred();
        let cost = self.cost(start.addr().get(), len).map_err(PinFailure::Final)?;
        self.grant(start, len, access).map_err(PinFailure::Final)?;
        let regions = &self.counts.regions;
        let mut failure = PinFailure::Budget(cost);
        let charge = account.charge(cost, || {
            failure = PinFailure::Regions;
            let one_more = |count| (count < self.limits.max_regions()).then_some(count + 1);
            regions.fetch_update(Relaxed, Relaxed, one_more).is_ok()
        });
        let charge =
            charge.ok_or(failure).inspect_err(|_| self.grants.remove(start, len, access))?;
        // SAFETY: `PinRequest`'s constructors hold the caller to this contract.
        let register = || self.call(|registrar| unsafe { registrar.register(start, len, access) });
        let _hush = Hush::new();
        match self.unmarker.map_or_else(register, |it| it.around(start, len, register)) {
            Ok(key) => {
                self.counts.registrations.fetch_add(1, Relaxed);
                self.counts.pinned_bytes.fetch_add(cost, Relaxed);
                say!(Debug, "registered {} at {start:p} with {}", ByteSize(len), self.name);
                let mapping = request.mapping.take();
                Ok(Pinned { start, len, access, key, charge: Some(charge), mapping })
            }
            Err(error) if error.get_ref().is_some_and(|inner| inner.is::<LeftRegistered>()) => {
                self.counts.pinned_bytes.fetch_add(cost, Relaxed);
                Err(PinFailure::Final(self.leak(charge, request.mapping.take(), &error)))
            }
            Err(error) => {
                self.counts.failures.fetch_add(1, Relaxed);
                self.grants.remove(start, len, access);
                regions.fetch_sub(1, Relaxed);
                charge.cancel();
                Err(PinFailure::Registrar(error))
            }
        }
    }

    /// Registers if there is room as things stand.
    pub(crate) fn try_pin(&self, mut request: PinRequest<'_>) -> Result<Pinned> {
        self.attempt(&mut request).map_err(|failure| self.explain(request.len, failure))
    }

    /// Registers, and gives up idle regions for as long as that may help. The caller holds no lock
    /// that a tenant takes.
    pub(crate) fn pin(&self, mut request: PinRequest<'_>) -> Result<Pinned> {
        let (account, len) = (request.account, request.len);
        let mut round = 0;
        loop {
            let refunds = self.budget.refunds();
            let failure = match self.attempt(&mut request) {
                Ok(pinned) => return Ok(pinned),
                Err(failure) => failure,
            };
            let need = |bytes, domain| Need { bytes, domain, account };
            let mut fits_now = false;
            match &failure {
                PinFailure::Budget(cost) if *cost <= account.ceiling() => {
                    self.budget.reclaim(|| {
                        fits_now = *cost <= account.room();
                        need(cost.saturating_sub(account.room()), None)
                    })
                }
                PinFailure::Regions => self.budget.reclaim(|| need(1, Some(self.id))),
                // The registrar does not say how much it lacks, so ask for more each time.
                PinFailure::Registrar(error) if means_no_room(error) => {
                    self.budget.reclaim(|| need(len.saturating_mul(1 << round), None));
                }
                // Another domain on the same device may have a region of freed memory here.
                PinFailure::Registrar(_) if !self.limits.allows_overlap() && round == 0 => {
                    self.tidy()
                }
                _ => round = ROUNDS,
            }
            round += 1;
            if round > ROUNDS || !fits_now && self.budget.refunds() == refunds {
                return Err(self.explain(len, failure));
            }
        }
    }

    pub(super) fn tidy(&self) {
        self.budget.tenants().for_each(|tenant| tenant.tidy());
    }

    fn explain(&self, len: usize, failure: PinFailure) -> Error {
        let (name, asked) = (&self.name, ByteSize(len));
        match failure {
            PinFailure::Final(error) => error,
            PinFailure::Budget(cost) => self.budget.refusal("pin", cost),
            PinFailure::Regions => {
                let message = format!(
                    "cannot register {asked}: {name} takes at most {} regions, and all are in use. \
                     Free something, or give it more slots.",
                    self.limits.max_regions()
                );
                Error::new(ErrorKind::Exhausted, message)
            }
            PinFailure::Registrar(error) => {
                let no_room = means_no_room(&error);
                let code = error.raw_os_error();
                let may_be_memlock = self.limits.counts_as_memlock()
                    && (matches!(code, Some(libc::EPERM | libc::EAGAIN))
                        || error.kind() == io::ErrorKind::OutOfMemory);
                let mut message = format!("cannot register {asked} with {name}: {error}.");
                if let Some(limit) = may_be_memlock.then(limits::memlock).flatten() {
                    message += &format!(
                        " By its memlock limit, this process may lock {}, and the budget has {} \
                         pinned. The kernel also counts other budgets and, for io_uring, rings and \
                         the user's other processes. {RAISE_MEMLOCK}",
                        ByteSize(limit),
                        ByteSize(self.budget.pinned())
                    );
                }
                let kind = if no_room { ErrorKind::Exhausted } else { ErrorKind::Registrar };
                Error::caused(kind, message, &error)
            }
        }
    }

    /// Ends a registration, now if this thread may call the registrar.
    pub(super) fn unpin(self: Arc<Self>, pinned: Pinned) -> Result<()> {
        if pinned.charge.is_some() && !self.limits.allows_this_thread() {
            let mut deferred = lock(&self.deferred);
            deferred.push(pinned);
            self.counts.deferred.store(deferred.len(), Relaxed);
            drop(deferred);
            // The registrar's thread may be waiting for just these bytes.
            self.budget.queue().wake();
            return Err(DEFERRED);
        }
        if pinned.charge.is_some() && !reentry::may_deregister(self.budget.id(), self.number) {
            // The registrar may hold a lock of its own, which its `deregister` would wait for.
            reentry::outside_registrars(Box::new(move || drop(self.deregister(pinned))));
            return Err(POSTPONED);
        }
        self.deregister(pinned)
    }

    fn deregister(&self, pinned: Pinned) -> Result<()> {
        let Pinned { start, len, access, key, charge, mapping } = pinned;
        let Some(charge) = charge else {
            when_unlocked("drop the key of an adopted region", || drop(key));
            return Ok(());
        };
        // SAFETY: the key came from this registrar, for this range.
        if let Err(error) = self.call(|registrar| unsafe { registrar.deregister(start, len, key) })
        {
            return Err(self.leak(charge, mapping, &error));
        }
        say!(Debug, "deregistered {} at {start:p} from {}", ByteSize(len), self.name);
        self.grants.remove(start, len, access);
        drop(mapping);
        self.counts.deregistrations.fetch_add(1, Relaxed);
        self.counts.pinned_bytes.fetch_sub(charge.bytes, Relaxed);
        self.counts.regions.fetch_sub(1, Relaxed);
        charge.refund();
        Ok(())
    }

    /// Gives up on a region that the device may still reach. Its memory stays mapped and charged.
    fn leak(&self, charge: Charge, mapping: Option<Mapping>, cause: &io::Error) -> Error {
        mem::forget(mapping);
        self.counts.failures.fetch_add(1, Relaxed);
        self.counts.leaked_bytes.fetch_add(charge.bytes, Relaxed);
        let message = format!(
            "cannot deregister {} from {}: {cause}. Those bytes stay charged to the budget.",
            ByteSize(charge.bytes),
            self.name
        );
        say!(Error, "{message}");
        charge.forfeit();
        Error::caused(ErrorKind::Registrar, message, cause)
    }

    /// Runs the deregistrations that waited for the registrar's thread, if this is it.
    pub(crate) fn run_deferred(&self) {
        if self.is_own_thread() && self.may_wait() {
            self.deregister_deferred();
        }
    }

    fn is_own_thread(&self) -> bool {
        self.limits.is_single_threaded() && self.limits.allows_this_thread()
    }

    /// Returns the cost of the regions that it deregistered.
    fn deregister_deferred(&self) -> usize {
        let mut deferred = lock(&self.deferred);
        let due = mem::take(&mut *deferred);
        self.counts.deferred.store(0, Relaxed);
        drop(deferred);
        // A failure is logged and counted, and is no fault of the caller's request.
        let freed =
            |pinned: Pinned| Some(pinned.cost()).filter(|_| self.deregister(pinned).is_ok());
        due.into_iter().filter_map(freed).sum()
    }
}

/// Any domain on the budget can have the deferred regions ended, if it asks on the right thread.
impl Tenant for Device {
    fn give_up(&self, need: &Need<'_>) -> usize {
        if self.can_help(need) { self.deregister_deferred() } else { 0 }
    }
}

pub(super) const FORKED: Error = Error::fixed(&(
    ErrorKind::Forked,
    "this domain or budget was inherited through fork, and its device is still the parent's. Build \
     a new one, with its own registrar, in the child.",
));

const CALLED_BACK: Error = Error::fixed(&(
    ErrorKind::InvalidInput,
    "a registrar called back for memory of a budget that is waiting for it, which would deadlock. \
     Give it a domain with a budget of its own, whose registrar calls no other.",
));

const POSTPONED: Error = Error::fixed(&(
    ErrorKind::Busy,
    "the region is not deregistered yet: a registrar called back to end it, so it ends when that \
     registrar returns.",
));

const DEFERRED: Error = Error::fixed(&(
    ErrorKind::WrongThread,
    "the region is not deregistered yet: only the registrar's own thread may do that. Call \
     `Domain::maintain` there.",
));

impl Drop for Device {
    fn drop(&mut self) {
        let ours = self.made_in.is_current();
        if ours && self.is_own_thread() {
            self.deregister_deferred();
        }
        let left = mem::take(self.deferred.get_mut().unwrap_or_else(|error| error.into_inner()));
        if ours && !left.is_empty() {
            say!(
                Warn,
                "{} regions stay registered with {}: the last use of its domain ended on another \
                 thread than the registrar's",
                left.len(),
                self.name
            );
        }
        left.into_iter().for_each(mem::forget);
        // In a child, the registrar's destructor could act on the parent's ring or device.
        if ours {
            // SAFETY: this is the field's last use.
            let registrar = unsafe { ManuallyDrop::take(&mut self.registrar) };
            when_unlocked("drop a registrar", || drop(registrar));
        }
    }
}
