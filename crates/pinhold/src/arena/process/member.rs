//! The state of one opening that its threads share without a lock.

use std::fs::File;

use super::tally::{Phase, Tally};
use super::thread::ClientThread;
use crate::Result;
use crate::arena::file::{Name, attend};
use crate::arena::format::{ClientId, Word, flag};
use crate::arena::shared::{Client, Segment, cannot_join};
use crate::memory::per_thread::{Current, ThreadTable};
use crate::sys::shm;
use crate::sys::sync::Padded;

/// One opening of an arena.
pub(crate) struct Member {
    pub(crate) segment: Segment,
    /// The name that the arena was opened by.
    pub(crate) name: Option<Name>,
    /// The client id that the user named.
    pub(super) client_id: Option<u64>,
    /// The client's id, or 0 in a forked child until that needs a client.
    pub(super) id: Word,
    pub(super) threads: ThreadTable<ClientThread>,
    /// A drop reads the phase when the member may be gone, so phases are reused and never freed.
    pub(super) phase: &'static Phase,
    /// The tally of the threads that have no record.
    pub(super) strays: Padded<Tally>,
}

impl Member {
    /// This process's client, if it has one yet.
    #[inline]
    pub(crate) fn present_client(&self) -> Option<Client<'_>> {
        let id = ClientId(self.id.get());
        (id.0 != 0).then_some(Client { segment: &self.segment, id })
    }

    /// Seats a new client. Returns the file that keeps it alive, and its id.
    pub(super) fn new_client(&self) -> Result<(File, ClientId)> {
        let life = shm::reopen(&self.segment.file).map_err(cannot_join)?;
        if self.segment.geometry.has(flag::TEMPORARY) {
            attend(&life, self.segment.lock_timeout)?;
        }
        let id = self.segment.join(&life)?;
        Ok((life, id))
    }

    /// The calling thread's record, if it has one.
    #[inline(always)]
    pub(crate) fn thread(&self) -> Option<&ClientThread> {
        // SAFETY: a record lives as long as its member, and only this thread has its index.
        self.threads.get(Current::get()).map(|thread| unsafe { thread.as_ref() })
    }

    /// Counts a new block or view. The caller has an `Arena`.
    #[inline(always)]
    pub(crate) fn retain(&self, thread: &ClientThread) {
        self.strays.count_new(thread.is_recorded.then_some(&thread.tally));
    }
}
