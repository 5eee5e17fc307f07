//! Files that processes share: making them, and locks that last as long as an open file.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::descriptor::past_streams;
use super::{check, retry};

/// The path that leads to an open file, whatever has become of its name.
fn path_of(file: &File) -> String {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}

/// Opens a file again. Unlike a duplicate, the result has locks of its own.
pub(crate) fn reopen(file: &File) -> io::Result<File> {
    File::options().read(true).write(true).open(path_of(file)).and_then(past_streams)
}

/// Gives an open file a name that nothing has yet.
pub(crate) fn link(file: &File, path: &Path) -> io::Result<()> {
    let (from, to) = (CString::new(path_of(file))?, CString::new(path.as_os_str().as_bytes())?);
    let (here, follow) = (libc::AT_FDCWD, libc::AT_SYMLINK_FOLLOW);
    // SAFETY: both are C strings.
    check(unsafe { libc::linkat(here, from.as_ptr(), here, to.as_ptr(), follow) }).map(drop)
}

/// An empty file in memory, in no folder.
pub(crate) fn anonymous(huge_pages: bool) -> io::Result<File> {
    let huge = if huge_pages { libc::MFD_HUGETLB } else { 0 };
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING | huge;
    // SAFETY: the name is a C string, and the new descriptor is ours alone.
    unsafe { Ok(File::from_raw_fd(check(libc::memfd_create(c"pinhold".as_ptr(), flags))?)) }
}

/// Keeps anyone from changing the length of an [`anonymous`] file.
pub(crate) fn seal_size(file: &File) -> io::Result<()> {
    let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
    // SAFETY: the call takes no pointers.
    check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) }).map(drop)
}

/// The length beyond which this process is killed for growing a file, in memory too.
pub(crate) fn longest_file() -> usize {
    super::soft_limit(libc::RLIMIT_FSIZE as _).unwrap_or(usize::MAX)
}

/// Gives some bytes of a file their pages.
pub(crate) fn allocate(file: &File, bytes: Range<usize>) -> io::Result<()> {
    // tmpfs undoes a call that a signal interrupts, so each must be short enough to get through.
    const STEP: usize = 2 << 20;
    bytes.clone().step_by(STEP).try_for_each(|start| {
        let (start, len) = (start as libc::off_t, STEP.min(bytes.end - start) as libc::off_t);
        // SAFETY: the call takes no pointers.
        retry(|| check(unsafe { libc::fallocate(file.as_raw_fd(), 0, start, len) })).map(drop)
    })
}

/// The file system that a file is on.
pub(crate) struct Space {
    pub(crate) total: usize,
    pub(crate) free: usize,
    pub(crate) is_tmpfs: bool,
    pub(crate) is_hugetlbfs: bool,
}

impl Space {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        // SAFETY: it is all integers.
        let mut found: libc::statfs = unsafe { std::mem::zeroed() };
        // SAFETY: `found` is valid for writing.
        check(unsafe { libc::fstatfs(file.as_raw_fd(), &mut found) })?;
        let bytes = |blocks: u64| (blocks as usize).saturating_mul(found.f_bsize as usize);
        Ok(Self {
            total: bytes(found.f_blocks),
            free: bytes(found.f_bavail),
            is_tmpfs: found.f_type as u32 == libc::TMPFS_MAGIC as u32,
            is_hugetlbfs: found.f_type as u32 == libc::HUGETLBFS_MAGIC as u32,
        })
    }
}

/// What an open file asks for on one byte.
#[derive(Clone, Copy)]
pub(crate) enum ByteLock {
    Shared = libc::F_RDLCK as isize,
    Exclusive = libc::F_WRLCK as isize,
    Released = libc::F_UNLCK as isize,
}

impl ByteLock {
    /// A `len` of 0 reaches to any offset.
    fn call(
        self,
        file: &File,
        command: libc::c_int,
        byte: u64,
        len: i64,
    ) -> io::Result<libc::flock> {
        // SAFETY: it is all integers.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        (lock.l_type, lock.l_start, lock.l_len) = (self as _, byte as _, len);
        // SAFETY: `lock` is valid for reading and writing.
        retry(|| check(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) }))?;
        Ok(lock)
    }

    /// Takes it unless another open file is in the way, and says whether it did.
    pub(crate) fn try_take(self, file: &File, byte: u64) -> io::Result<bool> {
        match self.call(file, libc::F_OFD_SETLK, byte, 1) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            other => other.map(|_| true),
        }
    }

    /// Waits for it.
    pub(crate) fn take(self, file: &File, byte: u64) -> io::Result<()> {
        self.call(file, libc::F_OFD_SETLKW, byte, 1).map(drop)
    }

    /// Takes it for the process and not for the open file, so that a forked child has no part in it.
    pub(crate) fn take_for_process(self, file: &File, byte: u64) -> io::Result<()> {
        self.call(file, libc::F_SETLK, byte, 1).map(drop)
    }

    /// The process that has locked the byte, if any has. It is 0 unless the lock was taken for a
    /// process, and that is in the caller's PID namespace.
    pub(crate) fn holder(file: &File, byte: u64) -> io::Result<Option<u32>> {
        Self::holder_within(file, byte, 1)
    }

    /// Whether an open file other than this one has locked the byte.
    pub(crate) fn is_taken(file: &File, byte: u64) -> io::Result<bool> {
        Self::holder(file, byte).map(|holder| holder.is_some())
    }

    /// The same for any byte from `first` on.
    pub(crate) fn is_any_taken(file: &File, first: u64) -> io::Result<bool> {
        Self::holder_within(file, first, 0).map(|holder| holder.is_some())
    }

    fn holder_within(file: &File, byte: u64, len: i64) -> io::Result<Option<u32>> {
        let found = Self::Exclusive.call(file, libc::F_OFD_GETLK, byte, len)?;
        let is_taken = libc::c_int::from(found.l_type) != Self::Released as libc::c_int;
        Ok(is_taken.then_some(found.l_pid.max(0) as u32))
    }
}
