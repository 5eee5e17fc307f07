//! Models of a region's life, on the real `State` and `Slot`.

use std::ptr;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::Ordering::{Acquire, Release};
use loom::thread;

use super::state::{LIVE, RECENT, SEEN, Slot, State};
use crate::runtime::barrier;

struct Model {
    state: State,
    slots: [Slot; 2],
    /// Stands for the key: loom fails the model if a holder's read races with the end's write.
    ends: UnsafeCell<u32>,
}

impl Model {
    fn new(flags: u64) -> Arc<Self> {
        let model = Self { state: State::default(), slots: Default::default(), ends: 0.into() };
        model.state.begin(flags);
        model.state.open();
        Arc::new(model)
    }

    fn ends(&self) -> u32 {
        // SAFETY: loom checks the access.
        self.ends.with(|ends| unsafe { *ends })
    }

    fn end_if(&self, chosen: bool) {
        if chosen {
            // SAFETY: loom checks the access.
            self.ends.with_mut(|ends| unsafe { *ends += 1 });
        }
    }

    fn is_in_a_slot(&self) -> bool {
        self.slots.iter().any(|slot| ptr::eq(slot.target(), &self.state))
    }

    fn hit(&self, slot: usize) {
        let word = self.slots[slot].protect(&self.state);
        if word & (LIVE | SEEN) == LIVE | SEEN || self.state.mark(SEEN | RECENT) & LIVE != 0 {
            assert_eq!(self.ends(), 0, "a hit got a region that has ended");
        }
        self.release(slot);
    }

    fn release(&self, slot: usize) {
        if self.slots[slot].release(&self.state) {
            self.end_if(Slot::settle(&self.state, || self.is_in_a_slot()));
        }
    }

    fn retire(&self) {
        self.state.close();
        if self.state.has_slots() {
            barrier::heavy();
            self.state.fence();
            barrier::full();
            if !self.is_in_a_slot() {
                self.state.forget_slots();
            }
        }
        self.end_if(self.state.unshare());
    }
}

/// Retires the region beside `others`, and checks that it ended exactly once.
fn beside_retirement(prepare: fn() -> Arc<Model>, others: &'static [fn(&Model)]) {
    crate::runtime::model::check(move || {
        let model = prepare();
        let spawn = |&work: &fn(&Model)| {
            let model = model.clone();
            thread::spawn(move || work(&model))
        };
        let threads: Vec<_> = others.iter().map(spawn).collect();
        model.retire();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(model.ends(), 1);
    });
}

#[test]
fn hit_against_eviction() {
    beside_retirement(|| Model::new(SEEN), &[|model| model.hit(0)]);
}

#[test]
fn first_hit_against_eviction() {
    beside_retirement(|| Model::new(0), &[|model| model.hit(0)]);
}

#[test]
fn two_holders_let_go_during_eviction() {
    let held_twice = || {
        let model = Model::new(SEEN);
        for slot in &model.slots {
            slot.protect(&model.state);
        }
        model
    };
    fn use_and_release(model: &Model, slot: usize) {
        assert_eq!(model.ends(), 0);
        model.release(slot);
    }
    beside_retirement(held_twice, &[|m| use_and_release(m, 0), |m| use_and_release(m, 1)]);
}

#[test]
fn counted_hold_and_hit_against_eviction() {
    fn counted(model: &Model) {
        if model.state.try_share() {
            assert_eq!(model.ends(), 0);
            model.end_if(model.state.unshare());
        }
    }
    beside_retirement(|| Model::new(SEEN), &[counted, |model| model.hit(0)]);
}

/// Here the light barrier is a full one, but on a processor it orders nothing once the heavy one is
/// over. So this holder empties a slot of its own, and has only the fence in `settle` to rely on.
#[test]
fn a_holder_lets_go_after_the_heavy_barrier() {
    crate::runtime::model::check(|| {
        let (model, slot) = (Model::new(SEEN), Arc::new(AtomicBool::new(true)));
        model.state.close();
        let (for_holder, its_slot) = (model.clone(), slot.clone());
        let holder = thread::spawn(move || {
            its_slot.store(false, Release);
            for_holder.end_if(Slot::settle(&for_holder.state, || false));
        });
        model.state.fence();
        barrier::full();
        if !slot.load(Acquire) {
            model.state.forget_slots();
        }
        model.end_if(model.state.unshare());
        holder.join().unwrap();
        assert_eq!(model.ends(), 1);
    });
}
