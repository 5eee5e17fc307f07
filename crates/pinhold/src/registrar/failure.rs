//! The errors that registrars have in common.

use std::ffi::CStr;
use std::{error, fmt, io};

use crate::runtime::fork::Generation;

/// Adds words to an error, which keeps its kind and becomes the new error's source.
pub(super) fn explain(cause: io::Error, why: &str) -> io::Error {
    explain_as(cause.kind(), cause, why)
}

/// As [`explain`], but the new error has another kind.
pub(super) fn explain_as(kind: io::ErrorKind, cause: io::Error, why: &str) -> io::Error {
    let message = format!("{cause}: {why}");
    io::Error::new(kind, Explained { message, cause: Some(cause) })
}

/// Copies an error's kind, words and `errno`, with none of the program's code left inside.
pub(crate) fn in_own_words(error: io::Error) -> io::Error {
    if error.get_ref().is_none_or(|inner| inner.is::<LeftRegistered>()) {
        return error;
    }
    let cause = crate::error::os_code(&error).map(io::Error::from_raw_os_error);
    io::Error::new(error.kind(), Explained { message: error.to_string(), cause })
}

#[derive(Debug)]
struct Explained {
    message: String,
    cause: Option<io::Error>,
}

impl fmt::Display for Explained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl error::Error for Explained {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        Some(self.cause.as_ref()?)
    }
}

/// `mlock` and verbs answer `EPERM` to a memlock limit of 0, and `ENOMEM` to any other.
pub(super) fn zero_limit_as_no_room(error: io::Error) -> io::Error {
    if error.raw_os_error() == Some(libc::EPERM) && crate::memory::limits::memlock() == Some(0) {
        return io::Error::from_raw_os_error(libc::ENOMEM);
    }
    error
}

/// Why this thread's last `dlopen` or `dlsym` failed.
pub(super) fn loader_error() -> String {
    // SAFETY: the text is null or a C string, valid until this thread's next call to the loader.
    let why = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
    why.unwrap_or(c"the loader gave no reason").to_string_lossy().into_owned()
}

/// A child shares its parent's `device`, and would change what the parent's keys mean.
pub(super) fn refuse_if_forked(made_in: Generation, device: &str) -> io::Result<()> {
    if made_in.is_current() {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "this process is a forked child, and the {device} is still the parent's. Make a new one"
    )))
}

/// The error of a registration that failed with `first`, and whose undoing failed with `undo`.
pub(super) fn left_registered(first: &dyn fmt::Display, undo: &dyn fmt::Display) -> io::Error {
    let message = format!("{first}; undoing the part that had succeeded failed too: {undo}");
    io::Error::other(LeftRegistered(message))
}

/// The payload of the error of a `register` that failed half-way and could not undo the first half.
/// The domain treats it like a failed `deregister`.
#[derive(Debug)]
pub(crate) struct LeftRegistered(pub(crate) String);

impl fmt::Display for LeftRegistered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl error::Error for LeftRegistered {}
