//! An arena that this process has open.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;

use super::backing::{Backing, DiskStats};
use super::file::Name;
use super::format::{Geometry, flag};
use super::process::{Member, Opening};
use super::shared::Patience;
use crate::Result;

/// What an arena does when it has no room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// It refuses. That is best for epochs in shuffled order, where any value is as good as
    /// another.
    #[default]
    Refuse,
    /// It evicts the values that were used least recently, but none that is being read.
    Evict,
}

/// One client of an arena. Clones are the same client, which lasts until they and all their blocks
/// and views are dropped. In a forked child it goes on working, as a new client.
///
/// The processes in an arena trust each other with its contents.
#[derive(Clone)]
pub struct Arena {
    pub(super) member: NonNull<Member>,
    /// It is dropped before the opening, so that the folder is free once the name has gone.
    pub(super) disk: Option<Arc<dyn Backing>>,
    _opening: Arc<Opening>,
}

// SAFETY: the pointer is the opening's, which is `Send` and `Sync`.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    pub(super) fn new(opening: Opening) -> Self {
        Self { member: opening.0, disk: None, _opening: Arc::new(opening) }
    }

    #[inline(always)]
    pub(super) fn member(&self) -> &Member {
        // SAFETY: the opening keeps the member.
        unsafe { self.member.as_ref() }
    }

    #[inline(always)]
    pub(super) fn geometry(&self) -> &Geometry {
        &self.member().segment.geometry
    }

    /// The name that it was opened by.
    pub fn name(&self) -> Option<&str> {
        self.member().name.as_ref().map(Name::as_str)
    }

    /// The absolute path of the folder that it was opened in.
    pub fn folder(&self) -> Option<&Path> {
        self.member().name.as_ref().map(Name::folder)
    }

    /// A random number that was drawn when it was created.
    pub fn id(&self) -> u64 {
        self.geometry().id
    }

    /// Its whole size, in bytes.
    pub fn size(&self) -> usize {
        self.geometry().size
    }

    /// Its size without the metadata. While it is empty, one block can have all of that.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.geometry().size - self.geometry().payload
    }

    /// Whether memory evicts, as it always does above a disk.
    #[inline]
    pub(super) fn evicts(&self) -> bool {
        self.geometry().has(flag::EVICT)
    }

    /// What it does when it has no room or, if it has a disk, when that has none.
    pub fn when_full(&self) -> WhenFull {
        let evicts = self.disk.as_ref().map_or(self.evicts(), |disk| disk.evicts());
        if evicts { WhenFull::Evict } else { WhenFull::Refuse }
    }

    /// The absolute path of its disk's folder, if it has a disk.
    pub fn disk_folder(&self) -> Option<&Path> {
        self.disk.as_ref().map(|disk| disk.folder())
    }

    /// The counts of its disk, if it has one. They take no lock and constant time.
    pub fn disk_stats(&self) -> Option<DiskStats> {
        self.disk.as_ref().map(|disk| disk.stats())
    }

    /// Makes all earlier puts and removals, by any client, outlast a power cut. Without a disk
    /// nothing outlasts one, and this does nothing.
    pub fn flush(&self) -> Result<()> {
        self.disk.as_ref().map_or(Ok(()), |disk| disk.flush())
    }

    /// Where this client has it mapped for writing.
    pub fn base(&self) -> NonNull<u8> {
        self.member().segment.mapping().start()
    }

    /// For the Python package, and not a part of the API: where this client has its views.
    #[doc(hidden)]
    pub fn read_only_base(&self) -> NonNull<u8> {
        self.member().segment.read_only()
    }

    /// The offset of an address in one of this client's blocks or views, or anywhere else in its
    /// mappings. An offset means the same in every process.
    pub fn offset_of(&self, address: *const u8) -> Option<usize> {
        let offset = |base: NonNull<u8>| address.addr().wrapping_sub(base.addr().get());
        let offsets = [self.base(), self.read_only_base()].map(offset);
        offsets.into_iter().find(|&offset| offset < self.size())
    }

    /// The writable address of an offset. To use it, the caller must own the block that is there.
    pub fn address_of(&self, offset: usize) -> Option<NonNull<u8>> {
        NonNull::new(self.member().segment.address(offset)).filter(|_| offset < self.size())
    }

    /// Takes back what nobody uses: what dead clients owned or held, blocks idle in any client's
    /// cache, exports that were not claimed in time, and removed values. An allocation does this
    /// by itself before it fails.
    pub fn reclaim(&self) -> Result<()> {
        self.member().client()?.reclaim(Patience::Full)
    }

    /// Gives the file system back the space of the disk's segments that are mostly garbage. A put
    /// does such work by itself once the disk needs the room. Without a disk this does nothing.
    pub fn compact(&self) -> Result<()> {
        self.disk.as_ref().map_or(Ok(()), |disk| disk.compact())
    }
}

/// The descriptor to pass to another process, for [`Arena::from_fd`]. It is closed on `exec`.
///
/// Do not write or truncate the file through it. That needs no `unsafe`, but changes the bytes
/// under blocks and views.
impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.member().segment.file.as_fd()
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena")
            .field("name", &self.name())
            .field("id", &format_args!("{:016x}", self.id()))
            .field("size", &self.size())
            .finish()
    }
}
