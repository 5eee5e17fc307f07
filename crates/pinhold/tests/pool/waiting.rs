//! Waiting for a buffer: timeouts, wake-ups, cancelling, and wakers that misbehave.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{RawWaker, RawWakerVTable, Waker};
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use pinhold::registrar::Limits;
use pinhold::{Arena, Cache, Domain, ErrorKind, Pool};
use pinhold_testkit::{Call, Fake};

use crate::support::*;

#[test]
fn a_spent_budget_fails_at_once_or_after_the_timeout() {
    let rig = Rig::new(UNIT);
    let pool = rig.pool();
    let only = pool.get(UNIT).unwrap();
    assert_fails(pool.get(UNIT), ErrorKind::Exhausted, "raise the domain's budget");
    for timeout in [Duration::ZERO, Duration::from_millis(30)] {
        let began = Instant::now();
        assert_fails(pool.get_timeout(UNIT, timeout), ErrorKind::TimedOut, "the budget is 64 KiB");
        assert!(began.elapsed() >= timeout);
    }
    assert_fails(pool.get_timeout(2 * UNIT, LONG), ErrorKind::Exhausted, "cannot pin 128 KiB");
    assert_fails(pool.get(2 * UNIT), ErrorKind::Exhausted, "Raise it, or ask for less");
    drop(only);
    pool.get(UNIT).unwrap();
    assert_eq!(pool.stats().class_for(UNIT).failures(), 3);
}

#[test]
fn a_free_on_another_thread_wakes_a_blocked_one() {
    let pool = Rig::new(UNIT).pool();
    let only = pool.get(UNIT).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.get_timeout(UNIT, Duration::MAX));
        thread::sleep(Duration::from_millis(20));
        drop(only);
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn whatever_frees_room_wakes_a_waiter() {
    type Blocker = fn(&Rig, &Pool<Fake>) -> Box<dyn Send>;
    let blockers: [Blocker; 7] = [
        |_, pool| Box::new(pool.get(2 * UNIT).unwrap()),
        |_, pool| Box::new(pool.get(1).unwrap()),
        |rig, _| Box::new(rig.domain.register(vec![0u8]).unwrap()),
        |rig, _| Box::new(rig.builder().reserve(1).build().unwrap().get(1).unwrap()),
        |rig, _| Box::new(rig.builder().keep_keys(true).preallocate(1, 1).build().unwrap()),
        |rig, pool| Box::new(find(&rig.domain, &pool.get(1).unwrap()).unwrap()),
        |rig, _| {
            // This thread's stack has room for it, and the pool lives on.
            let other = Box::leak(Box::new(rig.pool()));
            drop(other.get(1));
            Box::new(other.get(1).unwrap())
        },
    ];
    for (blocker, elsewhere) in blockers.into_iter().flat_map(|one| [(one, false), (one, true)]) {
        let rig = Rig::new(2 * UNIT);
        let pool = rig.pool();
        let blocker = blocker(&rig, &pool);
        let mut request = Request::waiting(&pool, 2 * UNIT);
        if elsewhere {
            on_another_thread(|| drop(blocker))
        } else {
            drop(blocker)
        }
        request.outcome().unwrap();
    }
}

#[test]
fn a_waiter_also_waits_for_a_class_a_region_or_the_kernel() {
    let rigs = [
        Rig::new(MIB),
        Rig::with_limits(MIB, Limits::default().with_max_regions(1)),
        Rig::new(MIB),
    ];
    let fake = rigs[2].fake.clone();
    rigs[2].fake.on_call(move |call| match call {
        Call::Register(_) if !fake.live().is_empty() => Err(io::ErrorKind::OutOfMemory.into()),
        _ => Ok(()),
    });
    for (rig, count) in rigs.iter().zip([1, 9, 9]) {
        let pool = rig.builder().class(UNIT, count).temporary(false).build().unwrap();
        let only = pool.get(UNIT).unwrap();
        let mut request = Request::waiting(&pool, UNIT);
        drop(only);
        request.outcome().unwrap();
    }
}

#[test]
fn a_region_that_was_being_registered_when_a_waiter_tried_is_not_left_idle() {
    type User = fn(&Rig) -> Box<dyn Fn() + Sync>;
    let users: [User; 3] = [
        |rig| {
            let arena = Arena::anonymous().size(4 * MIB).create().unwrap();
            let (attachment, block) = (arena.attach(&rig.domain).unwrap(), arena.alloc(1).unwrap());
            Box::new(move || drop(attachment.hold(&block).unwrap()))
        },
        |rig| {
            let (cache, bytes) = (Cache::builder(&rig.domain).build().unwrap(), private_pages(1));
            Box::new(move || drop(cache.get(bytes).unwrap()))
        },
        |rig| {
            let other = rig.pool();
            Box::new(move || drop(other.get(1).unwrap()))
        },
    ];
    for user in users {
        let rig = Rig::new(MIB);
        let (pool, user) = (rig.pool(), user(&rig));
        let (begun, resume) = rig.stall(|call| matches!(call, Call::Register(_)));
        let mut request = thread::scope(|scope| {
            scope.spawn(&*user);
            begun.recv().unwrap();
            let request = Request::waiting(&pool, MIB);
            drop(resume);
            request
        });
        request.outcome().unwrap();
    }
}

#[test]
fn a_waiter_gets_what_another_domain_has_deferred_to_its_thread() {
    let rig = Rig::with_limits(UNIT, Limits::default().on_this_thread_only());
    let other = Domain::builder(Fake::new()).shared_budget(rig.domain.budget()).build().unwrap();
    let registered = rig.domain.register(vec![0u8]).unwrap();
    let mut request = Request::waiting(&Pool::builder(&other).build().unwrap(), UNIT);
    on_another_thread(|| drop(registered));
    request.outcome().unwrap();
}

/// The card or the kernel gets room back from another budget, the program or another process.
#[test]
fn a_waiter_finds_room_that_came_back_unannounced() {
    let rig = Rig::new(MIB);
    let (pool, _pinned) = (rig.pool(), rig.domain.register(vec![0u8]).unwrap());
    let refuse_at_first = || {
        let refusals = AtomicUsize::new(0);
        rig.fake.on_call(move |call| match call {
            Call::Register(_) if refusals.fetch_add(1, SeqCst) < 20 => {
                Err(io::ErrorKind::OutOfMemory.into())
            }
            _ => Ok(()),
        });
    };
    refuse_at_first();
    let _first = pool.get_timeout(UNIT, Duration::MAX).unwrap();

    refuse_at_first();
    let (mut request, (wake, woken)) = (Request::new(&pool, UNIT), mpsc::channel());
    let waker = waker(move || _ = wake.send(()));
    while request.poll_with(&waker).map(Result::unwrap).is_pending() {
        woken.recv_timeout(LONG).unwrap();
    }
}

#[test]
fn nobody_waits_for_a_kernel_that_refuses_while_nothing_is_pinned() {
    let rig = Rig::new(MIB);
    rig.fake.on_call(|_| Err(io::ErrorKind::OutOfMemory.into()));
    assert_fails(rig.pool().get_timeout(1, LONG), ErrorKind::Exhausted, "out of memory");
}

#[test]
fn a_cancelled_wait_passes_its_turn_on() {
    let rig = Rig::new(UNIT);
    let pool = rig.pool();
    let only = pool.get(UNIT).unwrap();
    let [first, second, mut third] = [(); 3].map(|()| Request::waiting(&pool, UNIT));
    drop(second);
    drop(only);
    third.assert_waits();
    // It was woken, but never polled again.
    drop(first);
    drop(third.outcome().unwrap());
    drop((pool.try_get(UNIT).unwrap(), third, pool));
    rig.assert_empty();
}

#[test]
fn a_leaked_wait_ends_with_its_pool() {
    let rig = Rig::new(2 * UNIT);
    let (pool, other) = (rig.pool(), rig.pool());
    let _half = other.get(UNIT).unwrap();
    let mut future = Box::pin(pool.get_async(2 * UNIT));
    assert!(future.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop())).is_pending());
    mem::forget(future);
    let mut behind = Request::waiting(&other, UNIT);
    drop(pool);
    behind.outcome().unwrap();
}

#[test]
fn a_waiter_fails_once_it_can_never_fit() {
    let rig = Rig::new(2 * UNIT);
    let pool = rig.pool();
    let half = pool.get(UNIT).unwrap();
    let mut request = Request::waiting(&pool, 2 * UNIT);
    let reserving = rig.builder().reserve(UNIT).build().unwrap();
    assert_fails(request.outcome(), ErrorKind::Exhausted, "reserved by pools");
    drop((reserving, half));

    let explicit = rig.domain.register(vec![0u8]).unwrap();
    let mut request = Request::waiting(&pool, 2 * UNIT);
    rig.fake.on_call(|_| Err(io::Error::other("the device is gone")));
    drop(explicit);
    assert_fails(request.outcome(), ErrorKind::Exhausted, "cannot pin 128 KiB");
}

#[test]
fn a_waker_that_panics_harms_nobody_else() {
    let rig = Rig::new(4 * UNIT);
    let pool = rig.builder().class(UNIT, 1).class(2 * UNIT, 1).temporary(false).build().unwrap();
    let only = pool.get(UNIT).unwrap();
    let mut faulty = Request::new(&pool, UNIT);
    assert!(faulty.poll_with(&waker(|| panic!("on purpose"))).is_pending());
    // A new slab wakes waiters, and so does each free.
    let large = pool.get(2 * UNIT).unwrap();
    let mut sound = Request::waiting(&pool, 2 * UNIT);
    drop((large, only));
    sound.outcome().unwrap();
    drop((faulty, sound, pool));
    rig.assert_empty();
}

#[test]
fn a_waker_that_cannot_be_cloned_fails_only_its_own_poll() {
    static TABLE: RawWakerVTable = RawWakerVTable::new(|_| panic!("on purpose"), drop, drop, drop);
    let pool = Rig::new(UNIT).pool();
    let only = pool.get(UNIT).unwrap();
    // SAFETY: none of its functions uses the data.
    let faulty = unsafe { Waker::from_raw(RawWaker::new(ptr::null(), &TABLE)) };
    catch_unwind(AssertUnwindSafe(|| Request::new(&pool, UNIT).poll_with(&faulty))).unwrap_err();
    drop(only);
    pool.try_get(UNIT).unwrap();
}

#[test]
fn a_waker_may_use_the_pool_at_once() {
    let (done, finished) = std::sync::mpsc::channel();
    thread::spawn(move || {
        let rig = Rig::new(4 * UNIT);
        let pool = rig.builder().class(64, 1).class(UNIT, 9).temporary(false).build().unwrap();
        let _only = pool.get(1).unwrap();
        let (for_waker, taken) = (pool.clone(), Arc::new(Mutex::new(None)));
        let for_test = taken.clone();
        let eager = waker(move || {
            if let Ok(mut taken) = taken.try_lock() {
                *taken = Some(take_all(&for_waker, UNIT).len());
            }
        });
        let mut request = Request::new(&pool, 1);
        assert!(request.poll_with(&eager).is_pending());
        // The first wakes when a slab is added, and the second when one is given up.
        let _first = pool.get(UNIT).unwrap();
        let after_growing = for_test.lock().unwrap().take();
        pool.trim().unwrap();
        done.send([after_growing, for_test.lock().unwrap().take()]).unwrap();
    });
    assert_eq!(finished.recv_timeout(LONG).expect("it does not deadlock"), [Some(2); 2]);
}
