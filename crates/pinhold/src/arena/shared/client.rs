//! Clients, and how to tell whether one is alive.

use std::ops::Deref;

use super::segment::Segment;
use crate::arena::format::{ClientId, Lane, Seat};
use crate::sys::shm::ByteLock;

/// A mapped arena, and who acts on it.
#[derive(Clone, Copy)]
pub(crate) struct Client<'a> {
    pub(crate) segment: &'a Segment,
    pub(crate) id: ClientId,
}

impl Deref for Client<'_> {
    type Target = Segment;

    #[inline(always)]
    fn deref(&self) -> &Segment {
        self.segment
    }
}

impl<'a> Client<'a> {
    pub(crate) fn seat(self) -> &'a Seat {
        &self.segment.seats()[self.id.seat()]
    }
}

impl Segment {
    /// Asks the kernel whether a client is alive. In doubt, the answer is yes.
    pub(crate) fn is_alive(&self, id: ClientId) -> bool {
        id.serial() != 0 && ByteLock::is_taken(&self.file, id.serial()).unwrap_or(true)
    }

    pub(crate) fn is_seated(&self, id: ClientId) -> bool {
        id.0 != 0 && self.seats().get(id.seat()).is_some_and(|seat| seat.client.get() == id.0)
    }

    /// The lanes that a client has.
    pub(crate) fn lanes_of(&self, id: ClientId) -> impl Iterator<Item = &Lane> {
        self.used_lanes().iter().filter(move |lane| lane.client.get() == id.0)
    }
}
