//! What a process keeps about an arena that it has open, and for how long.
//!
//! A block may outlive every `Arena`, yet counts itself in no shared place: each thread counts the
//! blocks and views that it makes and drops. When the last `Arena` goes, the sum can only fall, and
//! whoever sees it at zero ends the membership.

mod fork;
mod local;

use std::collections::HashMap;
use std::fs::File;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicIsize, AtomicU8, AtomicU64};
use std::sync::{Mutex, MutexGuard};

use super::file::Origin;
use super::format::cell::Word;
use super::format::geometry::flag;
use super::format::state::ClientId;
use super::shared::Client;
use super::shared::census::cannot_join;
use super::shared::lock::Patience;
use super::shared::segment::Segment;
use crate::Result;
use crate::memory::per_thread::ThreadTable;
use crate::memory::placement;
use crate::runtime::barrier;
use crate::runtime::callback::Hush;
use crate::sys::shm;
use crate::sys::sync::{Padded, lock};
pub(super) use local::Local;

/// An `Arena` is left.
const OPEN: u8 = 0;
/// The same, where the kernel offers no asymmetric barrier.
const OPEN_FENCED: u8 = 1;
const CLOSING: u8 = 2;

/// One opening of an arena.
pub(super) struct Member {
    pub(super) segment: Segment,
    pub(super) origin: Origin,
    /// The client id that the user named.
    pub(super) named: Option<u64>,
    /// Whether a thread's node decides its sub-pool.
    follows_threads: bool,
    /// The client, or 0 in a forked child until it needs one.
    id: AtomicU64,
    locals: ThreadTable<Local>,
    /// Read after a drop has counted itself, when the member may be gone. So it is never freed,
    /// only used again.
    phase: &'static AtomicU8,
    /// The count for threads that have no record.
    strays: Padded<AtomicIsize>,
}

/// The part of a member that is used only under the registry's lock.
struct Membership {
    member: NonNull<Member>,
    /// What keeps the client alive.
    life: Option<File>,
    locals: Vec<NonNull<Local>>,
    fork: fork::Family,
}

/// Holds that a forked child has for the views that it inherited, by line.
type Inherited = HashMap<u64, Vec<NonNull<Word>>>;

struct Registry {
    members: Vec<Membership>,
    spare_phases: Vec<&'static AtomicU8>,
}

// SAFETY: what the pointers lead to is either shared by atomics or used under the lock.
unsafe impl Send for Registry {}

/// It is held across `fork`, so a child finds it whole and knows every descriptor to close.
static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { members: Vec::new(), spare_phases: Vec::new() });

fn registry() -> MutexGuard<'static, Registry> {
    fork::watch();
    lock(&REGISTRY)
}

impl Registry {
    fn of(&mut self, member: &Member) -> &mut Membership {
        let found = self.members.iter_mut().rfind(|entry| entry.member == NonNull::from(member));
        found.expect("a member is registered for as long as it exists")
    }

    /// Ends the closing members with this phase that have nothing left.
    fn end_unused(&mut self, phase: &AtomicU8) {
        let is_unused = |entry: &Membership| {
            // Relaxed: `CLOSING` is written under the lock that we have.
            std::ptr::eq(entry.member().phase, phase)
                && phase.load(Relaxed) == CLOSING
                && entry.count() == 0
        };
        if let Some(index) = self.members.iter().position(is_unused) {
            let entry = self.members.swap_remove(index);
            self.spare_phases.push(entry.member().phase);
            entry.end();
        }
    }
}

impl Membership {
    fn member(&self) -> &Member {
        // SAFETY: only `end` frees it.
        unsafe { self.member.as_ref() }
    }

    /// The blocks and views that exist, or more if some are being dropped.
    fn count(&self) -> isize {
        // SAFETY: only `end` frees them.
        let counts = self.locals.iter().map(|local| unsafe { &local.as_ref().count });
        // Acquire: a drop that is counted has finished with the member.
        counts.chain([&self.member().strays.0]).map(|count| count.load(Acquire)).sum()
    }

    fn end(self) {
        let member = self.member();
        if let Some(client) = member.present_client() {
            let clear = |lane| client.clear_shelves(lane, Patience::Brief).unwrap_or(false);
            // Otherwise it ends as the dead do, and others clear up.
            if client.lanes_of(client.id).all(clear) {
                client.leave();
            }
        }
        if let Some(life) = &self.life
            && member.segment.geometry.has(flag::TEMPORARY)
        {
            member.origin.remove_if_last(life);
        }
        // SAFETY: they came from boxes, and no arena, block or view is left to use them.
        unsafe {
            self.locals.iter().for_each(|local| drop(Box::from_raw(local.as_ptr())));
            drop(Box::from_raw(self.member.as_ptr()));
        }
    }
}

/// Keeps a member open. Every clone of an `Arena` shares one.
pub(super) struct Opening(pub(super) NonNull<Member>);

// SAFETY: a member is made of atomics and of what never changes.
unsafe impl Send for Opening {}
// SAFETY: as above.
unsafe impl Sync for Opening {}

impl Opening {
    /// Joins an arena.
    pub(super) fn new(segment: Segment, origin: Origin, named: Option<u64>) -> Result<Self> {
        let locals = ThreadTable::new().map_err(cannot_join)?;
        let opening = {
            let (_hush, mut registry) = (Hush::new(), registry());
            let phase = registry.spare_phases.pop();
            let phase =
                phase.unwrap_or_else(|| &Box::leak(Box::new(Padded(AtomicU8::new(OPEN)))).0);
            // Relaxed: whatever shares the member publishes this too.
            phase.store(if barrier::is_asymmetric() { OPEN } else { OPEN_FENCED }, Relaxed);
            let (id, strays) = Default::default();
            let follows_threads = named.is_none() && placement::nodes().len() > 1;
            let member =
                Member { segment, origin, named, follows_threads, id, locals, phase, strays };
            let member = NonNull::from(Box::leak(Box::new(member)));
            let (locals, fork) = Default::default();
            registry.members.push(Membership { member, life: None, locals, fork });
            Self(member)
        };
        // SAFETY: `opening` keeps it.
        unsafe { opening.0.as_ref() }.client()?;
        Ok(opening)
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        let (_hush, mut registry) = (Hush::new(), registry());
        // SAFETY: it is not closing yet, so nothing has freed it.
        let member = unsafe { self.0.as_ref() };
        let phase = member.phase;
        // Relaxed: the barrier below orders it.
        phase.store(CLOSING, Relaxed);
        if registry.of(member).count() != 0 {
            // Now a drop is either counted below, or sees `CLOSING`.
            barrier::heavy();
        }
        registry.end_unused(phase);
    }
}

impl Member {
    /// This process's client, if it has one yet.
    #[inline]
    pub(super) fn present_client(&self) -> Option<Client<'_>> {
        // Acquire: pairs with `join`.
        let id = ClientId(self.id.load(Acquire));
        (id.0 != 0).then_some(Client { segment: &self.segment, id })
    }

    /// This process's client. A forked child joins here.
    #[inline]
    pub(super) fn client(&self) -> Result<Client<'_>> {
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
        // Release: publishes the seat to `present_client`.
        self.id.store(id.0, Release);
        Ok(Client { segment: &self.segment, id })
    }

    fn new_client(&self) -> Result<(File, ClientId)> {
        let life = shm::reopen(&self.segment.file).map_err(cannot_join)?;
        if self.segment.geometry.has(flag::TEMPORARY) {
            Origin::attend(&life, self.segment.lock_timeout)?;
        }
        let id = self.segment.join(&life)?;
        Ok((life, id))
    }

    /// Counts a new block or view. The caller has an `Arena`.
    #[inline(always)]
    pub(super) fn retain(&self, local: &Local) {
        if local.is_recorded {
            // Relaxed: only this thread writes it, and dropping the `Arena` publishes it.
            local.count.store(local.count.load(Relaxed) + 1, Relaxed);
        } else {
            self.strays.fetch_add(1, Relaxed);
        }
    }

    /// Counts a block or a view as gone.
    ///
    /// # Safety
    ///
    /// It was counted, `local` is this thread's record, and the caller uses neither again.
    #[inline(always)]
    pub(super) unsafe fn release(member: NonNull<Self>, local: Option<NonNull<Local>>) {
        // SAFETY: both exist until the count is written.
        let phase = unsafe {
            let phase = member.as_ref().phase;
            match local.map(|local| &local.as_ref().count) {
                // Release: pairs with `Membership::count`.
                Some(count) => count.store(count.load(Relaxed) - 1, Release),
                None => _ = member.as_ref().strays.fetch_sub(1, SeqCst),
            }
            phase
        };
        barrier::light();
        // Relaxed: the barrier orders it.
        if phase.load(Relaxed) != OPEN {
            released_slowly(phase);
        }
    }
}

#[cold]
fn released_slowly(phase: &AtomicU8) {
    barrier::full();
    // Relaxed: the fence orders it.
    if phase.load(Relaxed) == CLOSING {
        registry().end_unused(phase);
    }
}
