//! Any number of registrars of one type.

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::fan_out::FanOut;
use super::setback::{Setback, attempt};
use crate::registrar::{access::Access, interface::Registrar, limits::Limits};
use crate::{Error, Result};

/// Registers every region with each registrar of a list, such as a machine's NICs, or with none.
///
/// The key holds their keys, in the list's order. The tightest of each limit applies, and their
/// costs add up. A [`Subset`](super::Subset) uses only some of them for each region.
///
/// It calls the members in parallel, on threads that last for one call. It calls them in turn for
/// regions of a size at which they have proved quick, and if any of them is tied to a thread.
///
/// ```no_run
/// use pinhold::registrar::{Several, Verbs};
///
/// let devices = Verbs::devices()?;
/// let nics = devices.iter().map(|device| Verbs::open(device.name()));
/// let registrar = Several::new(nics.collect::<Result<Vec<_>, _>>()?)?;
/// # Ok::<(), pinhold::Error>(())
/// ```
#[derive(Debug)]
pub struct Several<R> {
    members: Vec<R>,
    name: String,
    limits: Limits,
    is_parallel: bool,
    registering: FanOut,
    deregistering: FanOut,
}

impl<R: Registrar> Several<R> {
    /// Combines `members`.
    ///
    /// # Errors
    ///
    /// If there are none, or two must be called on different threads.
    pub fn new(members: impl IntoIterator<Item = R>) -> Result<Self> {
        let members = Vec::from_iter(members);
        if members.is_empty() {
            return Err(Error::invalid("cannot combine no registrars: give at least one."));
        }
        let limits = Limits::joint(members.iter().map(R::limits))?;
        let name = members.iter().map(R::name).collect::<Vec<_>>().join(" + ");
        let is_parallel = members.len() > 1 && !limits.is_single_threaded();
        let (registering, deregistering) = Default::default();
        Ok(Self { members, name, limits, is_parallel, registering, deregistering })
    }

    /// Calls the members one after another on the calling thread, and never starts a thread.
    #[must_use]
    pub fn in_turn(self) -> Self {
        Self { is_parallel: false, ..self }
    }

    /// The registrars, in the order of their keys.
    pub fn members(&self) -> &[R] {
        &self.members
    }

    /// Registers with the members at these rising indexes, or with none. Keys come in that order.
    ///
    /// # Safety
    ///
    /// As for [`Registrar::register`].
    pub(super) unsafe fn register_with(
        &self,
        chosen: Vec<usize>,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<Vec<(usize, R::Key)>> {
        let (start, first_failed) = (Address(start), AtomicUsize::new(usize::MAX));
        let register = |index: usize| {
            // Members before a failed one are always called, so the error is that of calls in turn,
            // however the threads run. Relaxed: it only spares calls that would be rolled back.
            (index < first_failed.load(Relaxed)).then(|| {
                // SAFETY: the caller's guarantee covers each member.
                let call = || unsafe { self.members[index].register(start.get(), len, access) };
                attempt(call)
                    .map(|key| (index, key))
                    .inspect_err(|_| _ = first_failed.fetch_min(index, Relaxed))
            })
        };
        let (mut keys, mut first_setback) = (Vec::with_capacity(chosen.len()), None);
        let mut left_behind = Ok(());
        for outcome in self.each(&self.registering, chosen, len, register).into_iter().flatten() {
            match outcome {
                Ok(key) => keys.push(key),
                Err(setback) if first_setback.is_none() => first_setback = Some(setback),
                Err(setback) if setback.left_something_registered() => left_behind = Err(setback),
                Err(_) => {}
            }
        }
        let Some(setback) = first_setback else { return Ok(keys) };
        // SAFETY: these are the keys that the other members have just made.
        Err(setback.after(unsafe { self.give_back(keys, start.get(), len) }.and(left_behind)))
    }

    fn each<J: Send, T: Send>(
        &self,
        fan_out: &FanOut,
        jobs: Vec<J>,
        len: usize,
        call: impl Fn(J) -> T + Sync,
    ) -> Vec<T> {
        match self.is_parallel {
            true => fan_out.each(jobs, len, call),
            false => jobs.into_iter().map(call).collect(),
        }
    }

    /// Gives every key back, even after one has failed.
    ///
    /// # Safety
    ///
    /// Each key came from the member at its index, for this range.
    pub(super) unsafe fn give_back(
        &self,
        keys: Vec<(usize, R::Key)>,
        start: NonNull<u8>,
        len: usize,
    ) -> Result<(), Setback> {
        let start = Address(start);
        let deregister = |(index, key): (usize, R::Key)| {
            // SAFETY: the caller guarantees that this member made this key for this range.
            attempt(|| unsafe { self.members[index].deregister(start.get(), len, key) })
        };
        let last_first = keys.into_iter().rev().collect();
        self.each(&self.deregistering, last_first, len, deregister).into_iter().collect()
    }
}

/// The start of a region, which helpers only pass on.
struct Address(NonNull<u8>);

// SAFETY: a registrar may be given a region's address on any thread that its limits allow.
unsafe impl Sync for Address {}

impl Address {
    fn get(&self) -> NonNull<u8> {
        self.0
    }
}

impl<R: Registrar> Registrar for Several<R> {
    type Key = Box<[R::Key]>;

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<Self::Key> {
        let all = Vec::from_iter(0..self.members.len());
        // SAFETY: the caller keeps the same contract.
        let keys = unsafe { self.register_with(all, start, len, access) }?;
        Ok(keys.into_iter().map(|(_, key)| key).collect())
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: Self::Key) -> io::Result<()> {
        let keys = key.into_iter().enumerate().collect();
        // SAFETY: the caller guarantees that `register` made these keys for this range.
        unsafe { self.give_back(keys, start, len) }.map_err(Setback::pass_on)
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn cost(&self, start: usize, len: usize) -> usize {
        self.members.iter().map(|member| member.cost(start, len)).fold(0, usize::saturating_add)
    }
}
