//! The files of metrics: keeping one, reading them all, and removing those of the dead.
//!
//! A process is alive while it has a POSIX record lock on its file. The kernel ends that lock at the
//! process's death or `exec`, gives none to a forked child, and shows it in every PID namespace.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::format::{Illegible, ProcessMetrics};
use crate::sys::descriptor::{identity, past_streams};
use crate::sys::shm::{self, ByteLock, Space};
use crate::sys::{random_id, user};

const PREFIX: &str = "pinhold-metrics.";
/// The byte that a process keeps locked.
const LIFE: u64 = 0;
/// A reader takes no more of a file. It is enough for 100,000 pools.
const LONGEST: u64 = 64 << 20;
/// How often a reader tries a file that may be in the middle of a write.
const TRIES: usize = 20;

/// The folder of named arenas, unless that is on hugetlbfs, whose files cannot be written.
pub(super) fn folder() -> PathBuf {
    let folder = crate::settings::folder();
    let opened = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(&folder);
    if opened.and_then(|it| Space::of(&it)).is_ok_and(|space| space.is_hugetlbfs) {
        return crate::settings::DEFAULT_FOLDER.into();
    }
    // The process may change its directory.
    std::path::absolute(&folder).unwrap_or(folder)
}

/// This process's file, which is removed when this is dropped.
pub(super) struct MetricsFile {
    /// A daemon may close the descriptor, whose number then comes to mean a file of its own.
    file: ManuallyDrop<File>,
    identity: (libc::dev_t, libc::ino_t),
    path: PathBuf,
}

impl MetricsFile {
    pub(super) fn create(folder: &Path) -> io::Result<Self> {
        let path = folder.join(format!("{PREFIX}{:016x}", random_id()));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let file = past_streams(file)?;
        let identity = file.metadata().map(|it| (it.dev(), it.ino()))?;
        let created = Self { file: ManuallyDrop::new(file), identity, path };
        // The umask may have taken the owner's own rights.
        created.file.set_permissions(fs::Permissions::from_mode(0o600))?;
        Ok(created)
    }

    /// Whether readers still find it. They do not once the program has closed its descriptor or has
    /// become another user, or someone has removed it.
    pub(super) fn is_in_place(&self) -> bool {
        let is_ours = |it: fs::Metadata| (it.dev(), it.ino()) == self.identity;
        self.file.metadata().is_ok_and(|it| it.nlink() > 0 && it.uid() == user() && is_ours(it))
    }

    pub(super) fn write(&self, metrics: &ProcessMetrics) -> io::Result<()> {
        let bytes = metrics.to_bytes();
        if bytes.len() > shm::longest_file() {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        // The lock is taken each time, because it ends if any part of the program opens the file
        // and closes it.
        ByteLock::Exclusive.take_for_process(&self.file, LIFE)?;
        self.file.write_all_at(&bytes, 0)
    }
}

impl Drop for MetricsFile {
    fn drop(&mut self) {
        // If this fails, a reader removes the file.
        let _ = fs::remove_file(&self.path);
        if identity(self.file.as_raw_fd()) == Some(self.identity) {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// Opens a file of metrics if it is this user's. Anyone may put anything in a folder such as /dev/shm.
fn open_own(entry: &fs::DirEntry) -> Option<File> {
    let name = entry.file_name();
    let digits = name.to_str()?.strip_prefix(PREFIX)?;
    let is_own = |it: fs::Metadata| it.is_file() && it.uid() == user();
    let is_named_so = digits.len() == 16 && digits.bytes().all(|it| it.is_ascii_hexdigit());
    (is_named_so && entry.metadata().is_ok_and(is_own)).then_some(())?;
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(entry.path()).ok()?;
    file.metadata().is_ok_and(is_own).then_some(file)
}

/// Calls `visit` with the file and the id of each of this user's living processes, and removes the
/// files of the dead. The id is 0 for a process outside this PID namespace.
pub(super) fn sweep(folder: &Path, mut visit: impl FnMut(&Path, File, u32)) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let Some(file) = open_own(&entry) else { continue };
        match ByteLock::holder(&file, LIFE) {
            Ok(Some(pid)) => visit(&entry.path(), file, pid),
            // A process that had only just made the file makes another.
            Ok(None) => drop(fs::remove_file(entry.path())),
            Err(_) => {}
        }
    }
    Ok(())
}

/// Gives `None` for a file that has had no write yet.
fn read(mut file: &File) -> Result<Option<ProcessMetrics>, String> {
    let mut bytes = Vec::new();
    for _ in 0..TRIES {
        bytes.clear();
        let read = file.rewind().and_then(|()| file.take(LONGEST).read_to_end(&mut bytes));
        read.map_err(|cause| cause.to_string())?;
        match ProcessMetrics::from_bytes(&bytes) {
            Ok(metrics) => return Ok(Some(metrics)),
            Err(Illegible::Newer) => {
                return Err("it is from a newer release than this. Upgrade pinhold.".into());
            }
            Err(Illegible::Torn) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    let damaged = "it is damaged. Its process mends it as soon as it runs.";
    if bytes.is_empty() { Ok(None) } else { Err(damaged.into()) }
}

/// What each of this user's processes shows, or why its file cannot be read.
pub fn read_all() -> io::Result<Vec<Result<ProcessMetrics, String>>> {
    let mut all = Vec::new();
    sweep(&folder(), |path, file, pid| {
        let seen_from_here = |it| if pid == 0 { it } else { ProcessMetrics { pid, ..it } };
        let found = read(&file).map_err(|why| format!("cannot read {path:?}: {why}"));
        all.extend(found.transpose().map(|found| found.map(seen_from_here)));
    })?;
    Ok(all)
}
