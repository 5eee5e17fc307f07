//! Models of the reservation of a ring's slots.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use super::reservation::Reservations;
use crate::runtime::model::check;

/// Two threads each reserve slots, of which they have slot 1 in common, use that, and end.
fn rivals(free_nodes: u16) {
    check(move || {
        let list = Arc::new(Reservations::default());
        drop(Vec::from_iter((0..free_nodes).map(|slot| list.reserve(7, &(slot..slot + 1)))));
        #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads are one thread")]
        let slot = Arc::new(UnsafeCell::new(()));
        let threads = [0..2, 1..3].map(|slots| {
            let (list, slot) = (list.clone(), slot.clone());
            thread::spawn(move || {
                if let Ok(_reservation) = list.reserve(7, &slots) {
                    slot.with_mut(|_| ());
                }
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(list.reserve(7, &(0..3)).is_ok(), "a reservation outlived its owner");
    });
}

#[test]
fn rivals_that_push_nodes_never_share_a_slot() {
    rivals(0);
}

#[test]
fn rivals_that_reuse_nodes_never_share_a_slot() {
    rivals(1);
    rivals(2);
}
