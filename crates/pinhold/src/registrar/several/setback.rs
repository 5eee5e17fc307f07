//! A member's error or panic, held while the other members are rolled back.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::{fmt, io};

use crate::registrar::failure::{LeftRegistered, left_registered};

pub(super) enum Setback {
    Error(io::Error),
    Panic(Box<dyn Any + Send>),
}

/// Calls a member, and catches its panic.
pub(super) fn attempt<T>(call: impl FnOnce() -> io::Result<T>) -> Result<T, Setback> {
    // A panic is passed on or reported, so nobody assumes that the member is unharmed.
    panic::catch_unwind(AssertUnwindSafe(call)).map_err(Setback::Panic)?.map_err(Setback::Error)
}

impl Setback {
    /// Gives the error, or resumes the panic.
    pub(super) fn pass_on(self) -> io::Error {
        match self {
            Self::Error(error) => error,
            Self::Panic(payload) => panic::resume_unwind(payload),
        }
    }

    /// Whether a member that is made of others has failed to roll them back.
    pub(super) fn left_something_registered(&self) -> bool {
        matches!(self, Self::Error(error) if error.get_ref().is_some_and(|it| it.is::<LeftRegistered>()))
    }

    /// Passes a failed registration on, unless `rollback` left the earlier members registered.
    pub(super) fn after(self, rollback: Result<(), Self>) -> io::Error {
        match rollback {
            Ok(()) => self.pass_on(),
            Err(undo) => left_registered(&self, &undo),
        }
    }
}

impl fmt::Display for Setback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error(error) => error.fmt(f),
            Self::Panic(_) => f.write_str("a registrar panicked"),
        }
    }
}
