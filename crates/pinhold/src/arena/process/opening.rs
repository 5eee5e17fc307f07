//! The life of an opening: joining the arena, giving each thread a record, and leaving.

use std::ptr::NonNull;

use super::fork::watch_forks;
use super::member::Member;
use super::registry::{Membership, registry};
use super::tally::Phase;
use super::thread::ClientThread;
use crate::Result;
use crate::arena::file::Name;
use crate::arena::format::Word;
use crate::arena::shared::{Client, Segment, cannot_join};
use crate::memory::per_thread::{Current, ThreadTable};
use crate::runtime::barrier;
use crate::runtime::callback::Hush;
use crate::sys::sync::Padded;

/// Keeps a member open. Every clone of an `Arena` shares one opening.
pub(crate) struct Opening(pub(crate) NonNull<Member>);

// SAFETY: a member is made of atomics and of what never changes.
unsafe impl Send for Opening {}
// SAFETY: as above.
unsafe impl Sync for Opening {}

impl Opening {
    /// Joins an arena.
    pub(crate) fn new(
        segment: Segment,
        name: Option<Name>,
        client_id: Option<u64>,
    ) -> Result<Self> {
        let threads = ThreadTable::new().map_err(cannot_join)?;
        watch_forks();
        let opening = {
            let (_hush, mut registry) = (Hush::new(), registry());
            let phase = registry.spare_phases.pop();
            let phase = phase.unwrap_or_else(|| &Box::leak(Box::<Padded<Phase>>::default()).0);
            phase.open(barrier::is_asymmetric());
            let (id, strays) = (Word::zero(), Padded::default());
            let member = Member { segment, name, client_id, id, threads, phase, strays };
            let member = NonNull::from(Box::leak(Box::new(member)));
            let (threads, fork) = Default::default();
            registry.members.push(Membership { member, life: None, threads, fork });
            Self(member)
        };
        // SAFETY: `opening` keeps the member.
        unsafe { opening.0.as_ref() }.client()?;
        Ok(opening)
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        let (_hush, mut registry) = (Hush::new(), registry());
        // SAFETY: the member is not closing yet, so nothing has freed it.
        let member = unsafe { self.0.as_ref() };
        let phase = member.phase;
        phase.close(|| registry.of(member).count());
        registry.end_unused(phase);
    }
}

impl Member {
    /// This process's client. A forked child joins here.
    #[inline]
    pub(crate) fn client(&self) -> Result<Client<'_>> {
        self.present_client().map_or_else(|| self.join(), Ok)
    }

    #[cold]
    fn join(&self) -> Result<Client<'_>> {
        let mut registry = registry();
        if let Some(client) = self.present_client() {
            return Ok(client);
        }
        let (life, id) = self.new_client()?;
        registry.of(self).life = Some(life);
        self.id.set(id.0);
        Ok(Client { segment: &self.segment, id })
    }

    /// Runs `work` as this process's client, with the calling thread's record.
    #[inline(always)]
    pub(crate) fn with_thread<'a, T>(
        &'a self,
        work: impl FnOnce(Client<'a>, &ClientThread) -> Result<T>,
    ) -> Result<T> {
        let mut stand_in = None;
        let thread = match self.thread() {
            Some(thread) => thread,
            None => self.new_thread(&mut stand_in)?,
        };
        work(Client { segment: &self.segment, id: thread.id }, thread)
    }

    #[cold]
    fn new_thread<'a>(
        &'a self,
        stand_in: &'a mut Option<Box<ClientThread>>,
    ) -> Result<&'a ClientThread> {
        let (client, current) = (self.client()?, Current::refresh());
        // The thread's index may come with the record of a thread that has ended.
        if let Some(thread) = self.thread() {
            return Ok(thread);
        }
        let thread = Box::new(ClientThread::new(client, current, self.client_id));
        if !thread.is_recorded {
            return Ok(stand_in.insert(thread));
        }
        let thread = NonNull::from(Box::leak(thread));
        registry().of(self).threads.push(thread);
        self.threads.set(current, thread);
        // SAFETY: as in `Member::thread`.
        Ok(unsafe { thread.as_ref() })
    }

    /// Counts a block or a view as gone, which may end the member.
    ///
    /// # Safety
    ///
    /// The block or view was counted, `thread` is the calling thread's record, and the caller uses
    /// neither that nor the member again.
    #[inline(always)]
    pub(crate) unsafe fn release(member: NonNull<Self>, thread: Option<NonNull<ClientThread>>) {
        // SAFETY: the member and the record exist until the drop is counted.
        let (member, own) = unsafe { (member.as_ref(), thread.map(|it| &it.as_ref().tally)) };
        member.phase.count_drop(own, &member.strays, |phase| registry().end_unused(phase));
    }
}
