//! `Several` calls its members on threads of its own.

use std::collections::HashSet;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use pinhold::registrar::{Limits, Several};
use pinhold::{Domain, ErrorKind, Pool};
use pinhold_testkit::{Call, Fake, alone_with_alarm, on_log, refuse_system_calls};

const CARDS: usize = 8;

fn cards(
    limits: Limits,
    hook: impl Fn(usize, Call) -> io::Result<()> + Send + Sync + 'static,
) -> [Fake; CARDS] {
    let hook = Arc::new(hook);
    std::array::from_fn(|number| {
        let (card, hook) = (Fake::with_limits(limits), hook.clone());
        card.on_call(move |call| hook(number, call));
        card
    })
}

/// Cards whose calls end only when all of them have begun.
fn cards_that_meet(
    hook: impl Fn(usize, Call) -> io::Result<()> + Send + Sync + 'static,
) -> [Fake; CARDS] {
    let all = Barrier::new(CARDS);
    cards(Limits::default(), move |number, call| {
        all.wait();
        hook(number, call)
    })
}

fn be_slow() -> io::Result<()> {
    thread::sleep(Duration::from_millis(1));
    Ok(())
}

fn domain_on(cards: &[Fake]) -> Domain<Several<Fake>> {
    Domain::builder(Several::new(cards.to_vec()).unwrap()).build().unwrap()
}

#[test]
fn slow_members_are_all_called_at_once_and_keep_their_order() {
    alone_with_alarm(|| {
        let cards = cards_that_meet(|_, _| be_slow());
        let domain = domain_on(&cards);
        for _ in 0..3 {
            let memory = domain.register(vec![0; 100]).unwrap();
            let keys = memory.registration().regions()[0].key();
            assert!(cards.iter().zip(keys).all(|(card, key)| card.is_live(key)));
        }
        assert!(cards.iter().all(|card| card.live().is_empty()));
    });
}

#[test]
fn members_that_fail_at_once_are_rolled_back() {
    alone_with_alarm(|| {
        let all = Barrier::new(CARDS);
        let cards = cards(Limits::default(), move |number, call| match call {
            Call::Register(_) => match (all.wait(), number).1 {
                2 => Err(io::Error::other("the first")),
                4 => panic!("as the test asked"),
                6 => Err(io::Error::other("the last")),
                _ => Ok(()),
            },
            Call::Deregister(_) => Ok(()),
        });
        let domain = domain_on(&cards);
        let error = domain.register(vec![0; 100]).unwrap_err();
        assert!(error.error().to_string().contains("the first"), "{error:?}");
        assert_eq!(cards.each_ref().map(Fake::registrations), [1, 1, 0, 1, 0, 1, 0, 1]);
        assert!(cards.iter().all(|card| card.live().is_empty()));
        assert_eq!(domain.stats().pinned_bytes(), 0);
    });
}

/// The threads on which slow members are called, for one region.
fn callers(limits: Limits, adjust: fn(Several<Fake>) -> Several<Fake>) -> HashSet<ThreadId> {
    let seen = Arc::new(Mutex::new(HashSet::new()));
    let note = seen.clone();
    let cards = cards(limits, move |_, _| {
        note.lock().unwrap().insert(thread::current().id());
        be_slow()
    });
    let domain = Domain::builder(adjust(Several::new(cards.clone()).unwrap())).build().unwrap();
    drop(domain.register(vec![0; 100]).unwrap());
    assert_eq!(cards.each_ref().map(Fake::registrations), [1; CARDS]);
    seen.lock().unwrap().clone()
}

#[test]
fn the_caller_does_it_all_if_it_must() {
    let only_here = HashSet::from([thread::current().id()]);
    assert_eq!(callers(Limits::default(), Several::in_turn), only_here);
    assert_eq!(callers(Limits::default().on_this_thread_only(), |it| it), only_here);
}

#[test]
fn it_needs_no_thread() {
    alone_with_alarm(|| {
        let only_here = HashSet::from([thread::current().id()]);
        refuse_system_calls(&[libc::SYS_clone, libc::SYS_clone3]);
        assert_eq!(callers(Limits::default(), |it| it), only_here);
    });
}

/// Each member, on its own thread, asks its domain for memory and drops a region.
#[test]
fn a_member_that_calls_back_is_treated_as_on_the_callers_thread() {
    alone_with_alarm(|| {
        static POOL: Mutex<Option<Pool<Several<Fake>>>> = Mutex::new(None);
        static TO_DROP: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());
        static REFUSALS: AtomicUsize = AtomicUsize::new(0);
        let cards = cards_that_meet(|_, call| {
            let pool = POOL.lock().unwrap().clone();
            if let (Call::Register(_), Some(pool)) = (call, pool) {
                assert_eq!(pool.get(1).unwrap_err().kind(), ErrorKind::InvalidInput);
                REFUSALS.fetch_add(1, SeqCst);
                let region = TO_DROP.lock().unwrap().pop();
                drop(region);
            }
            be_slow()
        });
        let domain = domain_on(&cards);
        for _ in 0..CARDS {
            TO_DROP.lock().unwrap().push(Box::new(domain.register(vec![0; 100]).unwrap()));
        }
        *POOL.lock().unwrap() = Some(Pool::builder(&domain).build().unwrap());
        let _last = domain.register(vec![0; 100]).unwrap();
        assert_eq!((REFUSALS.load(SeqCst), domain.stats().regions()), (CARDS, 1));
    });
}

#[test]
fn callbacks_of_a_member_wait_for_the_caller() {
    alone_with_alarm(|| {
        static LINES: AtomicUsize = AtomicUsize::new(0);
        let caller = thread::current().id();
        on_log(move |_| _ = LINES.fetch_add((thread::current().id() == caller).into(), SeqCst));
        let cards = cards_that_meet(|_, _| {
            // Dropping a token is the shortest way to a warning.
            drop(pinhold::InFlight::new(()));
            be_slow()
        });
        let _memory = domain_on(&cards).register(vec![0; 100]).unwrap();
        assert_eq!(LINES.load(SeqCst), CARDS + 1);
    });
}
