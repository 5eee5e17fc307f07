//! Models of the gate between forks and registrations.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use super::fork_gate::ForkGate;
use crate::runtime::model::check;

/// A fork reads the marks on the process's pages, which `register` changes on another thread.
fn fork_beside(register: fn(&ForkGate, &UnsafeCell<()>)) {
    check(move || {
        #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads are one thread")]
        let ours = Arc::new((ForkGate::default(), UnsafeCell::new(())));
        let theirs = ours.clone();
        let registering = thread::spawn(move || register(&theirs.0, &theirs.1));
        let (gate, marks) = &*ours;
        gate.begin_fork(0);
        marks.with(|_| ());
        gate.end_fork();
        registering.join().unwrap();
    });
}

#[test]
fn a_fork_never_meets_a_registration() {
    fork_beside(|gate, marks| {
        gate.begin_registration(false);
        marks.with_mut(|_| ());
        gate.end_registration();
    });
}

#[test]
fn a_nested_registration_goes_on_while_a_fork_waits() {
    fork_beside(|gate, marks| {
        gate.begin_registration(false);
        gate.begin_registration(true);
        marks.with_mut(|_| ());
        gate.end_registration();
        marks.with_mut(|_| ());
        gate.end_registration();
    });
}
