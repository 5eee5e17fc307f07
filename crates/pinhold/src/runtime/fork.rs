//! Noticing that this process is a forked child.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

static FORKS: AtomicU64 = AtomicU64::new(0);

type ForkHandler = unsafe extern "C" fn();

/// Handlers for `pthread_atfork`, which are added at first need.
pub(crate) struct ForkHandlers([Option<ForkHandler>; 3], AtomicBool);

impl ForkHandlers {
    /// # Safety
    ///
    /// The handlers are safe to run around any fork, also twice.
    pub(crate) const unsafe fn new(
        before: Option<ForkHandler>,
        in_parent: Option<ForkHandler>,
        in_child: ForkHandler,
    ) -> Self {
        Self([before, in_parent, Some(in_child)], AtomicBool::new(false))
    }

    /// Says whether they are added. A fork could leave a `Once` locked, so racing threads each add them.
    pub(crate) fn add(&self) -> bool {
        let Self([before, in_parent, in_child], added) = self;
        // Acquire and Release: a thread that reads `true` comes after the handlers were added.
        // SAFETY: by the contract of `new`.
        added.load(Acquire)
            || unsafe { libc::pthread_atfork(*before, *in_parent, *in_child) } == 0 && {
                added.store(true, Release);
                true
            }
    }
}

/// Which process, in a line of forks, made something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u64);

impl Generation {
    /// This process's generation.
    pub(crate) fn current() -> Self {
        // SAFETY: the handler only touches atomics and a constant thread-local.
        static HANDLERS: ForkHandlers = unsafe { ForkHandlers::new(None, None, in_child) };
        HANDLERS.add();
        // Relaxed: it changes only in a child that has a single thread.
        Self(FORKS.load(Relaxed))
    }

    /// Whether this is still the process that called [`Generation::current`].
    #[inline]
    pub(crate) fn is_current(self) -> bool {
        // Relaxed: as in `current`.
        self.0 == FORKS.load(Relaxed)
    }
}

extern "C" fn in_child() {
    // Relaxed: the child has one thread.
    FORKS.fetch_add(1, Relaxed);
    super::thread::forget_after_fork();
}

/// A value that starts afresh in a forked child, where the parent's may be locked by a thread
/// that no longer exists. A child never drops its parent's value.
pub(crate) struct PerProcess<T>(AtomicPtr<(Generation, T)>, fn() -> T);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self::with(T::default)
    }
}

impl<T: Send + Sync + 'static> PerProcess<T> {
    /// A fork could leave a `Once` locked, so racing threads each call `make`, and one value wins.
    pub(crate) const fn with(make: fn() -> T) -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), make)
    }

    /// Like [`Self::get`], but a child keeps its parent's value. The value must have no lock.
    pub(crate) fn get_or_inherit(&self) -> &T {
        // SAFETY: a published value lives as long as `self`. Acquire: as in `get`.
        unsafe { self.0.load(Acquire).as_ref() }.map_or_else(|| self.get(), |(_, value)| value)
    }

    pub(crate) fn get(&self) -> &T {
        loop {
            // Acquire: pairs with the exchange below, which publishes the value.
            let seen = self.0.load(Acquire);
            // SAFETY: a published value lives as long as `self`.
            match unsafe { seen.as_ref() } {
                Some((made_in, value)) if made_in.is_current() => return value,
                _ => {}
            }
            let fresh = Box::into_raw(Box::new((Generation::current(), self.1())));
            if self.0.compare_exchange(seen, fresh, Release, Relaxed).is_err() {
                // SAFETY: it came from `Box::into_raw` above, and was never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let last = *self.0.get_mut();
        // SAFETY: the pointer is null or came from a box, and nothing borrows the value any more.
        unsafe {
            if last.as_ref().is_some_and(|(made_in, _)| made_in.is_current()) {
                drop(Box::from_raw(last));
            }
        }
    }
}
