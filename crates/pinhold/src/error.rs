//! The one error type.

use std::{fmt, io};

/// The result of anything in pinhold that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, for code that has to react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting cannot work, now or later.
    InvalidInput,
    /// A budget, a size class, an arena or a kernel limit has no room. Freeing something may help.
    Exhausted,
    /// The call would have had to register memory or to wait, and was asked not to.
    WouldBlock,
    /// A wait reached its timeout.
    TimedOut,
    /// The registrar failed or panicked, for another reason than a lack of room.
    Registrar,
    /// The registrar must be called on another thread.
    WrongThread,
    /// The object was inherited through `fork`, and is still the parent's.
    Forked,
    /// This machine lacks the library, device or kernel feature, or refuses it.
    Unsupported,
    /// The object is still in use.
    Busy,
    /// Memory or metadata was damaged: a write after free, a double free, a broken arena.
    Corrupt,
    /// Nothing has that name or address.
    NotFound,
    /// The name is taken.
    AlreadyExists,
    /// The object belongs to someone else.
    PermissionDenied,
    /// The handle was claimed already, or its block was reclaimed.
    StaleHandle,
    /// A system call failed for a reason that no other kind covers.
    Os,
}

/// An error. Its message says what was asked, what stood in the way, and what to do.
#[non_exhaustive]
pub struct Error(Repr);

enum Repr {
    Fixed(&'static (ErrorKind, &'static str)),
    Built(Box<Built>),
}

struct Built {
    kind: ErrorKind,
    message: String,
    os_code: Option<i32>,
}

/// The `errno` in `error` or its sources, where a registrar that adds words to it keeps it.
pub(crate) fn os_code(error: &io::Error) -> Option<i32> {
    let first: &(dyn std::error::Error + 'static) = error;
    let mut causes = std::iter::successors(Some(first), |cause| cause.source());
    causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error())
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Repr::Built(Box::new(Built { kind, message: message.into(), os_code: None })))
    }

    /// An error that costs no allocation, for answers that a hot loop may get again and again.
    pub(crate) const fn fixed(what: &'static (ErrorKind, &'static str)) -> Self {
        Self(Repr::Fixed(what))
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An error that the system caused. `message` is used as it is, so it must describe `cause`.
    #[cold]
    pub(crate) fn caused(kind: ErrorKind, message: impl Into<String>, cause: &io::Error) -> Self {
        let os_code = os_code(cause);
        Self(Repr::Built(Box::new(Built { kind, message: message.into(), os_code })))
    }

    /// The kernel would not map memory for `what`.
    #[cold]
    pub(crate) fn no_memory(what: impl fmt::Display, cause: &io::Error) -> Self {
        let message = format!(
            "cannot map memory for {what}: {cause}. Free some memory, or check the limits on \
             address space (ulimit -v) and mappings (vm.max_map_count)."
        );
        Self::caused(ErrorKind::Os, message, cause)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.parts().0
    }

    /// The `errno` behind this error, if a system call or a registrar gave one.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.parts().2
    }

    fn parts(&self) -> (ErrorKind, &str, Option<i32>) {
        match &self.0 {
            Repr::Fixed((kind, message)) => (*kind, message, None),
            Repr::Built(built) => (built.kind, &built.message, built.os_code),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.parts().1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind(), self.parts().1)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Exhausted => io::ErrorKind::OutOfMemory,
            ErrorKind::WouldBlock => io::ErrorKind::WouldBlock,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::Busy => io::ErrorKind::ResourceBusy,
            ErrorKind::Corrupt => io::ErrorKind::InvalidData,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::AlreadyExists => io::ErrorKind::AlreadyExists,
            ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// The [`Error`] of a call that took memory, together with that memory. `?` turns it into the
/// error alone.
pub struct Rejected<T> {
    error: Error,
    memory: T,
}

impl<T> Rejected<T> {
    pub(crate) fn new(error: Error, memory: T) -> Self {
        Self { error, memory }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The memory, unchanged.
    pub fn into_inner(self) -> T {
        self.memory
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Rejected<T> {}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}

impl<T> From<Rejected<T>> for io::Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error.into()
    }
}
