//! Keeps two registrars from using one slot, where each would replace the other's regions.
//!
//! Rivals follow Dekker's store-then-load pattern on a push-only Treiber stack. That takes no lock,
//! so a forked child can read it, and finds its parent's slots taken.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{iter, ptr};

use crate::runtime::barrier;
use crate::sys::sync::atomic::{AtomicPtr, AtomicU64};

#[derive(Default)]
pub(super) struct Reservations(AtomicPtr<ReservationNode>);

/// Nodes are reused, and never freed.
struct ReservationNode {
    /// The ring in the upper half, then the first slot and the end; 0 if the node is free.
    word: AtomicU64,
    next: *const ReservationNode,
}

// SAFETY: `next` changes only before the node is shared.
unsafe impl Sync for ReservationNode {}

/// The sole use of some slots of a ring, until it is dropped.
pub(super) struct Reservation(&'static ReservationNode);

impl Reservations {
    /// Reserves `slots`, which is not empty, or gives the slots of a rival that is in the way.
    pub(super) fn reserve(&self, ring: u32, slots: &Range<u16>) -> Result<Reservation, Range<u16>> {
        let word = u64::from(ring) << 32 | u64::from(slots.start) << 16 | u64::from(slots.end);
        let free =
            self.nodes().find(|it| it.word.compare_exchange(0, word, Relaxed, Relaxed).is_ok());
        let ours = Reservation(free.unwrap_or_else(|| self.push(word)));
        // Of two rivals, at least one sees the other. The fence also acquires the reused node.
        barrier::full();
        // Acquire: pairs with the Release in `drop`.
        let rival = self
            .nodes()
            .filter(|node| !ptr::eq(*node, ours.0))
            .map(|node| node.word.load(Acquire))
            .filter(|other| other >> 32 == word >> 32)
            .map(|other| (other >> 16) as u16..other as u16)
            .find(|other| other.start < slots.end && slots.start < other.end);
        rival.map_or(Ok(ours), Err)
    }

    fn nodes(&self) -> impl Iterator<Item = &'static ReservationNode> {
        // SAFETY: every link is null, or a leaked node. Acquire: pairs with every earlier `push`.
        unsafe { iter::successors(self.0.load(Acquire).as_ref(), |node| node.next.as_ref()) }
    }

    fn push(&self, word: u64) -> &'static ReservationNode {
        let node = ReservationNode { word: word.into(), next: ptr::null() };
        let node = Box::into_raw(Box::new(node));
        // SAFETY: the node is never freed, and is ours alone until the update, whose Release
        // publishes it.
        unsafe {
            _ = self.0.fetch_update(Release, Relaxed, |first| {
                (*node).next = first;
                Some(node)
            });
            &*node
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // Release: the next user of the slots fills them after this one has emptied them.
        self.0.word.store(0, Release);
    }
}
