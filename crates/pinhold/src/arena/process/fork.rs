//! What happens to open arenas at a `fork`.
//!
//! The parent may drop a view before the child has run at all. So the parent makes the child's
//! client and copies the hazards, before the fork. A parent that has no views makes nothing, and
//! its child joins when it first needs to.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::MutexGuard;

use super::fork_count::count_start_or_end;
use super::member::Member;
use super::registry::{Inherited, Legacy, Membership, Registry, registry};
use crate::arena::shared::{Client, SpareCursor, hazard_line};
use crate::runtime::fork::{ForkHandlers, Generation};

thread_local! {
    // The registry's guard. It has no destructor, so a fork works in a thread that is ending.
    static LOCKED: Cell<Option<NonNull<MutexGuard<'static, Registry>>>> = const { Cell::new(None) };
}

pub(super) fn watch_forks() {
    // SAFETY: the handlers use only the registry, which is locked across the fork.
    static HANDLERS: ForkHandlers =
        unsafe { ForkHandlers::new(Some(before), Some(in_parent), in_child) };
    Generation::current(); // From here on, a child's threads find no records.
    assert!(HANDLERS.add(), "out of memory for a fork handler");
}

extern "C" fn before() {
    // Threads that raced in `watch_forks` have each added the handlers.
    if LOCKED.get().is_some() {
        return;
    }
    let mut registry = Box::new(registry());
    count_start_or_end();
    for entry in &mut registry.members {
        entry.member().segment.pass_to_children();
        entry.fork.legacy = entry.member().legacy(entry.fork.protects_all);
    }
    LOCKED.set(Some(NonNull::from(Box::leak(registry))));
}

fn after(each: impl FnMut(&mut Membership)) {
    if let Some(registry) = LOCKED.take() {
        count_start_or_end();
        // SAFETY: `before` made the pointer from a box, on this thread.
        unsafe { Box::from_raw(registry.as_ptr()) }.members.iter_mut().for_each(each);
    }
}

/// If the fork failed, closing the heir's life here makes it a dead client like any other.
extern "C" fn in_parent() {
    after(|entry| entry.fork.legacy = None);
}

extern "C" fn in_child() {
    after(|entry| {
        let parents = entry.life.take();
        let (life, id, hazards) = match entry.fork.legacy.take() {
            Some(Legacy::Heir { life, id, hazards }) => (Some(life), id.0, hazards),
            Some(Legacy::Guardian) => {
                entry.fork.guardians.extend(parents);
                Default::default()
            }
            None => Default::default(),
        };
        entry.fork.protects_all = life.is_some() && hazards.is_none();
        (entry.life, entry.fork.inherited) = (life, hazards.unwrap_or_default());
        entry.member().id.set(id);
        if let Some(heir) = entry.member().present_client() {
            heir.seat().pid.set(std::process::id().into());
        }
    });
}

/// Gives `heir` a hazard on each line, or on none if there is no room for them all.
fn copy_hazards(heir: Client<'_>, lines: &[u64]) -> Option<Inherited> {
    let (mut hazards, cursor) = (Inherited::new(), SpareCursor::at(0));
    for &line in lines {
        let Ok(hazard) = heir.protect(line, None, &cursor) else {
            heir.clear_hazards_of(heir.id.seat());
            return None;
        };
        hazards.entry(line).or_default().push(hazard.into());
    }
    Some(hazards)
}

pub(super) fn lines_of(client: Client<'_>) -> Vec<u64> {
    client.hazards_of(client.id).map(|(_, word)| hazard_line(word)).collect()
}

/// Makes `heir` protect `lines`. Without them, or without room for them, it protects everything.
pub(super) fn hand_down(heir: Client<'_>, lines: Option<Vec<u64>>) -> Option<Inherited> {
    let hazards = lines.and_then(|lines| copy_hazards(heir, &lines));
    heir.seat().protects_all.set(hazards.is_none().into());
    heir.header().hazards.copies.bump();
    hazards
}

impl Member {
    /// What a child is to get. With `protects_all`, this process has views that have no hazard.
    fn legacy(&self, protects_all: bool) -> Option<Legacy> {
        let parent = self.present_client()?;
        let lines = (!protects_all).then(|| lines_of(parent));
        if lines.as_ref().is_some_and(Vec::is_empty) {
            return None;
        }
        let Ok((life, id)) = self.new_client() else {
            hand_down(parent, None);
            return Some(Legacy::Guardian);
        };
        Some(Legacy::Heir { life, id, hazards: hand_down(Client { id, ..parent }, lines) })
    }

    /// Clears the hazard that this process has for an inherited view.
    pub(crate) fn drop_inherited(&self, line: u64) {
        let mut registry = registry();
        if let Some(hazard) = registry.of(self).fork.inherited.get_mut(&line).and_then(Vec::pop) {
            // SAFETY: the hazard is in this member's mapping.
            self.segment.clear_hazard(unsafe { hazard.as_ref() });
        }
    }
}
