//! Any number of registrars of one type.

use std::io;
use std::ptr::NonNull;

use super::setback::{Setback, attempt};
use crate::registrar::{access::Access, interface::Registrar, limits::Limits};
use crate::{Error, Result};

/// Registers every region with each registrar of a list, such as a machine's NICs, or with none.
///
/// The key holds their keys, in the list's order. The tightest of each limit applies, and their
/// costs add up.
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

    /// Gives every key back, last first, even after one has failed.
    ///
    /// # Safety
    ///
    /// `keys` came from the first members, in order, for this range.
    unsafe fn give_back(
        &self,
        start: NonNull<u8>,
        len: usize,
        keys: Vec<R::Key>,
    ) -> Result<(), Setback> {
        let mut outcome = Ok(());
        for (member, key) in self.members.iter().zip(keys).rev() {
            // SAFETY: the caller guarantees that this member made this key for this range.
            outcome = outcome.and(attempt(|| unsafe { member.deregister(start, len, key) }));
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
        let mut keys = Vec::with_capacity(self.members.len());
        for member in &self.members {
            // SAFETY: the caller's guarantee covers each member.
            match attempt(|| unsafe { member.register(start, len, access) }) {
                Ok(key) => keys.push(key),
                Err(setback) => {
                    // SAFETY: these are the keys that the earlier members have just made.
                    return Err(setback.after(unsafe { self.give_back(start, len, keys) }));
                }
            }
        }
        Ok(keys.into())
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: Self::Key) -> io::Result<()> {
        // SAFETY: the caller guarantees that `register` made these keys for this range.
        unsafe { self.give_back(start, len, key.into()) }.map_err(Setback::pass_on)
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
