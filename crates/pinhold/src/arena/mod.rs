//! Memory that processes share, and that survives any of them being killed.
//!
//! An *arena* is one file in memory, cut into *sub-pools* that are each on a NUMA node. Each opening
//! of it is a *client*. A client allocates a [`Block`] and then drops it, exports it as a [`Handle`]
//! for another to claim, freezes it, or publishes it under a key. Frozen blocks and values are
//! read through a [`View`].
//!
//! ```
//! use pinhold::{Arena, Handle};
//!
//! let arena = Arena::anonymous().size(16 << 20).create()?;
//! let other = Arena::from_fd(&arena)?; // Usually in another process.
//!
//! let mut block = arena.alloc(5)?;
//! block.copy_from_slice(b"batch");
//! let wire: [u8; 16] = block.export().to_bytes();
//! assert_eq!(&other.claim(Handle::from_bytes(wire))?[..], b"batch");
//!
//! arena.put("sample/7", b"pixels")?;
//! assert_eq!(other.get("sample/7")?.as_deref(), Some(&b"pixels"[..]));
//! # Ok::<(), pinhold::Error>(())
//! ```

// Layers, lowest first.
mod format;

mod shared;

mod heap;

mod keys;

mod file;
mod room;

mod process;

mod attach;
mod block;
mod builder;
mod check;
mod handle;
mod map;
mod stats;
mod transfer;
mod view;

#[cfg(test)]
mod crash_tests;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::Result;
pub use attach::{Attachment, DeviceBytes};
pub use block::Block;
pub use builder::{ArenaBuilder, WhenFull};
use file::Origin;
use format::geometry::{Geometry, flag};
pub use handle::Handle;
pub use map::Keys;
use process::{Member, Opening};
use shared::lock::Patience;
pub use stats::{ArenaStats, ClientStats, SubPoolStats};
pub use transfer::Request;
pub use view::View;

/// One client of an arena. Clones are the same client, which lasts until they and all their blocks
/// and views are dropped. In a forked child it goes on working, as a new client.
///
/// The processes in an arena trust each other with its contents.
#[derive(Clone)]
pub struct Arena {
    member: NonNull<Member>,
    _opening: Arc<Opening>,
}

// SAFETY: the pointer is the opening's, which is `Send` and `Sync`.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    fn new(opening: Opening) -> Self {
        Self { member: opening.0, _opening: Arc::new(opening) }
    }

    #[inline(always)]
    fn member(&self) -> &Member {
        // SAFETY: the opening keeps it.
        unsafe { self.member.as_ref() }
    }

    #[inline(always)]
    fn geometry(&self) -> &Geometry {
        &self.member().segment.geometry
    }

    /// Starts to open or create the arena with this name: up to 200 bytes, with no `/` or `..`.
    pub fn builder(name: impl Into<String>) -> ArenaBuilder {
        ArenaBuilder::new(Some(name.into()))
    }

    /// Starts to create an arena that has no name. It is passed on as a descriptor, and vanishes
    /// with its last user.
    pub fn anonymous() -> ArenaBuilder {
        ArenaBuilder::new(None)
    }

    /// Opens the arena with this name. It costs the same at any size.
    pub fn open(name: impl Into<String>) -> Result<Self> {
        Self::builder(name).open()
    }

    /// Opens the arena that a descriptor refers to, as [`ArenaBuilder::open_fd`] does.
    pub fn from_fd(descriptor: impl AsFd) -> Result<Self> {
        Self::anonymous().open_fd(descriptor)
    }

    /// Removes the arena with this name, as [`ArenaBuilder::remove`] does. For a key, see
    /// [`Arena::remove_key`].
    pub fn remove(name: impl Into<String>) -> Result<()> {
        Self::builder(name).remove()
    }

    /// The names of the arenas in `PINHOLD_DIR`, or else in `/dev/shm`, in order.
    pub fn list() -> Result<Vec<String>> {
        file::list(&file::folder())
    }

    fn named(&self) -> Option<&file::Name> {
        match &self.member().origin {
            Origin::Named(name) => Some(name),
            Origin::Descriptor => None,
        }
    }

    /// The name that it was opened by.
    pub fn name(&self) -> Option<&str> {
        self.named().map(file::Name::as_str)
    }

    /// The absolute path of the folder that it was opened in.
    pub fn folder(&self) -> Option<&Path> {
        self.named().map(file::Name::folder)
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

    #[inline]
    fn evicts(&self) -> bool {
        self.geometry().has(flag::EVICT)
    }

    /// What it does when it has no room.
    pub fn when_full(&self) -> WhenFull {
        if self.evicts() { WhenFull::Evict } else { WhenFull::Refuse }
    }

    /// Where this client has it mapped for writing.
    pub fn base(&self) -> NonNull<u8> {
        self.member().segment.mapping().start()
    }

    /// The offset of an address in one of this client's blocks or views, or anywhere else in its
    /// mappings. An offset means the same in every process.
    pub fn offset_of(&self, address: *const u8) -> Option<usize> {
        let offset = |base: NonNull<u8>| address.addr().wrapping_sub(base.addr().get());
        let offsets = [self.base(), self.member().segment.read_only()].map(offset);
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
