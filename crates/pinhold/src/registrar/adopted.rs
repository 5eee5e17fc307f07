//! What the registrars that work through another library's object have in common.

use std::ops::Range;
use std::{io, mem};

use super::failure::refuse_if_forked;
use super::{access::Access, interface::Registrar, limits::Limits};
use crate::runtime::callback::say;
use crate::runtime::fork::Generation;
use crate::sys::map::Mapping;
use crate::sys::page_size;
use crate::{Error, ErrorKind, Result};

/// Keeps the library's object alive, and knows which process it belongs to.
pub(super) struct Adoption {
    /// `None` only in `drop`.
    keep_alive: Option<Box<dyn Send + Sync>>,
    made_in: Generation,
    what: &'static str,
}

impl Adoption {
    pub(super) fn new(what: &'static str, keep_alive: impl Send + Sync + 'static) -> Self {
        Self { keep_alive: Some(Box::new(keep_alive)), made_in: Generation::current(), what }
    }

    /// Refuses a forked child, and a thread whose call would be a data race inside the library.
    pub(super) fn check_caller(&self, limits: &Limits) -> io::Result<()> {
        refuse_if_forked(self.made_in, self.what)?;
        if limits.allows_this_thread() {
            return Ok(());
        }
        let what = self.what;
        Err(io::Error::other(format!("the {what} is not thread-safe. Call on its own thread")))
    }
}

impl Drop for Adoption {
    fn drop(&mut self) {
        if !self.made_in.is_current() {
            // Dropping it might close the parent's object.
            mem::forget(self.keep_alive.take());
        }
    }
}

/// What to do if the library has a registration cache of its own.
#[derive(Clone, Copy)]
pub(super) enum IfCached {
    Refuse,
    Warn,
}

/// How to find a library's own cache. Its settings do not tell: a program can change them in ways
/// that nothing reports, and most transports have no cache whatever they say.
pub(super) struct CacheTest<K> {
    /// The rights that give a region a key to compare.
    pub(super) access: Access,
    /// Whether two keys name the same registration.
    pub(super) alike: fn(&K, &K) -> bool,
    /// How to turn the cache off.
    pub(super) fix: &'static str,
}

impl<K> CacheTest<K> {
    /// Returns whether `registrar` has a cache behind it, unless that is to be refused.
    pub(super) fn run(&self, registrar: &impl Registrar<Key = K>, then: IfCached) -> Result<bool> {
        let name = registrar.name();
        let is_cached = self.is_cached(registrar).map_err(|error| {
            let message = format!("cannot register a few pages with {name} as a trial: {error}.");
            Error::caused(ErrorKind::Registrar, message, &error)
        })?;
        if is_cached {
            let message = format!(
                "{name} has a registration cache of its own, which keeps what pinhold deregisters: \
                 peers keep their access after `revoke`, and more is pinned than the budget says. \
                 {}",
                self.fix
            );
            match then {
                IfCached::Refuse => return Err(Error::invalid(message)),
                IfCached::Warn => say!(Warn, "{message}"),
            }
        }
        Ok(is_cached)
    }

    /// A cache gives a part of a region the key of the whole. So does a transport that has no
    /// keys, but it gives that key to a region elsewhere too.
    fn is_cached(&self, registrar: &impl Registrar<Key = K>) -> io::Result<bool> {
        let memory = Mapping::anonymous(4 * page_size())?;
        let span = |pages: &Range<usize>| {
            // SAFETY: every range below lies inside the mapping.
            (unsafe { memory.start().add(pages.start * page_size()) }, pages.len() * page_size())
        };
        let (ranges, mut keys) = ([0..2, 1..2, 3..4], Vec::new());
        let mut outcome = ranges.iter().map(span).try_for_each(|(start, len)| {
            // SAFETY: the pages are ours, hold only zeroes, and outlive the keys.
            unsafe { registrar.register(start, len, self.access) }.map(|key| keys.push(key))
        });
        let is_cached = matches!(&keys[..], [whole, part, elsewhere]
            if (self.alike)(whole, part) && !(self.alike)(whole, elsewhere));
        for ((start, len), key) in ranges.iter().map(span).zip(keys) {
            // SAFETY: the key was made above, for this range.
            outcome = outcome.and(unsafe { registrar.deregister(start, len, key) });
        }
        outcome.map(|()| is_cached)
    }
}
