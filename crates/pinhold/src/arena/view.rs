//! Views: read-only memory that many may hold.

use std::fmt;
use std::ops::{Deref, Range};
use std::ptr::NonNull;

use super::Handle;
use super::format::LINE;
use super::format::cell::Word;
use super::format::state::{ClientId, Ticket};
use super::process::Member;
use super::shared::Client;
use super::shared::holds::FROZEN;
use super::shared::lock::{Patience, unless_busy};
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
    hold: NonNull<Word>,
    line: u64,
    /// Only a frozen block has one.
    ticket: Option<Ticket>,
}

// SAFETY: the bytes never change, and any thread may drop a hold.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// # Safety
    ///
    /// The bytes are inside the arena, `hold` is `reader`'s on `line` and keeps them as they are,
    /// and the view has been counted. `member` is the pointer that its opening has.
    #[inline(always)]
    pub(super) unsafe fn new(
        member: NonNull<Member>,
        reader: ClientId,
        hold: &Word,
        line: u64,
        bytes: Range<usize>,
        ticket: Option<Ticket>,
    ) -> Self {
        // SAFETY: the caller's word.
        let start = unsafe { member.as_ref().segment.read_only().add(bytes.start) };
        Self {
            start,
            len: bytes.end - bytes.start,
            member,
            reader,
            hold: hold.into(),
            line,
            ticket,
        }
    }

    #[inline(always)]
    pub(super) fn member(&self) -> &Member {
        // SAFETY: it lives while this view is counted.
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
    fn let_go(member: &Member, reader: ClientId, hold: &Word, line: u64, is_frozen: bool) {
        let client = member.present_client();
        if client.is_some_and(|client| client.id == reader) {
            hold.set(0);
        } else {
            member.drop_inherited(line);
        }
        if let Some(client) = client.filter(|_| is_frozen)
            && let Err(error) = free_if_last(client, line)
        {
            say!(Error, "cannot free a frozen block: {error}");
        }
    }
}

fn free_if_last(client: Client<'_>, line: u64) -> Result<()> {
    let offset = (line & !FROZEN) as usize * LINE;
    let sub_pool = client.geometry.sub_pool_at(offset);
    let Some(heap) = unless_busy(client.heap(sub_pool, Patience::Brief))? else {
        client.sub_pools()[sub_pool].littered.set(1);
        return Ok(());
    };
    heap.release_unless_viewed(offset)
}

impl Drop for View {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it is in the member's mapping.
        let (local, hold) = (self.member().local(), unsafe { self.hold.as_ref() });
        match local {
            Some(local) if local.id == self.reader && self.ticket.is_none() => hold.set(0),
            _ => Self::let_go(self.member(), self.reader, hold, self.line, self.ticket.is_some()),
        }
        // SAFETY: it was counted, and this is its end.
        unsafe { Member::release(self.member, local.map(NonNull::from)) };
    }
}

impl Deref for View {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped while this view is counted, and its hold keeps them.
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
