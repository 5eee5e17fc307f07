//! Views: read-only memory that many may read at once.

use std::fmt;
use std::ops::{Deref, Range};
use std::ptr::NonNull;

use super::format::{ClientId, Ticket, Word};
use super::handle::Handle;
use super::process::Member;
use super::shared::{Client, Patience, unless_busy};
use crate::Result;
use crate::runtime::callback::say;

/// The bytes of a value or of a frozen block, with no copy. They do not change while it lives,
/// whatever becomes of the key, and that holds in a forked child too.
///
/// It starts on a multiple of 64 bytes, lies in a read-only mapping, and keeps its arena open.
pub struct View {
    start: NonNull<u8>,
    len: usize,
    member: NonNull<Member>,
    reader: ClientId,
    hazard: NonNull<Word>,
    line: u64,
    /// The ticket of a frozen block. A value has none.
    ticket: Option<Ticket>,
}

// SAFETY: the bytes never change, and any thread may clear a hazard.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// # Safety
    ///
    /// The bytes are inside the arena, `hazard` is `reader`'s on `line` and protects them, and the
    /// view has been counted. `member` is the pointer that the arena's opening has.
    #[inline(always)]
    pub(super) unsafe fn new(
        member: NonNull<Member>,
        reader: ClientId,
        hazard: &Word,
        line: u64,
        bytes: Range<usize>,
        ticket: Option<Ticket>,
    ) -> Self {
        // SAFETY: the caller guarantees that the member exists and the bytes are inside the arena.
        let start = unsafe { member.as_ref().segment.read_only().add(bytes.start) };
        let len = bytes.end - bytes.start;
        Self { start, len, member, reader, hazard: hazard.into(), line, ticket }
    }

    #[inline(always)]
    pub(super) fn member(&self) -> &Member {
        // SAFETY: the member lives while this view is counted.
        unsafe { self.member.as_ref() }
    }

    /// Where it starts in its arena. That is the same in every process.
    pub fn offset(&self) -> usize {
        self.start.addr().get() - self.member().segment.read_only().addr().get()
    }

    /// For a frozen block, the handle that [`Arena::view`](super::Arena::view) takes. It works for
    /// as long as any process has a view of the block. A value has none: share its key.
    pub fn handle(&self) -> Option<Handle> {
        Some(Handle::new(&self.member().segment.geometry, self.offset(), self.ticket?))
    }

    #[inline(never)]
    fn let_go(member: &Member, reader: ClientId, hazard: &Word, line: u64, is_frozen: bool) {
        let client = member.present_client();
        match (client, member.thread()) {
            (_, Some(thread)) if thread.id == reader => thread.unprotect(&member.segment, hazard),
            (Some(client), _) if client.id == reader => _ = client.clear_hazard(hazard),
            _ => member.drop_inherited(line),
        }
        if let Some(client) = client.filter(|_| is_frozen)
            && let Err(error) = shorten_scans(client).and(client.free_unless_viewed(line))
        {
            say!(Error, "cannot free a frozen block: {error}");
        }
    }
}

/// Shortens the scans after a burst of views, if that needs no wait. Whoever frees values does so
/// too, but an arena may have only frozen blocks.
fn shorten_scans(client: Client<'_>) -> Result<()> {
    if client.is_reach_too_long()
        && client.header().writer.lock.get() == 0
        && let Some(_locked) = unless_busy(client.lock_keys(Patience::Brief))?
    {
        client.shorten_reach();
    }
    Ok(())
}

impl Drop for View {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the hazard is in the member's mapping.
        let (thread, hazard) = (self.member().thread(), unsafe { self.hazard.as_ref() });
        match thread {
            Some(thread) if thread.id == self.reader && self.ticket.is_none() => {
                thread.unprotect(&self.member().segment, hazard);
            }
            _ => Self::let_go(self.member(), self.reader, hazard, self.line, self.ticket.is_some()),
        }
        // SAFETY: the view was counted, and this is its end.
        unsafe { Member::release(self.member, thread.map(NonNull::from)) };
    }
}

impl Deref for View {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped while this view is counted, and its hazard protects them.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("offset", &self.offset()).field("len", &self.len).finish()
    }
}
