//! Giving a new arena a disk, and opening the disk of an existing one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::annex::{DiskSettings, MAX_DISK_SIZE, MAX_PATH_LEN, MAX_SLOTS, MIN_DISK_SIZE};
use super::folder::{DiskFolder, refusal};
use super::record::SegmentId;
use super::service::serve;
use super::tier::Tier;
use crate::arena::opened::Arena;
use crate::runtime::callback::say;
use crate::{ByteSize, Error, ErrorKind, Result};

/// The disk that a builder asks for.
#[derive(Clone, Debug)]
pub(crate) struct DiskOptions {
    folder: PathBuf,
    size: usize,
}

/// A folder that is locked for an arena that is being made.
pub(crate) struct ClaimedFolder {
    folder: DiskFolder,
    segments: Vec<SegmentId>,
    size: usize,
    mode: u32,
    trusted: Option<u32>,
}

impl DiskOptions {
    pub(crate) fn new(folder: PathBuf, size: usize) -> Self {
        Self { folder, size }
    }

    pub(crate) fn claim(&self, mode: u32, trusted: Option<u32>) -> Result<ClaimedFolder> {
        let invalid = |why: &str| refusal(&self.folder, ErrorKind::InvalidInput, why);
        if !(MIN_DISK_SIZE..=MAX_DISK_SIZE).contains(&self.size) {
            let [size, least, most] = [self.size, MIN_DISK_SIZE, MAX_DISK_SIZE].map(ByteSize);
            return Err(invalid(&format!("its size is {size}. Give {least} to {most}.")));
        }
        // Other clients have other working directories.
        let path = std::path::absolute(&self.folder).ok();
        let path = path.filter(|path| path.as_os_str().len() <= MAX_PATH_LEN);
        let path =
            path.ok_or_else(|| invalid(&format!("give a path of 1 to {MAX_PATH_LEN} bytes.")))?;
        let (folder, segments) = DiskFolder::claim(&path, mode, trusted)?;
        if segments.len() > MAX_SLOTS {
            return Err(invalid("it has more files than any disk has. Choose another folder."));
        }
        Ok(ClaimedFolder { folder, segments, size: self.size, mode, trusted })
    }

    /// Fails unless an existing arena has this very disk.
    pub(crate) fn agree_with(&self, arena: &Arena) -> Result<()> {
        let inode = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino())).ok();
        let has = match arena.disk_folder().zip(arena.disk_stats()) {
            Some((path, stats))
                if stats.size() == self.size && inode(path) == inode(&self.folder) =>
            {
                return Ok(());
            }
            Some((path, stats)) => {
                format!("{} ({} bytes) in {path:?}", ByteSize(stats.size()), stats.size())
            }
            None => "none".into(),
        };
        Err(Error::invalid(format!(
            "cannot open the arena with a disk of {} in {:?}: it has {has}. Ask for what it has, or \
             remove the arena first.",
            ByteSize(self.size),
            self.folder
        )))
    }
}

impl ClaimedFolder {
    pub(crate) fn annex_len(&self, memory: usize) -> usize {
        DiskSettings::sized(self.size, self.segments.len(), memory).annex_len()
    }

    /// Makes the folder the disk of a new arena. `lasting` is its file, if that outlasts its clients.
    pub(crate) fn found(
        self,
        memory: Arena,
        evicts: bool,
        lasting: Option<&Path>,
    ) -> Result<Arena> {
        let Self { folder, segments, size, mode, trusted } = self;
        let (path, identity) = (folder.path.clone(), folder.identity);
        let sized = DiskSettings::sized(size, segments.len(), memory.size());
        let settings = DiskSettings { mode, evicts, identity, path, ..sized };
        settings.write_to(&memory.member().segment)?;
        folder.take_for(memory.id(), lasting, mode)?;
        let tier = Tier::new(memory, settings, folder)?;
        tier.open_credit();
        tier.recover(&segments, trusted)?;
        tier.folder.share()?;

        let (space, used) = (tier.folder.space()?, tier.catalog().annex.header.log.used());
        if space.total != 0 && space.free.saturating_add(used) < size {
            let (path, room, size) =
                (&tier.folder.path, ByteSize(space.free + used), ByteSize(size));
            say!(Warn, "the file system of {path:?} has room for {room} of the disk's {size}.");
        }
        Ok(serve(tier))
    }
}

/// Gives a client of an existing arena its disk.
pub(crate) fn attach(memory: Arena) -> Result<Arena> {
    tier_under(memory).map(serve)
}

pub(super) fn tier_under(memory: Arena) -> Result<Tier> {
    let segment = &memory.member().segment;
    let settings = DiskSettings::read_from(segment)?;
    let folder =
        DiskFolder::join(&settings.path, memory.id(), settings.identity, segment.lock_timeout)?;
    Tier::new(memory, settings, folder)
}
