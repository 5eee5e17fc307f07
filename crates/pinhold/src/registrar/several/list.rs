//! Any number of registrars of one type.

use std::io;
use std::ptr::NonNull;

use super::setback::{Setback, attempt};
use crate::registrar::{access::Access, interface::Registrar, limits::Limits};
use crate::{Error, Result};

/// Registers every region with each registrar of a list, such as a machine's NICs, or with none.
///
/// The key holds their keys, in the list's order. The tightest of each limit applies, and their
/// costs add up. A [`Subset`](super::Subset) uses only some of them for each region.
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
        Ok(Self { members, name, limits })
    }

    /// The registrars, in the order of their keys.
    pub fn members(&self) -> &[R] {
        &self.members
    }

    /// Registers with the members at these indexes, or with none. The keys come in the same order.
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
        let mut keys = Vec::with_capacity(chosen.len());
        for index in chosen {
            // SAFETY: the caller's guarantee covers each member.
            match attempt(|| unsafe { self.members[index].register(start, len, access) }) {
                Ok(key) => keys.push((index, key)),
                Err(setback) => {
                    // SAFETY: these are the keys that the other members have just made.
                    return Err(setback.after(unsafe { self.give_back(keys, start, len) }));
                }
            }
        }
        Ok(keys)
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
        let mut outcome = Ok(());
        for (index, key) in keys.into_iter().rev() {
            // SAFETY: the caller guarantees that this member made this key for this range.
            let deregister = || unsafe { self.members[index].deregister(start, len, key) };
            outcome = outcome.and(attempt(deregister));
        }
        outcome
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
