//! The calls on a disk's files. Every change to them goes through this file, so that the tests can
//! kill a process before each, make it fail, or undo what was not synced.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use crate::sys::descriptor::past_streams;
use crate::sys::{check, retry};

/// What is about to be done.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(all(test, not(loom))), expect(dead_code))]
pub(super) enum FileStep<'a> {
    Change,
    /// The file or the folder is made durable.
    Sync(&'a File),
}

#[cfg(not(all(test, not(loom))))]
fn before(_: FileStep<'_>) -> io::Result<()> {
    Ok(())
}

#[cfg(all(test, not(loom)))]
use watch::before;

#[cfg(all(test, not(loom)))]
pub(super) mod watch {
    use std::cell::RefCell;
    use std::io;

    use super::FileStep;

    type Watcher = Box<dyn FnMut(FileStep<'_>) -> io::Result<()>>;

    thread_local! {
        /// It is told of each of this thread's steps, and its error is the step's.
        pub(in crate::arena::disk) static WATCHER: RefCell<Option<Watcher>> = const { RefCell::new(None) };
    }

    pub(super) fn before(step: FileStep<'_>) -> io::Result<()> {
        crate::arena::crash_tests::step();
        WATCHER.with_borrow_mut(|watcher| watcher.as_mut().map_or(Ok(()), |watch| watch(step)))
    }
}

/// Opens a file that is no link. With `O_DIRECT` in `flags`, it is only for reading.
pub(super) fn open(path: &Path, flags: libc::c_int) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(flags & libc::O_DIRECT == 0).custom_flags(flags | libc::O_NOFOLLOW);
    options.open(path).and_then(past_streams)
}

/// Makes a file unless it exists.
pub(super) fn create(path: &Path, mode: u32) -> io::Result<()> {
    before(FileStep::Change)?;
    match File::options().write(true).create_new(true).mode(mode).open(path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        // The mode is set again, so that the umask does not change it.
        made => made?.set_permissions(Permissions::from_mode(mode)),
    }
}

/// Removes a file, if it exists. Other processes may have it open, so it is emptied too, unless a
/// copy of the folder has a hard link to it.
pub(super) fn delete(path: &Path) -> io::Result<()> {
    let Some(file) = if_found(open(path, 0))? else { return Ok(()) };
    before(FileStep::Change)?;
    fs::remove_file(path)?;
    if file.metadata()?.nlink() == 0 { truncate(&file, 0) } else { Ok(()) }
}

pub(super) fn gone() -> io::Error {
    io::Error::from_raw_os_error(libc::ENOENT)
}

pub(super) fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(super) fn write<const N: usize>(file: &File, parts: [&[u8]; N], at: usize) -> io::Result<()> {
    before(FileStep::Change)?;
    let (mut parts, mut at) = (parts.map(IoSlice::new), at);
    let mut rest = &mut parts[..];
    IoSlice::advance_slices(&mut rest, 0);
    while !rest.is_empty() {
        let (fd, start, count) = (file.as_raw_fd(), rest.as_ptr().cast(), rest.len() as _);
        // SAFETY: an `IoSlice` is an `iovec`, and the kernel only reads the parts.
        let done = retry(|| check(unsafe { libc::pwritev(fd, start, count, at as _) } as i64))?;
        if done == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        IoSlice::advance_slices(&mut rest, done as usize);
        at += done as usize;
    }
    Ok(())
}

pub(super) fn truncate(file: &File, len: usize) -> io::Result<()> {
    before(FileStep::Change)?;
    file.set_len(len as u64)
}

pub(super) fn sync(file: &File) -> io::Result<()> {
    before(FileStep::Sync(file))?;
    file.sync_data()
}

pub(super) fn sync_folder(folder: &File) -> io::Result<()> {
    before(FileStep::Sync(folder))?;
    match folder.sync_all() {
        // Some file systems have no such call, because their folders need none.
        Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        other => other,
    }
}

/// Fills `bytes`, or as much as the file has, and returns how much that is. A direct read that ends
/// off a multiple of `align` has met the end.
pub(super) fn read(file: &File, bytes: &mut [u8], at: usize, align: usize) -> io::Result<usize> {
    let mut done = 0;
    while done < bytes.len() && done.is_multiple_of(align) {
        match retry(|| file.read_at(&mut bytes[done..], (at + done) as u64))? {
            0 => break,
            more => done += more,
        }
    }
    Ok(done)
}

/// Starts to write some bytes to the device, and does not wait. A later sync reports any error.
pub(super) fn start_writing(file: &File, bytes: Range<usize>) {
    let (start, len) = (bytes.start as _, bytes.len() as _);
    // SAFETY: the call takes only numbers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Gives the kernel advice on the first `len` bytes of a file, or with 0 on all of it.
pub(super) fn advise(file: &File, len: usize, advice: libc::c_int) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, len as _, advice) };
}

/// What the offsets and lengths of direct reads must be multiples of, or 0 if the file has none.
pub(super) fn direct_alignment(file: &File) -> usize {
    // SAFETY: zeroes are a `statx`, which is all that the call writes. The path is a C string.
    let status = unsafe {
        let mut status: libc::statx = std::mem::zeroed();
        let (fd, flags, mask) = (file.as_raw_fd(), libc::AT_EMPTY_PATH, libc::STATX_DIOALIGN);
        libc::syscall(libc::SYS_statx, fd, c"".as_ptr(), flags, mask, &raw mut status);
        status
    };
    match status.stx_mask & libc::STATX_DIOALIGN {
        // Linux tells it from 6.1. No common device needs more than this.
        0 => 4096,
        _ => status.stx_dio_offset_align.max(status.stx_dio_mem_align) as usize,
    }
}
