//! Names, and the files that they stand for.

use std::fmt;
use std::fs::{self, File};
use std::io::ErrorKind::NotFound;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::open::{failed, is_at};
use crate::sys::descriptor;
use crate::sys::shm::{self, ByteLock};
use crate::{Error, ErrorKind, Result};

const PREFIX: &str = "pinhold.";
/// The prefix of the empty file that the creators of one name lock in turn.
const TURN_PREFIX: &str = "pinhold-new.";
/// The prefix of an arena that is being made, where the file system has no unnamed files.
const DRAFT_PREFIX: &str = "pinhold-draft.";
const MAX_LEN: usize = 200;

/// The names of the arenas in a folder, in order.
pub(crate) fn list(folder: &Path) -> Result<Vec<String>> {
    names_after(PREFIX, folder)
}

fn names_after(prefix: &str, folder: &Path) -> Result<Vec<String>> {
    let cannot = |cause| failed(format_args!("list the arenas in {folder:?}"), &cause);
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(cannot)? {
        let file_name = entry.map_err(cannot)?.file_name();
        let name = file_name.to_str().and_then(|name| name.strip_prefix(prefix));
        names.extend(name.filter(|name| fault_of(name).is_none()).map(str::to_owned));
    }
    names.sort();
    Ok(names)
}

fn fault_of(name: &str) -> Option<&'static str> {
    match name {
        "" => Some("it is empty"),
        _ if name.len() > MAX_LEN => Some("it is longer than 200 bytes"),
        _ if name.contains('/') => Some("it has a `/` (to choose the folder, set PINHOLD_DIR)"),
        _ if name.contains("..") || name == "." => Some("it has `..`, or is `.`"),
        _ if name.contains(char::is_control) => Some("it has a control character"),
        _ => None,
    }
}

#[derive(Clone)]
pub(crate) struct Name {
    name: String,
    path: PathBuf,
}

impl Name {
    pub(crate) fn new(name: &str, folder: &Path) -> Result<Self> {
        if let Some(fault) = fault_of(name) {
            return Err(Error::invalid(format!(
                "{name:?} cannot name an arena: {fault}. Use a plain name such as \"train\"."
            )));
        }
        // The process may change its directory before it removes a temporary arena.
        let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
        Ok(Self { name: name.to_owned(), path: folder.join(format!("{PREFIX}{name}")) })
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.name
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn folder(&self) -> &Path {
        self.path.parent().expect("it was joined to a folder")
    }

    fn turn_path(&self) -> PathBuf {
        self.folder().join(format!("{TURN_PREFIX}{}", self.name))
    }

    /// The path of the draft, which only the holder of the name's [`Turn`] uses.
    pub(super) fn draft_path(&self) -> PathBuf {
        self.folder().join(format!("{DRAFT_PREFIX}{}", self.name))
    }

    pub(crate) fn not_found(&self) -> Error {
        let message = format!(
            "there is no arena {:?} in {:?}. Create it with a size, or check PINHOLD_DIR.",
            self.name,
            self.folder()
        );
        Error::new(ErrorKind::NotFound, message)
    }

    /// Anyone may put a file in a folder such as /dev/shm, so only some are trusted.
    fn vet(&self, metadata: &fs::Metadata, verb: &str, trusted: Option<u32>) -> Result<()> {
        let (owner, me) = (metadata.uid(), crate::sys::user());
        let (kind, why) = if metadata.is_symlink() {
            (ErrorKind::InvalidInput, "it is a symbolic link. Choose another name.".into())
        } else if !metadata.is_file() {
            (ErrorKind::InvalidInput, "it is not a pinhold arena. Choose another name.".into())
        } else if owner != me && Some(owner) != trusted {
            let why = format!(
                "it belongs to another user ({owner}). Choose another name or, if you trust that \
                 user, give them as the `owner`."
            );
            (ErrorKind::PermissionDenied, why)
        } else {
            return Ok(());
        };
        Err(Error::new(kind, format!("cannot {verb} {self}: {why}")))
    }

    /// Opens a file if it can be trusted. Returns `None` if there is no such file.
    fn open_file(
        &self,
        path: &Path,
        create: Option<u32>,
        trusted: Option<u32>,
    ) -> Result<Option<File>> {
        let mut options = File::options();
        options.read(true).write(true).create(create.is_some()).mode(create.unwrap_or(0));
        let verb = if create.is_some() { "create" } else { "open" };
        let cannot = |cause| failed(format_args!("{verb} {self}"), &cause);
        options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        match options.open(path).and_then(descriptor::past_streams) {
            Ok(file) => {
                self.vet(&file.metadata().map_err(cannot)?, verb, trusted)?;
                Ok(Some(file))
            }
            Err(cause) if cause.kind() == NotFound && create.is_none() => Ok(None),
            Err(cause) => {
                fs::symlink_metadata(path)
                    .map_or(Ok(()), |there| self.vet(&there, verb, trusted))?;
                Err(cannot(cause))
            }
        }
    }

    pub(crate) fn open(&self, trusted: Option<u32>) -> Result<Option<File>> {
        self.open_file(&self.path, None, trusted)
    }

    /// Waits until no other process is creating this name, so that only one reserves memory.
    pub(crate) fn take_turn(&self, mode: u32, trusted: Option<u32>) -> Result<Turn> {
        let path = self.turn_path();
        loop {
            let file = self.open_file(&path, Some(mode), trusted)?.expect("it was created");
            let taken = ByteLock::Exclusive.take(&file, 0);
            taken.map_err(|cause| failed(format_args!("create {self}"), &cause))?;
            // The previous creator has removed the file that it locked, unless it was killed.
            if is_at(&file, &path) {
                return Ok(Turn { file, path, draft: self.draft_path() });
            }
        }
    }

    /// Gives a finished arena its name, in one step.
    pub(crate) fn give_to(&self, file: &File) -> Result<()> {
        let draft = self.draft_path();
        let linked = if is_at(file, &draft) {
            fs::hard_link(draft, &self.path)
        } else {
            shm::link(file, &self.path)
        };
        linked.map_err(|cause| failed(format_args!("create {self}"), &cause))
    }

    /// Removes what a creator that was killed has left.
    fn clear_up(&self, trusted: Option<u32>) {
        if let Ok(Some(file)) = self.open_file(&self.turn_path(), None, trusted)
            && ByteLock::Exclusive.try_take(&file, 0).unwrap_or(false)
            && is_at(&file, &self.turn_path())
        {
            drop(Turn { file, path: self.turn_path(), draft: self.draft_path() });
        }
    }

    /// Clears up this user's other drafts in the folder, which keep their memory until removed.
    pub(super) fn clear_up_other_drafts(&self) {
        for name in names_after(DRAFT_PREFIX, self.folder()).unwrap_or_default() {
            if let Some(other) = Self::new(&name, self.folder()).ok().filter(|_| name != self.name)
            {
                other.clear_up(None);
            }
        }
    }

    pub(crate) fn remove(&self, trusted: Option<u32>) -> Result<()> {
        self.clear_up(trusted);
        let cannot = |cause: std::io::Error| match cause.kind() {
            NotFound => self.not_found(),
            _ => failed(format_args!("remove {self}"), &cause),
        };
        self.vet(&fs::symlink_metadata(&self.path).map_err(cannot)?, "remove", trusted)?;
        fs::remove_file(&self.path).map_err(cannot)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the arena {:?} ({:?})", self.name, self.path)
    }
}

/// The right to create a name.
pub(crate) struct Turn {
    file: File,
    path: PathBuf,
    draft: PathBuf,
}

impl Drop for Turn {
    fn drop(&mut self) {
        // The draft goes first, because a draft is found only through its turn's file.
        let _ = fs::remove_file(&self.draft);
        let _ = fs::remove_file(&self.path);
        // Closing would not unlock: a child that was forked meanwhile has a copy of the descriptor.
        let _ = ByteLock::Released.try_take(&self.file, 0);
    }
}
