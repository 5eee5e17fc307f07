//! Models of hold against retire.

use std::ptr;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use super::{HazardPointer, Life, READY};
use crate::runtime::model;

#[derive(Default)]
struct Object {
    life: Life,
    hazards: [HazardPointer; 2],
    /// Stands for the object's fields: loom fails a model in which a read races with a write.
    ends: UnsafeCell<u32>,
}

// SAFETY: loom checks each access to the cell.
unsafe impl Sync for Object {}

impl Object {
    fn open(&self) {
        // SAFETY: loom checks the access.
        self.ends.with_mut(|ends| unsafe { *ends = 0 });
        self.life.begin(0);
        self.life.open();
    }

    fn open_and_use(&self) {
        self.open();
        self.first_hit(0);
    }

    fn ends(&self) -> u32 {
        // SAFETY: loom checks the access.
        self.ends.with(|ends| unsafe { *ends })
    }

    fn read(&self) {
        assert_eq!(self.ends(), 0, "a holder got an object that has ended");
    }

    fn end_if(&self, chosen: bool) {
        if chosen {
            // SAFETY: loom checks the access.
            self.ends.with_mut(|ends| unsafe { *ends += 1 });
        }
    }

    fn scan(&self) -> bool {
        self.hazards.iter().any(|hazard| ptr::eq(hazard.target(), &self.life))
    }

    fn hit(&self, hazard: usize) {
        let is_protected = self.hazards[hazard].protect(&self.life) & READY == READY;
        is_protected.then(|| self.read());
        self.release(hazard);
    }

    fn first_hit(&self, hazard: usize) {
        self.hazards[hazard].protect_and_mark(&self.life).then(|| self.read());
        self.release(hazard);
    }

    fn counted_hold(&self) {
        if self.life.try_share() {
            self.read();
            self.end_if(self.life.unshare());
        }
    }

    fn hold(&self, hazard: usize) {
        assert!(self.hazards[hazard].protect_and_mark(&self.life));
    }

    fn release(&self, hazard: usize) {
        if self.hazards[hazard].release(&self.life) {
            self.end_if(self.life.settle(|| self.scan()));
        }
    }

    fn read_and_release(&self, hazard: usize) {
        self.read();
        self.release(hazard);
    }

    fn retire(&self) {
        self.life.close();
        Life::retire([&self.life].into_iter(), || {
            let saw = self.scan();
            move |_| saw
        });
        self.end_if(self.life.unshare());
    }
}

type Step = fn(&Object);

fn prepared(prepare: Step) -> Arc<Object> {
    let object = Arc::default();
    prepare(&object);
    object
}

/// Runs two steps against each other, and checks that the object has then ended that often.
fn race(prepare: Step, one: Step, other: Step, ends: u32) {
    model::race(move || prepared(prepare), [one, other], move |it| assert_eq!(it.ends(), ends));
}

#[test]
fn every_kind_of_hold_sees_what_was_published() {
    race(|_| (), Object::open_and_use, |it| it.hit(1), 0);
    race(|_| (), Object::open_and_use, |it| it.first_hit(1), 0);
    race(|_| (), Object::open, Object::counted_hold, 0);
}

#[test]
fn a_hit_against_retire() {
    race(Object::open_and_use, Object::retire, |it| it.hit(0), 1);
}

#[test]
fn a_first_hit_against_retire() {
    race(Object::open, Object::retire, |it| it.first_hit(0), 1);
}

#[test]
fn a_counted_hold_against_retire() {
    race(Object::open_and_use, Object::retire, Object::counted_hold, 1);
}

#[test]
fn two_holders_let_go_of_a_retired_object() {
    let held_twice = |it: &Object| {
        it.open();
        (0..2).for_each(|hazard| it.hold(hazard));
        it.retire();
    };
    race(held_twice, |it| it.read_and_release(0), |it| it.read_and_release(1), 1);
}

#[test]
fn a_holder_that_lets_go_sees_the_hazard_pointer_of_another() {
    let held = |it: &Object| {
        it.open();
        it.hold(0);
    };
    race(held, Object::retire, |it| it.read_and_release(0), 1);
    let hold_and_retire = |it: &Object| {
        it.hold(1);
        it.retire();
    };
    race(held, hold_and_retire, |it| it.read_and_release(0), 0);
}

/// A hold was sent to another thread, which clears its hazard pointer. The owner sets it anew.
#[test]
fn a_hazard_pointer_that_is_used_again_passes_on_its_last_use() {
    model::check_within(2, || {
        let object = prepared(Object::open);
        object.hold(0);
        let [for_owner, for_retirer] = [object.clone(), object.clone()];
        let owner = thread::spawn(move || {
            if for_owner.hazards[0].target().is_null() {
                for_owner.hazards[0].protect(&Life::default());
            }
        });
        let retirer = thread::spawn(move || for_retirer.retire());
        object.read_and_release(0);
        [owner, retirer].into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(object.ends(), 1);
    });
}
