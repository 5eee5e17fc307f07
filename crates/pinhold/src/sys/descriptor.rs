//! Descriptors that the library keeps for good. A daemon may close all that it does not know, and
//! their numbers then come to mean its own files.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::{io, mem};

use super::check;

/// Moves a file off the numbers of the standard streams. A daemon that has closed those may still
/// print to them, or open them anew.
pub(crate) fn past_streams(file: File) -> io::Result<File> {
    // A clone gets a number from 3 up.
    if file.as_raw_fd() > libc::STDERR_FILENO { Ok(file) } else { file.try_clone() }
}

pub(crate) struct Kept {
    fd: OwnedFd,
    identity: Option<(libc::dev_t, libc::ino_t)>,
}

/// The device and the inode of the file that a descriptor refers to.
pub(crate) fn identity(fd: RawFd) -> Option<(libc::dev_t, libc::ino_t)> {
    // SAFETY: zeroes are a `stat`, and the call writes nothing else.
    unsafe {
        let mut status: libc::stat = mem::zeroed();
        (libc::fstat(fd, &mut status) == 0).then_some((status.st_dev, status.st_ino))
    }
}

impl Kept {
    /// For a file that has an inode of its own, as a userfaultfd does from Linux 5.12.
    pub(crate) fn new(file: File) -> io::Result<Self> {
        let fd = OwnedFd::from(past_streams(file)?);
        Ok(Self { identity: identity(fd.as_raw_fd()), fd })
    }

    /// Whether the number still means the file that it did.
    pub(crate) fn is_still_ours(&self) -> bool {
        self.identity.is_some() && identity(self.as_raw_fd()) == self.identity
    }

    /// # Safety
    ///
    /// It is neither used nor dropped afterwards.
    pub(crate) unsafe fn close(&self) {
        if self.is_still_ours() {
            // SAFETY: by the contract.
            unsafe { libc::close(self.as_raw_fd()) };
        }
    }

    /// Gives the calling thread a descriptor table of its own, with only this descriptor in it.
    /// No other thread can close that copy.
    ///
    /// # Safety
    ///
    /// The thread uses no other descriptor afterwards.
    pub(crate) unsafe fn take_aside(&self) -> io::Result<()> {
        let close = |first: u32, last: u32| {
            let flags = libc::CLOSE_RANGE_UNSHARE;
            // SAFETY: with that flag it closes only this thread's copies, which it does not need.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) }).map(drop)
        };
        let own = self.as_raw_fd() as u32;
        close(own + 1, u32::MAX)?;
        own.checked_sub(1).map_or(Ok(()), |below| close(0, below))
    }
}

impl AsRawFd for Kept {
    fn as_raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }
}
