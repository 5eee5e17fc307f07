//! Blocks: writable memory that one client owns.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::format::{Class, ClientId, Kind, Ticket};
use super::handle::Handle;
use super::heap::Spot;
use super::process::{ClientThread, Member, outlast_fork};
use super::shared::{Client, damaged};
use super::view::View;
use crate::runtime::callback::say;
use crate::sys::clock::now_ms;
use crate::{Error, ErrorKind, Rejected, Result};

/// Bytes in an arena that only this value may use. Dropping it frees them.
///
/// A new block holds whatever was there before. It starts on a multiple of 64 bytes, and keeps its
/// arena open.
///
/// After a `fork` it is still the parent's, which may free it at any time: the child must not read
/// or write it, and the child's drop frees nothing.
pub struct Block {
    start: NonNull<u8>,
    len: usize,
    member: NonNull<Member>,
    owner: ClientId,
    /// The number of the class whose shelf the block may go to, if there is one. It is a whole
    /// word, because copying a block would stall on a field that was written in parts.
    shelf: u64,
}

// SAFETY: a block owns its bytes, and any thread may free them.
unsafe impl Send for Block {}
// SAFETY: a shared reference only reads them.
unsafe impl Sync for Block {}

impl Block {
    /// # Safety
    ///
    /// The bytes are a block inside the arena that `thread`'s client owns and nothing else uses.
    /// `member` is the pointer that the arena's opening has.
    #[inline(always)]
    pub(super) unsafe fn new(
        member: NonNull<Member>,
        thread: &ClientThread,
        offset: usize,
        len: usize,
        class: Option<Class>,
    ) -> Self {
        // SAFETY: the caller guarantees that the member exists and the offset is inside the arena.
        let start = unsafe {
            member.as_ref().retain(thread);
            NonNull::new_unchecked(member.as_ref().segment.address(offset))
        };
        let shelf = class.map_or(u64::MAX, |class| class.index() as u64);
        Self { start, len, member, owner: thread.id, shelf }
    }

    #[inline(always)]
    pub(super) fn member(&self) -> &Member {
        // SAFETY: the member lives while this block is counted.
        unsafe { self.member.as_ref() }
    }

    /// Where it starts in its arena. That is the same in every process.
    #[inline(always)]
    pub fn offset(&self) -> usize {
        self.start.addr().get() - self.member().segment.address(0).addr()
    }

    /// The block's owner and place. This fails unless the owner is this process's client.
    pub(super) fn owned(&self) -> Result<(Client<'_>, Spot<'_>)> {
        let client = self.member().present_client().filter(|client| client.id == self.owner);
        let client = client.ok_or(Error::fixed(&(
            ErrorKind::Forked,
            "cannot use the block: it was inherited through fork, and is still the parent's. \
             Allocate one in the child, or export it before the fork and claim it after.",
        )))?;
        let spot = client.segment.spot(self.offset());
        let spot = spot.filter(|spot| spot.record.state() == self.owner.owns());
        Ok((client, spot.filter(|spot| spot.capacity >= self.len).ok_or_else(damaged)?))
    }

    /// Gives the block a state that a handle names.
    fn hand_over(&self, client: Client<'_>, spot: Spot<'_>, kind: Kind) -> Ticket {
        let count = client.sub_pools()[client.geometry.sub_pool_at(spot.offset)].tickets.0.bump();
        let ticket = Ticket::new(now_ms(), count);
        spot.record.len.set(self.len as u64);
        spot.record.set_state(kind.with(ticket.0));
        ticket
    }

    /// Gives up the bytes from `len` on. They are freed with the rest.
    #[cfg(feature = "disk")]
    pub(super) fn shorten(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Ends this `Block` without freeing its bytes.
    pub(super) fn disown(self) {
        let this = ManuallyDrop::new(self);
        // SAFETY: the block was counted, and its `Drop` does not run.
        unsafe { Member::release(this.member, this.member().thread().map(NonNull::from)) };
    }

    /// Gives the block up, for whoever first passes the handle to
    /// [`Arena::claim`](super::Arena::claim).
    ///
    /// The block outlives this process. If nobody claims it within the arena's
    /// [`claim_timeout`](super::ArenaBuilder::claim_timeout), it may be reclaimed when space is
    /// needed. A block inherited through `fork` gives a handle whose claim fails and says why.
    #[must_use = "nobody can claim the block without its handle"]
    pub fn export(self) -> Handle {
        let handle = self.owned().map_or(Handle::VOID, |(client, spot)| {
            Handle::new(&client.geometry, spot.offset, self.hand_over(client, spot, Kind::Exported))
        });
        self.disown();
        handle
    }

    /// Makes the block read-only, so that any number of processes can read it: pass
    /// [`View::handle`] to [`Arena::view`](super::Arena::view). It is freed with its last view.
    pub fn freeze(self) -> Result<View, Rejected<Self>> {
        let frozen = self.owned().and_then(|(client, spot)| {
            let hazard = self
                .member()
                .with_thread(|_, thread| thread.protect(client, spot.frozen_line()))?;
            outlast_fork(&self.member().segment).inspect_err(|_| hazard.set(0))?;
            let ticket = self.hand_over(client, spot, Kind::Frozen);
            let bytes = spot.offset..spot.offset + self.len;
            // SAFETY: the hazard protects the bytes, and this block's count passes to the view.
            Ok(unsafe {
                View::new(self.member, client.id, hazard, spot.frozen_line(), bytes, Some(ticket))
            })
        });
        match frozen {
            Ok(view) => {
                std::mem::forget(self);
                Ok(view)
            }
            Err(error) => Err(Rejected::new(error, self)),
        }
    }

    /// Frees a block that found no place on a shelf. This takes the fields and not the block, so
    /// that a block can stay in registers.
    ///
    /// # Safety
    ///
    /// The arguments are the fields of a block that is being dropped.
    #[inline(never)]
    unsafe fn free(member: NonNull<Member>, owner: ClientId, offset: usize) {
        // SAFETY: the member lives until the block is released below.
        let this = unsafe { member.as_ref() };
        if let Some(client) = this.present_client().filter(|client| client.id == owner)
            && !matches!(client.free(offset, owner.owns()), Ok(true))
        {
            say!(Error, "cannot free the block at offset {offset}: {}", damaged());
        }
        // SAFETY: the block was counted, and this is its end.
        unsafe { Member::release(member, this.thread().map(NonNull::from)) };
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        let offset = self.offset();
        match (self.member().thread(), Class::numbered(self.shelf)) {
            (Some(thread), Some(class))
                if thread.id == self.owner && thread.push(class, offset) =>
            {
                // SAFETY: the block was counted, and this is its end.
                unsafe { Member::release(self.member, Some(thread.into())) }
            }
            // SAFETY: the block is being dropped.
            _ => unsafe { Self::free(self.member, self.owner, offset) },
        }
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped while this block is counted, and are its alone.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Block {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Block {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("offset", &self.offset()).field("len", &self.len).finish()
    }
}
