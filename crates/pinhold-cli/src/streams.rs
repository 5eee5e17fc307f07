//! The standard streams, any of which the caller may have closed.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, RawFd};

/// The flags of a descriptor, or `None` if it is closed.
fn flags(fd: RawFd) -> Option<libc::c_int> {
    // SAFETY: the call takes only numbers.
    Some(unsafe { libc::fcntl(fd, libc::F_GETFL) }).filter(|&flags| flags >= 0)
}

/// Gives each closed stream a descriptor that can be neither read nor written, so that the stream
/// still counts as closed and no file gets its number.
#[doc(hidden)]
pub extern "C" fn hold_closed_streams() {
    for _ in (0..=libc::STDERR_FILENO).filter(|&fd| flags(fd).is_none()) {
        // SAFETY: the path is a C string. The new descriptor has the lowest free number.
        unsafe { libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC) };
    }
}

/// Fails if a stream is closed or has the `wrong` access mode. The standard library would read
/// such a stream as empty, and report each write to it as done.
fn require(fd: RawFd, wrong: libc::c_int, fault: &str) -> io::Result<()> {
    let flags = flags(fd).filter(|flags| flags & libc::O_PATH == 0);
    match flags.is_some_and(|flags| flags & libc::O_ACCMODE != wrong) {
        true => Ok(()),
        false => Err(io::Error::other(fault)),
    }
}

/// The standard input, with no buffer in front of it.
pub(crate) fn input() -> io::Result<File> {
    let fault = "the standard input is closed. Name a file, or redirect the input.";
    require(libc::STDIN_FILENO, libc::O_WRONLY, fault)?;
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

pub(crate) fn require_output() -> io::Result<()> {
    let fault = "the standard output is closed. To discard the output, send it to /dev/null.";
    require(libc::STDOUT_FILENO, libc::O_RDONLY, fault)
}
