//! Read-only mappings of memory that a domain registers at another address.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock};

#[derive(Clone, PartialEq)]
pub(crate) struct Mirror {
    pub(crate) range: Range<usize>,
    /// The address of the same bytes in the mapping that is registered.
    pub(crate) original: usize,
}

#[derive(Default)]
pub(crate) struct Mirrors {
    list: RwLock<Vec<Mirror>>,
    /// The list's length, which spares a domain without mirrors the lock. Relaxed: whoever has an
    /// address in a mirror has heard of it from the thread that added it.
    len: AtomicUsize,
}

impl Mirrors {
    fn change(&self, change: impl FnOnce(&mut Vec<Mirror>)) {
        let mut list = self.list.write().unwrap_or_else(PoisonError::into_inner);
        change(&mut list);
        self.len.store(list.len(), Relaxed);
    }

    /// The caller keeps both mappings until [`Mirrors::remove`].
    pub(crate) fn add(&self, mirror: Mirror) {
        self.change(|list| list.push(mirror));
    }

    /// Undoes one [`Mirrors::add`].
    pub(crate) fn remove(&self, mirror: &Mirror) {
        self.change(|list| {
            let index = list.iter().position(|it| it == mirror).expect("it was added");
            list.swap_remove(index);
        });
    }

    /// Where the bytes of `range` are registered, if a mirror has all of them.
    pub(super) fn original(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let list = (self.len.load(Relaxed) > 0).then(|| self.list.read())?;
        let list = list.unwrap_or_else(PoisonError::into_inner);
        let has = |it: &&Mirror| it.range.start <= range.start && range.end <= it.range.end;
        let start = list.iter().find(has).map(|it| it.original + (range.start - it.range.start))?;
        Some(start..start + range.len())
    }
}
