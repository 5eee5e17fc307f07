//! userfaultfd, used only to hear that pages were unmapped or dropped. No page fault is handled.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use super::descriptor::Kept;
use super::{check, version};

const USER_MODE_ONLY: libc::c_int = 1;
const API: u64 = 0xAA;
const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6; // EVENT_REMAP, EVENT_REMOVE, EVENT_UNMAP
const FEATURE_WP: u64 = 1 << 0;
const MODE_WP: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

const IOCTL_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xAA, 0x3F);
const IOCTL_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 0x00);
const IOCTL_WRITEPROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xAA, 0x06);

/// `struct uffd_msg`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Message {
    event: u8,
    _reserved: [u8; 7],
    arguments: [u64; 3],
}

impl Message {
    pub(crate) fn is_remap(&self) -> bool {
        self.event == EVENT_REMAP
    }

    /// The addresses that no longer have the pages that they had.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let [first, second, len] = self.arguments.map(|argument| argument as usize);
        let ranges = match self.event {
            EVENT_REMOVE | EVENT_UNMAP => [first..second, 0..0],
            EVENT_REMAP => [first..first + len, second..second + len],
            _ => [0..0, 0..0],
        };
        ranges.into_iter().filter(|range| !range.is_empty())
    }
}

pub(crate) struct Userfaultfd(pub(crate) Kept);

impl Userfaultfd {
    pub(crate) fn open() -> io::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes no pointers.
        let fd = check(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let this = Self(Kept::new(unsafe { File::from_raw_fd(fd as RawFd) })?);
        let mut api = [API, FEATURES, 0, 0];
        this.ioctl(IOCTL_API, &mut api)?;
        if api[1] & FEATURE_WP == 0 {
            return Err(io::Error::other(
                "this kernel has no write-protect mode for it, which on Arm needs Linux 6.10",
            ));
        }
        Ok(this)
    }

    fn ioctl(&self, request: libc::Ioctl, argument: &mut [u64; 4]) -> io::Result<()> {
        // SAFETY: no request in this file has a larger argument, or changes the contents of memory.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument.as_mut_ptr()) }).map(drop)
    }

    /// Asks for events on whole pages. Write protection is never armed, so nothing ever faults.
    pub(crate) fn watch(&self, range: &Range<usize>) -> io::Result<()> {
        self.ioctl(IOCTL_REGISTER, &mut [range.start as u64, range.len() as u64, MODE_WP, 0])
    }

    /// Whether every change to watched memory so far has been read from the descriptor.
    ///
    /// The kernel frees an address before it reports that. Meanwhile this request answers `EAGAIN`
    /// before it looks at its range; otherwise it finds the range empty, and answers `EINVAL`.
    pub(crate) fn has_nothing_unreported(&self) -> bool {
        let answer = self.ioctl(IOCTL_WRITEPROTECT, &mut [0; 4]);
        answer.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    }

    // These two calls are raw. Code that stands in front of the C library's may allocate or lock,
    // and so wait for the very `munmap` that waits for the monitor.

    /// Waits until there may be an event.
    pub(crate) fn wait(&self) {
        let mut poll = libc::pollfd { fd: self.0.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: `poll` is one valid entry, and there is neither a timeout nor a mask.
        unsafe { libc::syscall(libc::SYS_ppoll, &raw mut poll, 1usize, 0usize, 0usize, 0usize) };
    }

    /// Reads the events that are ready, which lets the threads that caused them go on.
    pub(crate) fn read<'a>(&self, messages: &'a mut [Message]) -> &'a [Message] {
        let (start, len) = (messages.as_mut_ptr(), size_of_val(messages));
        // SAFETY: the buffer is that long, and any bytes are a `Message`.
        let read = unsafe { libc::syscall(libc::SYS_read, self.0.as_raw_fd(), start, len) };
        &messages[..read.max(0) as usize / size_of::<Message>()]
    }
}

/// Whether [`Userfaultfd::has_nothing_unreported`] is exact. Before Linux 5.15 the kernel kept a
/// flag there and not a count, so one event that was read could hide another that was not.
pub(crate) fn probe_is_exact() -> bool {
    version::is_at_least(5, 15)
}
