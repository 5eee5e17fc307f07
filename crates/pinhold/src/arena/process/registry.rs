//! The list of this process's openings, and ending one when nothing uses it.

use std::collections::HashMap;
use std::fs::File;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard};

use super::member::Member;
use super::tally::{Phase, Tally};
use super::thread::ClientThread;
use crate::arena::file::remove_if_last;
use crate::arena::format::{ClientId, Word, flag};
use crate::arena::shared::Patience;
use crate::sys::sync::lock;

/// The part of a member that is used only under the registry's lock.
pub(super) struct Membership {
    pub(super) member: NonNull<Member>,
    /// The open file whose byte lock keeps the client alive.
    pub(super) life: Option<File>,
    pub(super) threads: Vec<NonNull<ClientThread>>,
    pub(super) fork: Family,
}

#[derive(Default)]
pub(super) struct Family {
    /// What the child is to get. It is set only during a fork.
    pub(super) legacy: Option<Legacy>,
    pub(super) inherited: Inherited,
    /// Whether this process's client protects everything, for views that it inherited.
    pub(super) protects_all: bool,
    /// The files that keep ancestors alive which protect everything on this process's behalf.
    pub(super) guardians: Vec<File>,
}

pub(super) enum Legacy {
    /// A client for the child. If there was no room for its hazards, it protects everything.
    Heir { life: File, id: ClientId, hazards: Option<Inherited> },
    /// There was no room for a client, so the parent protects everything while either lives.
    Guardian,
}

/// The hazards that a forked child has for the views that it inherited, by line.
pub(super) type Inherited = HashMap<u64, Vec<NonNull<Word>>>;

pub(super) struct Registry {
    pub(super) members: Vec<Membership>,
    pub(super) spare_phases: Vec<&'static Phase>,
}

// SAFETY: what the pointers lead to is either shared by atomics or used under the lock.
unsafe impl Send for Registry {}

/// The lock is held across `fork`, so a child finds the registry whole and knows every descriptor
/// to close.
pub(super) fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> =
        Mutex::new(Registry { members: Vec::new(), spare_phases: Vec::new() });
    lock(&REGISTRY)
}

impl Registry {
    pub(super) fn of(&mut self, member: &Member) -> &mut Membership {
        let found = self.members.iter_mut().rfind(|entry| entry.member == NonNull::from(member));
        found.expect("a member is registered for as long as it exists")
    }

    /// Ends the member that has this phase, if it is closing and has no block or view left.
    pub(super) fn end_unused(&mut self, phase: &Phase) {
        let is_unused = |entry: &Membership| {
            std::ptr::eq(entry.member().phase, phase) && phase.is_closing() && entry.count() == 0
        };
        if let Some(index) = self.members.iter().position(is_unused) {
            let entry = self.members.swap_remove(index);
            self.spare_phases.push(entry.member().phase);
            entry.end();
        }
    }
}

impl Membership {
    pub(super) fn member(&self) -> &Member {
        // SAFETY: only `end` frees the member.
        unsafe { self.member.as_ref() }
    }

    /// The blocks and views that exist, or more if some are being dropped.
    pub(super) fn count(&self) -> isize {
        // SAFETY: only `end` frees the threads' records.
        let tallies = self.threads.iter().map(|thread| unsafe { &thread.as_ref().tally });
        tallies.chain([&self.member().strays.0]).map(Tally::get).sum()
    }

    fn end(self) {
        let member = self.member();
        if let Some(client) = member.present_client() {
            let clear = |lane| client.clear_shelves(lane, Patience::Brief).unwrap_or(false);
            // If a sub-pool is busy, the client stays seated, and others bury it as a dead one.
            if client.lanes_of(client.id).all(clear) {
                client.leave();
            }
        }
        if let Some(life) = &self.life
            && member.segment.geometry.has(flag::TEMPORARY)
        {
            remove_if_last(member.name.as_ref(), life);
        }
        // SAFETY: the records and the member came from boxes, and nothing is left to use them.
        unsafe {
            self.threads.iter().for_each(|thread| drop(Box::from_raw(thread.as_ptr())));
            drop(Box::from_raw(self.member.as_ptr()));
        }
    }
}
