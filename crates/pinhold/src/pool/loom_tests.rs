//! Models of the real gate, stack and depot.

use loom::sync::Arc;
use loom::thread;

use super::depot::{Depot, Shelf};
use super::entry::Entry;
use super::gate::Gate;
use super::stack::Stack;

fn model(body: fn()) {
    crate::runtime::model::check(body);
}

fn entry(number: u64) -> Entry {
    Entry(number << 32)
}

fn assert_each_once(mut entries: Vec<Entry>, count: u64) {
    entries.sort();
    assert_eq!(entries, (1..=count).map(entry).collect::<Vec<_>>());
}

/// The owner puts one buffer, which makes it trade, and gets one, while a thief empties its stack.
fn owner_against_thief(asymmetric: bool) {
    let shared = Arc::new((Gate::default(), Stack::new(), Depot::new(1)));
    let (gate, stack, depot) = &*shared;
    stack.allow_push(depot);
    assert!([1, 2, 4].into_iter().all(|number| stack.push(entry(number))));
    gate.open(asymmetric);
    let for_owner = shared.clone();
    let owner = thread::spawn(move || {
        let (gate, stack, depot) = &*for_owner;
        let mut out = Vec::new();
        match gate.enter() {
            Some(_pass) => stack.push_or_trade(entry(3), depot),
            None => out.push(entry(3)),
        }
        out.extend(gate.try_enter().and_then(|_pass| stack.pop()));
        out
    });
    Gate::close_all([gate].into_iter());
    stack.give_all(depot);
    let mut all = depot.take_all(Shelf::Returned);
    gate.open(asymmetric);
    all.extend(owner.join().unwrap());
    all.extend(std::iter::from_fn(|| stack.pop_or_trade(depot)));
    assert_each_once(all, 4);
}

#[test]
fn a_thief_and_the_owner_never_share_a_buffer() {
    model(|| owner_against_thief(true));
}

#[test]
fn the_same_holds_without_membarrier() {
    model(|| owner_against_thief(false));
}

/// One thread is delayed in a take while the other takes that node and gives it back refilled.
#[test]
fn a_node_that_is_used_again_fools_no_taker() {
    model(|| {
        let depot = Arc::new(Depot::new(2));
        depot.give(Shelf::Returned, &[entry(1), entry(2)]);
        let for_other = depot.clone();
        let other = thread::spawn(move || {
            let taken = for_other.take(Shelf::Returned, &mut [Entry(0); 2]).to_vec();
            for_other.give(Shelf::Returned, &[entry(3), entry(4)]);
            taken
        });
        let mut all = depot.take(Shelf::Returned, &mut [Entry(0)]).to_vec();
        all.extend(other.join().unwrap());
        all.extend(depot.take_all(Shelf::Returned));
        assert_each_once(all, 4);
    });
}

#[test]
fn two_givers_make_nodes_at_once() {
    model(|| {
        let depot = Arc::new(Depot::new(1));
        depot.give(Shelf::Returned, &[entry(1)]);
        let for_other = depot.clone();
        let other = thread::spawn(move || for_other.give(Shelf::Returned, &[entry(2)]));
        depot.give(Shelf::Returned, &[entry(3)]);
        let mut all = depot.take(Shelf::Returned, &mut [Entry(0)]).to_vec();
        other.join().unwrap();
        all.extend(depot.take_all(Shelf::Returned));
        assert_each_once(all, 3);
    });
}
