//! Two registrars of different types.

use std::io;
use std::ptr::NonNull;

use super::setback::{Setback, attempt};
use crate::Result;
use crate::registrar::{access::Access, interface::Registrar, limits::Limits};

/// Registers every region with two registrars, such as a NIC and a ring, or with neither.
///
/// The key is the pair of their keys. The tighter of each limit applies, and their costs add up.
/// Either may itself be a `Both` or a [`Several`](super::Several).
///
/// ```no_run
/// use pinhold::registrar::{Both, Uring, Verbs};
///
/// let ring = io_uring::IoUring::new(64)?;
/// let registrar = Both::new(Verbs::open_first()?, Uring::new(&ring, 0..1024)?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Both<A, B> {
    first: A,
    second: B,
    name: String,
    limits: Limits,
}

impl<A: Registrar, B: Registrar> Both<A, B> {
    /// Combines the two registrars.
    ///
    /// # Errors
    ///
    /// If they must be called on different threads.
    pub fn new(first: A, second: B) -> Result<Self> {
        let limits = Limits::joint([first.limits(), second.limits()])?;
        let name = format!("{} + {}", first.name(), second.name());
        Ok(Self { first, second, name, limits })
    }

    /// The registrar of `key.0`.
    pub fn first(&self) -> &A {
        &self.first
    }

    /// The registrar of `key.1`.
    pub fn second(&self) -> &B {
        &self.second
    }
}

impl<A: Registrar, B: Registrar> Registrar for Both<A, B> {
    type Key = (A::Key, B::Key);

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<Self::Key> {
        // SAFETY: the caller's guarantee covers each member, and a key goes back to its maker.
        unsafe {
            let first = self.first.register(start, len, access)?;
            match attempt(|| self.second.register(start, len, access)) {
                Ok(second) => Ok((first, second)),
                Err(setback) => {
                    Err(setback.after(attempt(|| self.first.deregister(start, len, first))))
                }
            }
        }
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: Self::Key) -> io::Result<()> {
        // SAFETY: each key goes back to the member that made it for this range.
        unsafe {
            let second = attempt(|| self.second.deregister(start, len, key.1));
            let first = attempt(|| self.first.deregister(start, len, key.0));
            second.and(first).map_err(Setback::pass_on)
        }
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn cost(&self, start: usize, len: usize) -> usize {
        self.first.cost(start, len).saturating_add(self.second.cost(start, len))
    }
}
