//! A list of registrars, of which each region uses only some.

use std::ops::Range;
use std::ptr::NonNull;
use std::{fmt, io};

use super::list::Several;
use super::setback::Setback;
use crate::registrar::{access::Access, interface::Registrar, limits::Limits};

type Choose = dyn Fn(Range<usize>) -> Vec<usize> + Send + Sync;

/// Registers each region with those members of a [`Several`] that a function chooses, such as the
/// NICs on the region's NUMA node.
///
/// The key has a place for every member, which is `None` where the member was not chosen. A region
/// costs what it costs with the chosen members.
///
/// ```
/// use pinhold::Domain;
/// use pinhold::registrar::{Mlock, Several, Subset};
///
/// let members = Several::new([Mlock::new(), Mlock::new()])?;
/// // Only large regions are worth a second rail.
/// let registrar = Subset::new(members, |region| if region.len() < 1 << 20 { 0..1 } else { 0..2 });
/// let domain = Domain::builder(registrar).build()?;
/// let registered = domain.register(vec![0; 4096])?;
/// let keys = registered.registration().regions()[0].key();
/// assert!(matches!(**keys, [Some(_), None]));
/// # Ok::<(), pinhold::Error>(())
/// ```
pub struct Subset<R> {
    all: Several<R>,
    choose: Box<Choose>,
}

impl<R: Registrar> Subset<R> {
    /// `choose` gets a region's addresses, and returns the indexes of its members. To choose none,
    /// or one that does not exist, makes the registration fail.
    ///
    /// It is also asked for a region's cost, just before the registration, and must then give the
    /// same answer. A pool asks about addresses that are not mapped, to estimate a slab's cost.
    pub fn new<I: IntoIterator<Item = usize>>(
        all: Several<R>,
        choose: impl Fn(Range<usize>) -> I + Send + Sync + 'static,
    ) -> Self {
        Self { all, choose: Box::new(move |region| choose(region).into_iter().collect()) }
    }

    /// The registrars, in the order of their keys.
    pub fn members(&self) -> &[R] {
        self.all.members()
    }

    /// The indexes for a region, in order and each once.
    fn chosen(&self, start: usize, len: usize) -> Vec<usize> {
        let mut chosen = (self.choose)(start..start.saturating_add(len));
        chosen.sort_unstable();
        chosen.dedup();
        chosen
    }
}

impl<R: Registrar> Registrar for Subset<R> {
    type Key = Box<[Option<R::Key>]>;

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<Self::Key> {
        let (chosen, count) = (self.chosen(start.addr().get(), len), self.members().len());
        if chosen.last().is_none_or(|&last| last >= count) {
            let message = format!("the members {chosen:?} were chosen. Choose some of 0..{count}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let mut keys = Box::from_iter((0..count).map(|_| None));
        // SAFETY: the caller keeps the same contract.
        for (index, key) in unsafe { self.all.register_with(chosen, start, len, access) }? {
            keys[index] = Some(key);
        }
        Ok(keys)
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: Self::Key) -> io::Result<()> {
        let keys = key.into_iter().enumerate().filter_map(|(index, key)| Some((index, key?)));
        // SAFETY: the caller guarantees that `register` made these keys for this range.
        unsafe { self.all.give_back(keys.collect(), start, len) }.map_err(Setback::pass_on)
    }

    fn name(&self) -> &str {
        self.all.name()
    }

    fn limits(&self) -> Limits {
        self.all.limits()
    }

    fn cost(&self, start: usize, len: usize) -> usize {
        let chosen = self.chosen(start, len).into_iter().filter_map(|it| self.members().get(it));
        chosen.map(|member| member.cost(start, len)).fold(0, usize::saturating_add)
    }
}

impl<R: fmt::Debug> fmt::Debug for Subset<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subset").field("all", &self.all).finish_non_exhaustive()
    }
}
