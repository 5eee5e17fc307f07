//! A disk's folder: the names of its files, and which arena it belongs to.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use super::files;
use super::record::{LINE_BITS, SegmentId, sum_of};
use crate::arena::file::{failed, is_of_an_earlier_boot, read_geometry};
use crate::arena::shared::poll;
use crate::sys::descriptor::past_streams;
use crate::sys::shm::{ByteLock, Space};
use crate::{Error, ErrorKind, Result};

/// The marker's name is this and the format. A name cannot be torn or damaged as contents can.
const MARKER: &str = "pinhold-disk-";
const FORMAT: u64 = 1;
/// How long to wait for clients that are just ending, and for children between `fork` and `exec`.
const GRACE: Duration = Duration::from_secs(1);

/// One of a segment's two files.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum SegmentPart {
    Values,
    Summary,
}

impl SegmentPart {
    pub(super) const BOTH: [Self; 2] = [Self::Values, Self::Summary];

    pub(super) fn name(self, id: SegmentId) -> String {
        let extension = if self == Self::Values { "values" } else { "summary" };
        format!("{:011x}-{:016x}.{extension}", id.number, id.salt)
    }
}

fn segment_named(name: &str) -> Option<SegmentId> {
    let (number, salt) = name.split_once('.')?.0.split_once('-')?;
    let [number, salt] = [number, salt].map(|digits| u64::from_str_radix(digits, 16).ok());
    let id = SegmentId { number: number?, salt: salt? };
    let is_ours = SegmentPart::BOTH.iter().any(|part| part.name(id) == name);
    (is_ours && (1..1 << (63 - LINE_BITS)).contains(&id.number)).then_some(id)
}

/// An open folder. Its marker is locked: by all clients of one arena, or by a creator alone.
pub(super) struct DiskFolder {
    pub(super) path: PathBuf,
    pub(super) handle: File,
    marker: File,
    /// A number that a copy of the folder does not share.
    pub(super) identity: u64,
}

/// The marker's contents: the last arena that took the folder.
struct Tenancy {
    arena: u64,
    identity: u64,
    /// The arena's file, or nothing if the arena ends with its clients.
    path: PathBuf,
}

impl DiskFolder {
    /// Takes a folder for a new arena, and makes it if need be. Also returns its segments, in order.
    pub(super) fn claim(
        path: &Path,
        mode: u32,
        trusted: Option<u32>,
    ) -> Result<(Self, Vec<SegmentId>)> {
        let cannot = |cause| trouble(path, "use", &cause);
        make_folder(path, mode).map_err(cannot)?;
        if !list(path)?.0 {
            files::create(&path.join(format!("{MARKER}{FORMAT}")), mode).map_err(cannot)?;
        }
        let folder = Self::open(path).map_err(cannot)?;
        folder.vet(&folder.marker, mode, trusted, true)?;
        let is_alone = folder.lock(ByteLock::Exclusive, GRACE)?;
        let lasting = folder.tenancy().filter(|it| it.identity == folder.identity && it.exists());
        let why = match lasting {
            Some(Tenancy { path, .. }) => format!("the arena {path:?} has it. Open or remove that"),
            None if !is_alone => "another arena has it open. Close that in every process".into(),
            None => {
                let segments = list(path)?.1;
                return Ok((folder, segments));
            }
        };
        Err(refusal(path, ErrorKind::Busy, format_args!("{why}, or choose another folder.")))
    }

    /// Opens the folder of an existing arena.
    pub(super) fn join(path: &Path, arena: u64, identity: u64, timeout: Duration) -> Result<Self> {
        let gone = || {
            let why = "it was removed, replaced or taken by another arena since this one was \
                       created. Remove the arena and create it again.";
            refusal(path, ErrorKind::Corrupt, why)
        };
        let folder = files::if_found(Self::open(path)).map_err(|it| trouble(path, "open", &it))?;
        let folder = folder.ok_or_else(gone)?;
        if !folder.lock(ByteLock::Shared, timeout)? {
            return Err(refusal(path, ErrorKind::Busy, "another arena is being created on it."));
        }
        let is_taken = folder.tenancy().is_some_and(|tenancy| tenancy.arena != arena);
        if is_taken || folder.identity != identity { Err(gone()) } else { Ok(folder) }
    }

    fn open(path: &Path) -> io::Result<Self> {
        let handle = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)?;
        let marker = files::open(&path.join(format!("{MARKER}{FORMAT}")), libc::O_NONBLOCK)?;
        let metadata = marker.metadata()?;
        let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let born = born.map_or(0, |time| time.as_nanos() as u64);
        let identity = sum_of([metadata.ino(), born].map(u64::to_le_bytes).as_flattened());
        Ok(Self { path: path.into(), handle: past_streams(handle)?, marker, identity })
    }

    fn lock(&self, kind: ByteLock, limit: Duration) -> Result<bool> {
        let attempt = || kind.try_take(&self.marker, 0).map(|it| it.then_some(true)).transpose();
        let taken = poll(limit, |_| std::thread::sleep(Duration::from_millis(2)), attempt);
        taken.unwrap_or(Ok(false)).map_err(|cause| self.trouble("lock", &cause))
    }

    /// Refuses a file that a stranger may have written, since values may be unpickled. Otherwise
    /// it gives the file the arena's mode.
    pub(super) fn vet(
        &self,
        file: &File,
        mode: u32,
        trusted: Option<u32>,
        is_marker: bool,
    ) -> Result<()> {
        let metadata = file.metadata().map_err(|cause| self.trouble("use", &cause))?;
        let (owner, me) = (metadata.uid(), crate::sys::user());
        // Any client of a shared arena makes segments.
        if owner != me && Some(owner) != trusted && (is_marker || mode & 0o022 == 0) {
            let why = format!(
                "it has files of another user ({owner}). Choose another folder or, if you trust \
                 that user, give them as the `owner`."
            );
            return Err(refusal(&self.path, ErrorKind::PermissionDenied, why));
        }
        if !is_marker && owner == me && metadata.mode() & 0o777 != mode {
            let set = file.set_permissions(Permissions::from_mode(mode));
            set.map_err(|cause| self.trouble("use", &cause))?;
        }
        Ok(())
    }

    fn tenancy(&self) -> Option<Tenancy> {
        let mut bytes = [0; 24 + libc::PATH_MAX as usize];
        let len = files::read(&self.marker, &mut bytes, 0, 1).ok()?;
        let (words, path) = bytes[..len].split_at_checked(24)?;
        let [sum, arena, identity] =
            [0, 1, 2].map(|at| u64::from_le_bytes(words.as_chunks().0[at]));
        let path = std::ffi::OsStr::from_bytes(path).into();
        (sum == sum_of(&bytes[8..len])).then_some(Tenancy { arena, identity, path })
    }

    /// Records that a new arena has the folder. `lasting` is its file, if that outlasts its clients.
    pub(super) fn take_for(&self, arena: u64, lasting: Option<&Path>, mode: u32) -> Result<()> {
        let path = lasting.unwrap_or(Path::new("")).as_os_str().as_bytes();
        let rest = [&arena.to_le_bytes(), &self.identity.to_le_bytes(), path].concat();
        // Only its owner can change the mode, and another user has been trusted with it.
        let _ = self.marker.set_permissions(Permissions::from_mode(mode));
        files::write(&self.marker, [&sum_of(&rest).to_le_bytes(), &rest], 0)
            .and_then(|()| files::truncate(&self.marker, 8 + rest.len()))
            .and_then(|()| files::sync_folder(&self.handle))
            .map_err(|cause| self.trouble("write to", &cause))
    }

    /// Lets the arena's other clients in.
    pub(super) fn share(&self) -> Result<()> {
        self.lock(ByteLock::Shared, Duration::ZERO).map(drop)
    }

    /// A path to a segment's file that stays right if the folder is moved.
    pub(super) fn path_of(&self, id: SegmentId, part: SegmentPart) -> PathBuf {
        format!("/proc/thread-self/fd/{}/{}", self.handle.as_raw_fd(), part.name(id)).into()
    }

    /// Opens a segment's file, if it exists.
    pub(super) fn file(&self, id: SegmentId, part: SegmentPart) -> io::Result<Option<File>> {
        files::if_found(files::open(&self.path_of(id, part), libc::O_NONBLOCK))
    }

    /// The bytes of a segment's summary. A missing one is an empty one.
    pub(super) fn summary_of(&self, id: SegmentId) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Some(mut file) = self.file(id, SegmentPart::Summary)? {
            file.read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// The alignment that direct reads need in this folder, or 0 if they are refused.
    pub(super) fn direct_alignment(&self) -> usize {
        let path = format!("/proc/thread-self/fd/{}/{MARKER}{FORMAT}", self.handle.as_raw_fd());
        files::open(path.as_ref(), libc::O_DIRECT).map_or(0, |file| files::direct_alignment(&file))
    }

    pub(super) fn space(&self) -> Result<Space> {
        Space::of(&self.handle).map_err(|cause| self.trouble("use", &cause))
    }

    pub(super) fn trouble(&self, verb: &str, cause: &io::Error) -> Error {
        trouble(&self.path, verb, cause)
    }
}

impl Tenancy {
    /// Whether the arena can still be opened.
    fn exists(&self) -> bool {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path);
        file.is_ok_and(|file| {
            let geometry = read_geometry(&file, "");
            geometry.is_ok_and(|it| it.id == self.arena && !is_of_an_earlier_boot(&file, &it))
        })
    }
}

fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.exists()) else { return Ok(()) };
    let made = Vec::from_iter(path.ancestors().take_while(|folder| !folder.exists()));
    fs::create_dir_all(parent)?;
    let mode = mode | (mode & 0o444) >> 2;
    match DirBuilder::new().mode(mode).create(path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))?,
    }
    // A folder that may be written and not read cannot be synced.
    let parents = made.iter().filter_map(|folder| File::open(folder.parent()?).ok());
    parents.into_iter().try_for_each(|parent| files::sync_folder(&parent))
}

/// Whether the folder has a marker, and its segments. Without a marker, it must be empty.
fn list(path: &Path) -> Result<(bool, Vec<SegmentId>)> {
    let cannot = |cause| trouble(path, "use", &cause);
    let (mut has_marker, mut segments, mut other) = (false, BTreeSet::new(), None);
    for entry in fs::read_dir(path).map_err(cannot)? {
        let name = entry.map_err(cannot)?.file_name();
        let text = name.to_str().unwrap_or_default();
        match text.strip_prefix(MARKER).and_then(|format| format.parse().ok()) {
            Some(FORMAT) => has_marker = true,
            Some(format) if format > FORMAT => {
                let why = format!(
                    "it has format {format}, and this pinhold reads {FORMAT}. Upgrade pinhold."
                );
                return Err(refusal(path, ErrorKind::Unsupported, why));
            }
            _ if text == "lost+found" => {}
            _ => {
                segments.extend(segment_named(text));
                other = Some(name);
            }
        }
    }
    if let Some(name) = other.filter(|_| !has_marker) {
        let why = format!(
            "it has other files, such as {name:?}, and no {MARKER}{FORMAT}. Give an empty or a new \
             folder."
        );
        return Err(refusal(path, ErrorKind::InvalidInput, why));
    }
    let segments = Vec::from_iter(segments);
    if segments.windows(2).any(|pair| pair[0].number == pair[1].number) {
        let why = "it has the files of two disks. Copy a disk only into an empty folder.";
        return Err(refusal(path, ErrorKind::InvalidInput, why));
    }
    Ok((has_marker, segments))
}

pub(super) fn refusal(path: &Path, kind: ErrorKind, why: impl Display) -> Error {
    Error::new(kind, format!("cannot use the disk folder {path:?}: {why}"))
}

fn trouble(path: &Path, verb: &str, cause: &io::Error) -> Error {
    let plain = failed(format_args!("{verb} the disk folder {path:?}"), cause);
    let (kind, fix) = match cause.raw_os_error().unwrap_or(0) {
        libc::ENOSPC | libc::EDQUOT => (ErrorKind::Exhausted, "Free some space on its file system"),
        libc::EFBIG => (ErrorKind::Exhausted, "Raise the limit on a file's size (ulimit -f)"),
        libc::EMFILE => (ErrorKind::Os, "Raise the limit on open files (ulimit -n)"),
        libc::EIO => (ErrorKind::Os, "Its device may be failing; see the kernel's log"),
        libc::ENOENT => (plain.kind(), "If it was removed while in use, create the arena again"),
        libc::ENOTDIR => (ErrorKind::InvalidInput, "Give a folder, and not a file"),
        libc::EACCES | libc::EROFS => (plain.kind(), "Give a folder that this user may write to"),
        _ => return plain,
    };
    Error::caused(kind, format!("{plain}. {fix}."), cause)
}
