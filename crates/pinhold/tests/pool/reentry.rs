//! Every route by which a registrar can call back into the library.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;

use pinhold::registrar::Mlock;
use pinhold::{Arena, Cache, Domain, ErrorKind, Registrar, Result};
use pinhold_testkit::{Call, Fake, alone_with_alarm, assert_says};

use crate::support::*;

type Request = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// Requests that make others wait while they call the registrar.
const REQUESTS: [fn(&Rig) -> Request; 3] = [
    |rig| {
        let pool = rig.pool();
        Arc::new(move || pool.get(UNIT).map(drop))
    },
    |rig| {
        let (cache, bytes) = (Cache::builder(&rig.domain).build().unwrap(), private_pages(UNIT));
        // SAFETY: the pages stay mapped.
        let tracked = unsafe { pinhold::TrackedRange::new((&bytes[0]).into(), UNIT) }.unwrap();
        Arc::new(move || (cache.get(bytes).map(drop), &tracked).0)
    },
    |rig| {
        let arena = Arena::anonymous().size(4 * MIB).create().unwrap();
        let (attachment, block) = (arena.attach(&rig.domain).unwrap(), arena.alloc(1).unwrap());
        Arc::new(move || attachment.hold(&block).map(drop))
    },
];

/// Runs `hook` inside the rig's next registration, and keeps its result.
fn in_next_registration(
    rig: &Rig,
    hook: impl FnOnce() -> Result<()> + Send + 'static,
) -> Arc<Mutex<Option<Result<()>>>> {
    let (hook, outcome) = (Mutex::new(Some(hook)), Arc::new(Mutex::new(None)));
    let kept = outcome.clone();
    rig.fake.on_call(move |call| {
        let hook = hook.lock().unwrap().take_if(|_| matches!(call, Call::Register(_)));
        if let Some(hook) = hook {
            *kept.lock().unwrap() = Some(hook());
        }
        Ok(())
    });
    outcome
}

fn take_outcome(outcome: &Mutex<Option<Result<()>>>) -> Result<()> {
    outcome.lock().unwrap().take().expect("the registrar was called")
}

#[test]
fn a_request_that_is_repeated_inside_its_own_registration_is_refused() {
    alone_with_alarm(|| {
        for request in REQUESTS {
            let rig = Rig::new(MIB);
            let request = request(&rig);
            let inner = request.clone();
            let outcome = in_next_registration(&rig, move || inner());
            request().unwrap();
            assert_fails(take_outcome(&outcome), ErrorKind::InvalidInput, "called back");
        }
    });
}

#[test]
fn so_is_one_that_comes_back_through_another_budget() {
    alone_with_alarm(|| {
        for request in REQUESTS {
            let rigs = [Rig::new(MIB), Rig::new(MIB)];
            let [first, second] = rigs.each_ref().map(request);
            let again = first.clone();
            let there = in_next_registration(&rigs[0], move || second());
            let back = in_next_registration(&rigs[1], move || again());
            first().unwrap();
            take_outcome(&there).unwrap();
            assert_fails(take_outcome(&back), ErrorKind::InvalidInput, "called back");
        }
    });
}

#[test]
fn of_two_registrars_that_ask_each_other_at_once_one_is_refused() {
    alone_with_alarm(|| {
        for request in REQUESTS {
            let (rigs, both_inside) = ([Rig::new(MIB), Rig::new(MIB)], Arc::new(Barrier::new(2)));
            let requests = rigs.each_ref().map(request);
            let outcomes = [0, 1].map(|own| {
                let (other, both_inside) = (requests[1 - own].clone(), both_inside.clone());
                in_next_registration(&rigs[own], move || (both_inside.wait(), other()).1)
            });
            thread::scope(|scope| {
                requests.each_ref().map(|it| scope.spawn(|| it().unwrap())).len()
            });
            let errors = Vec::from_iter(outcomes.iter().filter_map(|it| take_outcome(it).err()));
            assert_eq!(errors.len(), 1);
            assert_says(&errors[0], "called back");
        }
    });
}

#[test]
fn a_thread_that_the_registrar_waits_for_gives_up() {
    let try_route = |request: fn(&Rig) -> Request| {
        let rig = Rig::new(MIB);
        let request = request(&rig);
        let inner = request.clone();
        let outcome = in_next_registration(&rig, move || on_another_thread(|| inner()));
        request().unwrap();
        assert_fails(take_outcome(&outcome), ErrorKind::TimedOut, "called back through it");
    };
    alone_with_alarm(|| {
        thread::scope(|scope| REQUESTS.map(|it| scope.spawn(move || try_route(it))).len());
    });
}

/// A registrar with a lock of its own would wait for itself.
#[test]
fn what_a_registrar_drops_is_deregistered_after_it_returns() {
    static IS_INSIDE: AtomicBool = AtomicBool::new(false);
    alone_with_alarm(|| {
        let rig = Rig::new(MIB);
        let (pool, cache) = (rig.pool(), Cache::builder(&rig.domain).build().unwrap());
        drop((pool.get(1), cache.get(private_pages(1))));
        let registered = rig.domain.register(vec![0]).unwrap();
        let owned = Mutex::new(Some((pool, cache, registered)));
        rig.fake.on_call(move |_| {
            assert!(!IS_INSIDE.swap(true, SeqCst), "the registrar was entered twice");
            let owned = owned.lock().unwrap().take();
            drop(owned);
            IS_INSIDE.store(false, SeqCst);
            Ok(())
        });
        drop(rig.domain.register(vec![0]).unwrap());
        rig.assert_empty();
    });
}

/// Two registrars of the same name may be clones that share a lock.
#[test]
fn a_registrar_ends_a_region_on_its_budget_at_once_only_if_that_is_of_another_kind() {
    fn is_ended_at_once(other: impl Registrar) -> bool {
        let rig = Rig::new(MIB);
        let inner = Domain::builder(other).shared_budget(rig.domain.budget()).build().unwrap();
        let (registered, (tell, told)) = (inner.register(vec![0]).unwrap(), mpsc::channel());
        in_next_registration(&rig, move || {
            drop(registered);
            tell.send(inner.stats().regions()).unwrap();
            Ok(())
        });
        drop(rig.domain.register(vec![0]).unwrap());
        told.recv() == Ok(0)
    }
    alone_with_alarm(|| assert!(is_ended_at_once(Mlock::new()) && !is_ended_at_once(Fake::new())));
}
