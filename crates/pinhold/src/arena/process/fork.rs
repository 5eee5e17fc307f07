//! What happens to open arenas at a `fork`.
//!
//! The parent may drop a view before the child has run at all, so it is the parent that makes the
//! child's client and copies the holds, before the fork. Where it has no views it makes nothing,
//! and the child joins when it first needs to. A view that another thread takes after the copying
//! is kept back until the fork is over, so the child never gets one that it has no hold for.

use std::cell::Cell;
use std::fs::File;
use std::ptr::NonNull;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use super::{Inherited, Member, Membership, Registry, registry};
use crate::arena::format::state::ClientId;
use crate::arena::shared::Client;
use crate::arena::shared::holds::held_line;
use crate::runtime::fork::Generation;
use crate::sys::sync::Padded;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Family {
    /// Set only during a fork.
    legacy: Option<Legacy>,
    inherited: Inherited,
    /// Whether this process's client holds everything, for views that it inherited.
    holds_all: bool,
    /// The lives of ancestors that hold everything on this process's behalf.
    guardians: Vec<File>,
}

enum Legacy {
    /// A client for the child. If there was no room for its holds, it holds everything.
    Heir { life: File, id: ClientId, holds: Option<Inherited> },
    /// There was no room for one, so the parent holds everything while either lives.
    Guardian,
}

/// A view waits at least this long for a fork, which may in turn be waiting for its thread.
const LONG_FORK: Duration = Duration::from_secs(10);

/// Counts the starts and the ends of forks, so it is odd during one.
///
/// SeqCst throughout: a reader takes its hold and then reads this, and a fork does the reverse.
static FORKS: Padded<AtomicU64> = Padded(AtomicU64::new(0));

thread_local! {
    // It has no destructor, so it works in a thread that is ending.
    static LOCKED: Cell<Option<NonNull<MutexGuard<'static, Registry>>>> = const { Cell::new(None) };
}

pub(super) fn watch() {
    // No `Once`: a child forked while another thread ran it would wait for ever.
    static WATCHING: AtomicBool = AtomicBool::new(false);
    // Acquire and Release: whoever reads `true` comes after the handlers were added.
    if !WATCHING.load(Acquire) {
        Generation::current(); // From here on, a child's threads find no records.
        // SAFETY: the handlers use only the registry, which is locked across the fork.
        let added = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        assert_eq!(added, 0, "out of memory for a fork handler");
        WATCHING.store(true, Release);
    }
}

extern "C" fn before() {
    // Threads that raced in `watch` have each added the handlers.
    if LOCKED.get().is_some() {
        return;
    }
    let mut registry = Box::new(crate::sys::sync::lock(&super::REGISTRY));
    FORKS.fetch_add(1, SeqCst);
    for entry in &mut registry.members {
        entry.member().segment.pass_to_children();
        entry.fork.legacy = entry.member().legacy(entry.fork.holds_all);
    }
    LOCKED.set(Some(NonNull::from(Box::leak(registry))));
}

fn after(each: impl FnMut(&mut Membership)) {
    if let Some(registry) = LOCKED.take() {
        FORKS.fetch_add(1, SeqCst);
        // SAFETY: `before` made it from a box, on this thread.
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
        let (life, id, holds) = match entry.fork.legacy.take() {
            Some(Legacy::Heir { life, id, holds }) => (Some(life), id.0, holds),
            Some(Legacy::Guardian) => {
                entry.fork.guardians.extend(parents);
                Default::default()
            }
            None => Default::default(),
        };
        entry.fork.holds_all = life.is_some() && holds.is_none();
        (entry.life, entry.fork.inherited) = (life, holds.unwrap_or_default());
        // Relaxed: the child has one thread.
        entry.member().id.store(id, Relaxed);
        if let Some(heir) = entry.member().present_client() {
            heir.seat().pid.set(std::process::id().into());
        }
    });
}

/// Gives `heir` a hold on each line, or on none if there is no room for them all.
fn copy_holds(heir: Client<'_>, lines: &[u64]) -> Option<Inherited> {
    let (mut holds, cursor) = (Inherited::new(), Cell::new(0));
    for &line in lines {
        let Ok(hold) = heir.spare_hold(line, &cursor) else {
            heir.drop_holds_of(heir.id.seat());
            return None;
        };
        holds.entry(line).or_default().push(hold.into());
    }
    Some(holds)
}

impl Member {
    /// With `holds_all`, this process has views that its holds do not show.
    fn legacy(&self, holds_all: bool) -> Option<Legacy> {
        let parent = self.present_client()?;
        let lines: Vec<_> = parent.holds_of(parent.id).map(|(_, word)| held_line(word)).collect();
        if lines.is_empty() && !holds_all {
            return None;
        }
        let legacy = if let Ok((life, id)) = self.new_client() {
            let heir = Client { segment: &self.segment, id };
            let holds = if holds_all { None } else { copy_holds(heir, &lines) };
            heir.seat().holds_all.set(holds.is_none().into());
            Legacy::Heir { life, id, holds }
        } else {
            parent.seat().holds_all.set(1);
            Legacy::Guardian
        };
        parent.header().holds.copies.bump();
        Some(legacy)
    }

    /// Waits for a fork that may have missed a hold just taken, before its view is handed out.
    #[inline(always)]
    pub(crate) fn outlast_fork(&self) -> Result<()> {
        let seen = FORKS.load(SeqCst);
        if seen.is_multiple_of(2) { Ok(()) } else { self.wait_for_fork(seen) }
    }

    #[cold]
    fn wait_for_fork(&self, seen: u64) -> Result<()> {
        let (start, limit) = (Instant::now(), self.segment.lock_timeout.max(LONG_FORK));
        loop {
            // The time is read first, in case this process is stopped in between.
            let waited = start.elapsed();
            if FORKS.load(SeqCst) != seen {
                return Ok(());
            }
            if waited >= limit {
                let message = format!(
                    "cannot take a view: a fork of this process has not ended after {limit:?}. \
                     Take none in a fork handler, or under a lock that one waits for."
                );
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            thread::sleep(Duration::from_micros(100));
        }
    }

    /// Drops the hold that this process has for an inherited view.
    pub(crate) fn drop_inherited(&self, line: u64) {
        let mut registry = registry();
        if let Some(hold) = registry.of(self).fork.inherited.get_mut(&line).and_then(Vec::pop) {
            // SAFETY: it is in this member's mapping.
            unsafe { hold.as_ref() }.set(0);
        }
    }
}
