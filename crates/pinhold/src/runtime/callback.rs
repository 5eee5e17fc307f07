//! Running the program's code: registrars, keys, wakers and the logger. It may panic, and it may
//! call back into the library.

use std::cell::{Cell, RefCell};
use std::io;
use std::mem::{self, ManuallyDrop};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use crate::sys::sync::lock;

/// Turns a panic into an error. Our own state is settled before and after `call`, never during, so
/// there is nothing that a panic could leave half changed.
pub(crate) fn caught<T>(call: impl FnOnce() -> T) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
        let error = io::Error::other(format!("it panicked: {}", text.unwrap_or("no message")));
        // The payload's destructor is the program's too.
        mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
        error
    })
}

type Work = Box<dyn FnOnce() + Send>;

// These have no destructors, so they still work inside other thread-locals' destructors.
thread_local! {
    /// `Some` during a [`Hush`].
    static POSTPONED: ManuallyDrop<RefCell<Option<Vec<Work>>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
    static IN_LOGGER: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` now, or when this thread's [`Hush`] ends. A panic in it is logged as a failure to
/// do `what`, and does not reach whoever happened to free something.
pub(crate) fn when_unlocked(what: &'static str, work: impl FnOnce() + Send + 'static) {
    postpone(move || {
        if let Err(error) = caught(work) {
            say!(Error, "cannot {what}: {error}");
        }
    });
}

fn postpone(work: impl FnOnce() + Send + 'static) {
    let now = POSTPONED.with(|later| match &mut *later.borrow_mut() {
        Some(later) => {
            later.push(Box::new(work));
            None
        }
        None => Some(work),
    });
    now.into_iter().for_each(|work| work());
}

/// Keeps wakers, destructors and the logger off this thread until it is dropped. It surrounds any
/// work that another request may wait for, because that code of the program may make a request.
pub(crate) struct Hush {
    outermost: bool,
}

impl Hush {
    pub(crate) fn new() -> Self {
        POSTPONED.with(|later| {
            let mut later = later.borrow_mut();
            let outermost = later.is_none();
            later.get_or_insert_default();
            Self { outermost }
        })
    }
}

impl Drop for Hush {
    fn drop(&mut self) {
        if self.outermost {
            POSTPONED.with(|later| later.take()).into_iter().flatten().for_each(|work| work());
        }
    }
}

/// Carries a [`Hush`] to threads that this one waits for. What they postpone comes back to this
/// thread when it drops the value.
pub(super) struct Deputies {
    in_logger: bool,
    postponed: Mutex<Vec<Work>>,
}

impl Deputies {
    pub(super) fn new() -> Self {
        Self { in_logger: IN_LOGGER.get(), postponed: Mutex::default() }
    }

    /// Runs `work` on a new thread of ours.
    pub(super) fn hushed(&self, work: impl FnOnce()) {
        IN_LOGGER.set(self.in_logger);
        POSTPONED.with(|later| later.replace(Some(Vec::new())));
        work();
        let left = POSTPONED.with(|later| later.take());
        lock(&self.postponed).extend(left.into_iter().flatten());
    }
}

impl Drop for Deputies {
    fn drop(&mut self) {
        let postponed = mem::take(&mut *lock(&self.postponed));
        postponed.into_iter().for_each(postpone);
    }
}

/// For [`say`]. Lines from the logger's own use of the library are dropped, to avoid recursion.
pub(crate) fn to_logger(line: impl FnOnce() + Send + 'static) {
    if !IN_LOGGER.get() {
        postpone(|| {
            IN_LOGGER.set(true);
            // A panic in the logger cannot be logged.
            let _ = caught(line);
            IN_LOGGER.set(false);
        });
    }
}

/// Logs a line at a `log::Level`. It never unwinds, and waits for the end of a [`Hush`].
macro_rules! say {
    ($level:ident, $($message:tt)+) => {
        if ::log::Level::$level <= ::log::max_level() {
            let message = format!($($message)+);
            $crate::runtime::callback::to_logger(move || ::log::log!(::log::Level::$level, "{message}"));
        }
    };
}

pub(crate) use say;
