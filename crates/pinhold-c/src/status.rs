//! Statuses, and the border that no panic crosses.

use std::any::Any;
use std::ffi::c_int;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinhold::{Error, ErrorKind};

use crate::{last_error, ordering};

#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Status {
    Ok = 0,
    InvalidInput = 1,
    Exhausted = 2,
    WouldBlock = 3,
    TimedOut = 4,
    RegistrarFailed = 5,
    WrongThread = 6,
    Forked = 7,
    Unsupported = 8,
    Busy = 9,
    Corrupt = 10,
    NotFound = 11,
    AlreadyExists = 12,
    PermissionDenied = 13,
    StaleHandle = 14,
    Os = 15,
    Internal = 16,
}

/// A result whose failure has already left its message as the thread's last error.
pub(crate) type Outcome<T = ()> = Result<T, Status>;

impl Status {
    /// Makes `message` the thread's last error.
    #[cold]
    #[inline(never)]
    pub(crate) fn because(self, message: impl Display) -> Self {
        self.record(&message, 0)
    }

    fn record(self, message: &dyn Display, errno: c_int) -> Self {
        last_error::record(message, errno);
        self
    }
}

impl From<&Error> for Status {
    #[cold]
    fn from(error: &Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidInput => Self::InvalidInput,
            ErrorKind::Exhausted => Self::Exhausted,
            ErrorKind::WouldBlock => Self::WouldBlock,
            ErrorKind::TimedOut => Self::TimedOut,
            ErrorKind::Registrar => Self::RegistrarFailed,
            ErrorKind::WrongThread => Self::WrongThread,
            ErrorKind::Forked => Self::Forked,
            ErrorKind::Unsupported => Self::Unsupported,
            ErrorKind::Busy => Self::Busy,
            ErrorKind::Corrupt => Self::Corrupt,
            ErrorKind::NotFound => Self::NotFound,
            ErrorKind::AlreadyExists => Self::AlreadyExists,
            ErrorKind::PermissionDenied => Self::PermissionDenied,
            ErrorKind::StaleHandle => Self::StaleHandle,
            _ => Self::Os,
        };
        status.record(error, error.raw_os_error().unwrap_or(0))
    }
}

impl From<Error> for Status {
    #[cold]
    #[inline(never)]
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}

/// The body of every function that can fail.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Outcome) -> Status {
    ordering::in_library(|| unwatched(body))
}

/// As [`guard`], where ThreadSanitizer is known to be absent. It costs nothing without a panic.
#[inline(always)]
pub(crate) fn unwatched(body: impl FnOnce() -> Outcome) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::Ok,
        Ok(Err(status)) => status,
        Err(panic) => panicked(panic),
    }
}

#[cold]
#[inline(never)]
fn panicked(panic: Box<dyn Any + Send>) -> Status {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Status::Internal.because(format_args!("pinhold has a bug: {text}. Please report it."))
}

/// The body of a destroy function.
pub(crate) fn destroy<T>(object: T) {
    guard(|| {
        drop(object);
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert!(matches!(guard(|| panic!("on {}", "purpose")), Status::Internal));
        // SAFETY: the message is a C string that stays until the next failure.
        let message = unsafe { std::ffi::CStr::from_ptr(last_error::pinhold_last_error()) };
        assert_eq!(message, c"pinhold has a bug: on purpose. Please report it.");
    }
}
