//! Files that processes share: mapping them, and locks that last as long as an open file.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, NonNull};

use super::check;
use super::descriptor::past_streams;

/// A shared mapping of a whole file, unmapped on drop.
pub(crate) struct SharedMapping {
    start: NonNull<u8>,
    /// The addresses that were set aside to find an aligned start among.
    reserved: (*mut libc::c_void, usize),
    len: usize,
}

// SAFETY: it only owns an address range, and gives no access to the bytes.
unsafe impl Send for SharedMapping {}
// SAFETY: as above.
unsafe impl Sync for SharedMapping {}

impl SharedMapping {
    /// Maps `len` bytes at a multiple of `align`, which is at least a page.
    pub(crate) fn new(file: &File, len: usize, align: usize, writable: bool) -> io::Result<Self> {
        let mapped = |start: *mut libc::c_void| match NonNull::new(start.cast::<u8>()) {
            Some(first) if start != libc::MAP_FAILED => Ok(first),
            _ => Err(io::Error::last_os_error()),
        };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping at an address that the kernel picks disturbs nothing.
        let wide = mapped(unsafe { libc::mmap(ptr::null_mut(), len + align, 0, flags, -1, 0) })?;
        // SAFETY: less than `align` is skipped, which leaves `len` bytes of the reservation.
        let start = unsafe { wide.add(wide.align_offset(align)) };
        let mapping = Self { start, reserved: (wide.as_ptr().cast(), len + align), len };
        let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: it replaces only our own reservation.
        mapped(unsafe {
            libc::mmap(start.as_ptr().cast(), len, protection, flags, file.as_raw_fd(), 0)
        })?;
        Ok(mapping)
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Makes every page present, or fails where touching one would have raised a signal. It needs
    /// Linux 5.14.
    pub(crate) fn populate(&self) -> io::Result<()> {
        self.advise(libc::MADV_POPULATE_WRITE)
    }

    /// Asks that the file's pages be mapped as transparent huge pages.
    pub(crate) fn prefer_huge_pages(&self) -> io::Result<()> {
        self.advise(libc::MADV_HUGEPAGE)
    }

    /// Moves the file's pages into transparent huge pages. It needs Linux 6.1.
    pub(crate) fn collapse(&self) -> io::Result<()> {
        const MADV_COLLAPSE: libc::c_int = 25;
        // The kernel gives up on a page that is locked for a moment, and keeps what it has done.
        let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        (0..8).fold(self.advise(MADV_COLLAPSE), |last, _| match last {
            Err(error) if is_busy(&error) => self.advise(MADV_COLLAPSE),
            last => last,
        })
    }

    pub(crate) fn keep_out_of_dumps(&self) -> io::Result<()> {
        self.advise(libc::MADV_DONTDUMP)
    }

    /// Undoes any `MADV_DONTFORK` on it.
    pub(crate) fn pass_to_children(&self) -> io::Result<()> {
        self.advise(libc::MADV_DOFORK)
    }

    fn advise(&self, advice: libc::c_int) -> io::Result<()> {
        // SAFETY: the range is ours, and no advice in this file changes its contents.
        check(unsafe { libc::madvise(self.start.as_ptr().cast(), self.len, advice) }).map(drop)
    }
}

impl Drop for SharedMapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whoever used its bytes kept `self` alive meanwhile.
        unsafe { libc::munmap(self.reserved.0, self.reserved.1) };
    }
}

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
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is valid for writing.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur as usize
}

/// Gives a file's first `len` bytes their pages.
pub(crate) fn allocate(file: &File, len: usize) -> io::Result<()> {
    // tmpfs undoes a call that a signal interrupts, so each must be short enough to get through.
    const STEP: usize = 2 << 20;
    (0..len).step_by(STEP).try_for_each(|start| {
        let (start, len) = (start as libc::off_t, STEP.min(len - start) as libc::off_t);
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
    fn call(self, file: &File, command: libc::c_int, byte: u64) -> io::Result<libc::flock> {
        // SAFETY: it is all integers.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        (lock.l_type, lock.l_start, lock.l_len) = (self as _, byte as _, 1);
        // SAFETY: `lock` is valid for reading and writing.
        retry(|| check(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) }))?;
        Ok(lock)
    }

    /// Takes it unless another open file is in the way, and says whether it did.
    pub(crate) fn try_take(self, file: &File, byte: u64) -> io::Result<bool> {
        match self.call(file, libc::F_OFD_SETLK, byte) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            other => other.map(|_| true),
        }
    }

    /// Waits for it.
    pub(crate) fn take(self, file: &File, byte: u64) -> io::Result<()> {
        self.call(file, libc::F_OFD_SETLKW, byte).map(drop)
    }

    /// Whether an open file other than this one has locked the byte.
    pub(crate) fn is_taken(file: &File, byte: u64) -> io::Result<bool> {
        let found = Self::Exclusive.call(file, libc::F_OFD_GETLK, byte)?;
        Ok(libc::c_int::from(found.l_type) != Self::Released as libc::c_int)
    }
}

/// Repeats a call that a signal interrupted.
fn retry<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            other => return other,
        }
    }
}
