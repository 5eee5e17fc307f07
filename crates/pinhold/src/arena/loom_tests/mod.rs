//! Models of the arena's protocols. They run the real code on a real arena, whose words loom sees
//! through [`super::format::model`].

mod claims;
mod pledges;
mod views;

use std::fs::File;
use std::rc::Rc;
use std::time::Duration;

use loom::cell::UnsafeCell;

use super::Arena;
use super::file::{Draft, Placement, read_geometry};
use super::format::{BlockState, ClientId, LINE, Word, model};
use super::heap::{Shape, Spot};
use super::shared::{Client, Patience, Segment, SpareCursor};
use crate::sys::shm;

/// A small arena with three clients. What is done to it before [`Stage::check`] is not modelled.
pub(super) struct Stage {
    pub(super) segment: Segment,
    clients: [(ClientId, File); 3],
}

impl Stage {
    pub(super) fn new() -> &'static Self {
        let builder = Arena::anonymous().size(1 << 20).sub_pools_per_node(1);
        let geometry = builder.claim_timeout(Duration::ZERO).geometry(1, None, 0).unwrap();
        let placement = Placement { nodes: vec![0], interleave: false };
        let file =
            Draft::new(None, 0o600, false).unwrap().build(geometry, &placement, |_| {}).unwrap();
        let geometry = read_geometry(&file, "the stage").unwrap();
        let segment = Segment::map(file, geometry, Duration::ZERO).unwrap();
        let lives = [(); 3].map(|()| shm::reopen(&segment.file).unwrap());
        let clients = lives.map(|life| (segment.join(&life).unwrap(), life));
        Box::leak(Box::new(Self { segment, clients }))
    }

    pub(super) fn client(&self, index: usize) -> Client<'_> {
        Client { segment: &self.segment, id: self.clients[index].0 }
    }

    /// Runs a model, each time on the arena as it is at this call.
    pub(super) fn check(&'static self, body: impl Fn() + 'static) {
        struct OnOneThread<T>(T);
        // SAFETY: loom runs a model on the thread that starts it.
        unsafe impl<T> Send for OnOneThread<T> {}
        // SAFETY: as above.
        unsafe impl<T> Sync for OnOneThread<T> {}
        let body = OnOneThread(body);
        crate::runtime::model::check(move || {
            let whole = &body;
            model::with_shadows(&whole.0);
        });
    }
}

/// Runs two threads, and returns what each did.
pub(super) fn race<A: 'static, B>(
    one: impl FnOnce() -> A + 'static,
    other: impl FnOnce() -> B,
) -> (A, B) {
    let thread = loom::thread::spawn(one);
    let outcome = other();
    (thread.join().unwrap(), outcome)
}

/// Takes a spare hazard, looking first at the one with that index.
pub(super) fn protect(client: Client<'_>, line: u64, index: usize) -> &Word {
    client.protect(line, None, &SpareCursor::at(index)).unwrap()
}

fn allocate(client: Client<'_>, len: usize) -> Spot<'_> {
    let offset = client.heap(0, Patience::Full).unwrap().take(Shape::new(len, LINE)).unwrap();
    client.segment.spot(offset.unwrap()).unwrap()
}

fn allocate_as(client: Client<'_>, len: usize, state: BlockState) -> Spot<'_> {
    let spot = allocate(client, len);
    spot.record.set_state(state);
    spot
}

/// Stands for the bytes of a block or a member. loom fails a model if a write races with any use.
#[derive(Clone, Default)]
pub(super) struct Bytes(Rc<UnsafeCell<()>>);

impl Bytes {
    pub(super) fn read(&self) {
        self.0.with(|_| ());
    }

    pub(super) fn write(&self) {
        self.0.with_mut(|_| ());
    }
}
