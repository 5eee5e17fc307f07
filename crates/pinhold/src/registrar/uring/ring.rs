//! The system calls on a ring's table of fixed buffers.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::{io, ptr};

use crate::sys::{check, descriptor, retry};

const REGISTER_BUFFERS2: libc::c_uint = 15;
const REGISTER_BUFFERS_UPDATE: libc::c_uint = 16;

/// What an unused slot holds.
pub(super) const EMPTY: libc::iovec = libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 };

/// The kernel's `io_uring_rsrc_register`.
#[derive(Default)]
#[repr(C)]
struct NewTable {
    count: u32,
    flags: u32,
    reserved: u64,
    iovecs: u64,
    tags: u64,
}

/// The kernel's `io_uring_rsrc_update2`.
#[derive(Default)]
#[repr(C)]
struct Update {
    first_slot: u32,
    reserved: u32,
    iovecs: u64,
    tags: u64,
    count: u32,
    reserved_too: u32,
}

#[derive(Debug)]
pub(super) enum Ring {
    /// A descriptor of our own for the caller's ring, so that closing theirs cannot misdirect us.
    Own(File),
    /// The caller's descriptor, and the identity that tells whether it still means that ring.
    Weak(RawFd, (libc::dev_t, libc::ino_t)),
}

impl Ring {
    /// Refers to the caller's descriptor, or gives `None` if rings cannot be told apart.
    pub(super) fn weak(ring: BorrowedFd<'_>) -> Option<Self> {
        let fd = ring.as_raw_fd();
        Some(Self::Weak(fd, descriptor::identity(fd)?)).filter(|ring| ring.identity().is_some())
    }

    /// Runs `call` on a descriptor that means the ring until it returns.
    fn with_fd<T>(&self, call: impl FnOnce(RawFd) -> io::Result<T>) -> io::Result<T> {
        let (fd, identity) = match *self {
            Self::Own(ref file) => return call(file.as_raw_fd()),
            Self::Weak(fd, identity) => (fd, Some(identity)),
        };
        let checked = |fd| match descriptor::identity(fd) == identity {
            true => Ok(fd),
            false => Err(io::Error::from_raw_os_error(libc::EBADF)),
        };
        // The number can be closed and given to another ring at any time, but a duplicate cannot.
        // The original is checked too: closing a duplicate of a file ends the program's locks on
        // it.
        // SAFETY: the call takes only numbers.
        match check(unsafe { libc::fcntl(checked(fd)?, libc::F_DUPFD_CLOEXEC, 3) }) {
            Ok(duplicate) => {
                // SAFETY: the descriptor is new, so nothing else owns it.
                let _owned = unsafe { OwnedFd::from_raw_fd(duplicate) };
                call(checked(duplicate)?)
            }
            // With every descriptor taken, failing would leave a region charged for good.
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => call(fd),
            Err(error) => Err(error),
        }
    }

    /// Submits nothing and waits for nothing: only the error is of interest.
    pub(super) fn enter(&self) -> io::Result<()> {
        let no_mask = ptr::null::<libc::sigset_t>();
        // SAFETY: the call is given no memory.
        let enter = |fd: RawFd| unsafe {
            libc::syscall(libc::SYS_io_uring_enter, fd, 0, 0, 0, no_mask, 0usize)
        };
        self.with_fd(|fd| check(enter(fd))).map(drop)
    }

    pub(super) fn make_table(&self, slots: u16) -> io::Result<()> {
        // Empty entries work from Linux 5.13, the flag for a sparse table only from 5.19.
        let entries = vec![EMPTY; slots.into()];
        let iovecs = entries.as_ptr().expose_provenance() as u64;
        self.call(REGISTER_BUFFERS2, &NewTable { count: slots.into(), iovecs, ..<_>::default() })
    }

    /// Pins `region` and puts it in `slot`. I/O in flight keeps the pages that were there before.
    pub(super) fn set(&self, slot: u16, region: *const libc::iovec) -> io::Result<()> {
        let iovecs = region.expose_provenance() as u64;
        let update = Update { first_slot: slot.into(), iovecs, count: 1, ..<_>::default() };
        self.call(REGISTER_BUFFERS_UPDATE, &update)
    }

    /// Whether this thread could set `slot`. It changes nothing: the kernel checks the thread and
    /// the slot first, and then fails to read the entry.
    pub(super) fn probe(&self, slot: u16) -> io::Result<()> {
        match self.set(slot, ptr::null()) {
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Ok(()),
            other => other,
        }
    }

    /// A number that no other ring has. Before Linux 5.16 there is none: all rings share the
    /// inode that every eventfd has.
    pub(super) fn identity(&self) -> Option<u32> {
        // SAFETY: `eventfd` has no preconditions.
        let other = check(unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) }).ok()?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let shared = unsafe { File::from_raw_fd(other) }.metadata().ok()?.ino();
        let (_, inode) = self.with_fd(|fd| Ok(descriptor::identity(fd))).ok()??;
        inode.try_into().ok().filter(|_| inode != shared)
    }

    fn call<T>(&self, opcode: libc::c_uint, argument: &T) -> io::Result<()> {
        let argument = ptr::from_ref(argument);
        self.with_fd(|fd| {
            // SAFETY: for both opcodes the kernel only reads, and checks each address.
            let call = || unsafe {
                libc::syscall(libc::SYS_io_uring_register, fd, opcode, argument, size_of::<T>())
            };
            retry(|| check(call())).map(drop)
        })
    }
}
