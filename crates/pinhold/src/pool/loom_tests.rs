//! Models of the real gate, stack, depot and wait protocol.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};

use loom::cell::Cell;
use loom::sync::Mutex;
use loom::sync::atomic::AtomicBool;
use loom::thread;

use super::depot::{Depot, Shelf};
use super::gate::Gate;
use super::id::BufferId;
use super::stack::Stack;
use super::wait::{Remedy, Shortage, try_or_join};
use crate::Error;
use crate::domain::{Hunger, Queue};
use crate::runtime::model::check;

/// Runs two threads on `shared`, and returns it with their results. loom does not ask for `Send`.
fn race<S: 'static, A, B: 'static>(
    shared: S,
    first: impl FnOnce(&S) -> A,
    second: impl FnOnce(&S) -> B + 'static,
) -> (std::rc::Rc<S>, A, B) {
    let shared = std::rc::Rc::new(shared);
    let for_second = shared.clone();
    let second = thread::spawn(move || second(&for_second));
    let first = first(&shared);
    (shared, first, second.join().unwrap())
}

fn id(number: u64) -> BufferId {
    BufferId(number << 32)
}

fn assert_each_once(mut ids: Vec<BufferId>, count: u64) {
    ids.sort();
    assert_eq!(ids, (1..=count).map(id).collect::<Vec<_>>());
}

fn take<const N: usize>(depot: &Depot) -> Vec<BufferId> {
    depot.take(Shelf::Returned, &mut [BufferId(0); N]).to_vec()
}

/// The owner of gate number `owned` writes a cell inside it, and a closer writes the cell while all
/// gates are closed. Each gate is asymmetric or not as in `before`, and opens again as in `after`.
fn owner_against_closer<const N: usize>(before: [bool; N], owned: usize, after: bool) {
    check(move || {
        let gates = before.map(|_| Gate::default());
        gates.iter().zip(before).for_each(|(gate, asymmetric)| gate.open(asymmetric));
        race(
            (gates, Cell::new(0)),
            |(gates, cell)| {
                Gate::close_all(gates.iter());
                cell.set(1);
                gates[owned].open(after);
            },
            move |(gates, cell)| gates[owned].enter().map(|_pass| cell.set(2)),
        );
    });
}

#[test]
fn an_owner_and_a_closer_are_never_both_inside() {
    owner_against_closer([true], 0, true);
}

#[test]
fn a_gate_without_membarrier_keeps_them_apart_too() {
    owner_against_closer([false], 0, false);
}

/// When `membarrier` is withdrawn, the gates that open later need real fences, and the rest do not.
#[test]
fn gates_of_both_modes_close_together() {
    for owned in 0..2 {
        owner_against_closer([true, false], owned, false);
        owner_against_closer([false, true], owned, true);
    }
}

/// The owner puts a buffer on its full stack, and so trades, while a thief empties the stack.
#[test]
fn a_thief_and_the_owner_never_share_a_buffer() {
    check(|| {
        let (gate, stack, depot) = (Gate::default(), Stack::default(), Depot::new(1));
        stack.allow_push(&depot);
        assert!((1..=3).all(|number| stack.push(id(number))));
        gate.open(true);
        let (shared, mut all, kept) = race(
            (gate, stack, depot),
            |(gate, stack, depot)| {
                Gate::close_all([gate].into_iter());
                stack.give_all(depot, Shelf::Returned);
                let stolen = depot.take_all(Shelf::Returned);
                gate.open(true);
                stolen
            },
            |(gate, stack, depot)| match gate.try_enter() {
                Some(_pass) => {
                    stack.push_or_trade(id(4), depot);
                    None
                }
                None => Some(id(4)),
            },
        );
        all.extend(kept.into_iter().chain(std::iter::from_fn(|| shared.1.pop_or_trade(&shared.2))));
        assert_each_once(all, 4);
    });
}

fn depot_with(batch: usize, count: u64) -> Depot {
    let depot = Depot::new(batch);
    depot.give(Shelf::Returned, &Vec::from_iter((1..=count).map(id)));
    depot
}

/// The ABA case: one thread is delayed in a take, while the other takes that node and refills it.
#[test]
fn a_node_that_is_used_again_fools_no_taker() {
    check(|| {
        let (depot, delayed, taken) = race(depot_with(2, 2), take::<1>, |depot| {
            let taken = take::<2>(depot);
            depot.give(Shelf::Returned, &[id(3), id(4)]);
            taken
        });
        assert_each_once([delayed, taken, depot.take_all(Shelf::Returned)].concat(), 4);
    });
}

/// The cell stands for the bytes of the buffer, which its giver wrote and its taker reads.
#[test]
fn a_taker_sees_what_the_giver_wrote() {
    check(|| {
        race(
            (Depot::new(1), Cell::new(0)),
            |(depot, bytes)| take::<1>(depot).iter().for_each(|_| assert_eq!(bytes.get(), 1)),
            |(depot, bytes)| {
                bytes.set(1);
                depot.give(Shelf::Returned, &[id(1)]);
            },
        );
    });
}

/// Whoever takes the rest of a node may refill it. loom never lets a load see a later store, so the
/// cell stands for the node's words: the first taker reads it, and the last taker writes it.
#[test]
fn a_node_is_refilled_only_after_each_taker_has_read_it() {
    check(|| {
        race(
            (depot_with(2, 2), Cell::new(0)),
            |(depot, words)| (words.get(), take::<1>(depot)),
            |(depot, words)| (take::<2>(depot).len() == 1).then(|| words.set(1)),
        );
    });
}

/// Nodes 2 and 3 are in the same part of the directory, which either giver may make.
#[test]
fn two_givers_make_nodes_at_once() {
    check(|| {
        let give = |number| move |depot: &Depot| depot.give(Shelf::Returned, &[id(number)]);
        let (depot, ..) = race(depot_with(1, 1), give(2), give(3));
        assert_each_once(depot.take_all(Shelf::Returned), 3);
    });
}

/// Notes a wake-up, in an atomic that loom does not see and that so orders nothing.
#[derive(Default)]
struct Woken(std::sync::atomic::AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// One request waits for what `find` looks for, while another thread runs `free`.
fn waiter_against_free<S: 'static>(
    (shared, hunger): (S, Hunger),
    close_gates: fn(&S),
    find: fn(&S) -> bool,
    free: fn(&S, &Queue),
) {
    let woken = Arc::new(Woken::default());
    let request = |(shared, queue): &(S, Queue)| {
        let lack = || Shortage { error: Error::invalid("none"), remedy: Remedy::Room(hunger) };
        let attempt = |_| find(shared).then_some(()).ok_or_else(lack);
        let waker = Waker::from(woken.clone());
        try_or_join((queue, (0, 0)), &mut None, &waker, || close_gates(shared), attempt).is_ok()
    };
    let (_, served, ()) =
        race((shared, Queue::default()), request, move |(shared, queue)| free(shared, queue));
    assert!(served || woken.0.load(Relaxed), "the request sleeps beside what it waits for");
}

/// The buffer goes to the thread's stack if its gate is open, and else to the pool under its lock.
#[test]
fn a_waiter_finds_or_hears_of_a_buffer_that_is_freed_through_a_gate() {
    for asymmetric in [true, false] {
        check(move || {
            let gate = Gate::default();
            gate.open(asymmetric);
            waiter_against_free(
                ((gate, Cell::new(false), Mutex::new(false)), Hunger::None),
                |(gate, in_stack, in_pool)| {
                    let mut in_pool = in_pool.lock().unwrap();
                    Gate::close_all([gate].into_iter());
                    *in_pool |= in_stack.take();
                },
                |(.., in_pool)| *in_pool.lock().unwrap(),
                |(gate, in_stack, in_pool), queue| match gate.enter() {
                    Some(_pass) => in_stack.set(true),
                    None => {
                        *in_pool.lock().unwrap() = true;
                        queue.wake();
                    }
                },
            );
        });
    }
}

/// The two threads share no lock but the queue's, as when a try reads the budget's ceiling.
#[test]
fn a_waiter_finds_or_hears_of_a_change_that_it_reads_without_a_lock() {
    check(|| {
        waiter_against_free(
            (AtomicBool::new(false), Hunger::Budget),
            |_| (),
            |changed| changed.load(Relaxed),
            |changed, queue| {
                changed.store(true, Relaxed);
                queue.wake();
            },
        );
    });
}
