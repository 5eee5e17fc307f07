//! Buffers in other threads' stacks, and threads that end.

use std::cell::RefCell;
use std::sync::{Barrier, Mutex, mpsc};
use std::thread;

use pinhold::registrar::Limits;
use pinhold::{Buffer, Cache, Pool};
use pinhold_testkit::{Fake, alone, assert_says, refuse_system_calls};

use crate::support::*;

/// Runs `test` while another thread sleeps with all of the budget idle, much of it in its stack.
fn beside_a_sleeper(test: impl FnOnce(&Rig, &Pool<Fake>)) {
    let rig = Rig::new(MIB);
    let (pool, asleep) = (rig.pool(), Barrier::new(2));
    thread::scope(|scope| {
        let (_alarm, sleep) = mpsc::channel::<()>();
        let (pool, asleep) = (&pool, &asleep);
        scope.spawn(move || {
            drop(take_all(pool, KIB));
            asleep.wait();
            let _ = sleep.recv();
        });
        asleep.wait();
        test(&rig, pool);
    });
}

fn reach_the_sleeper_in_every_way() {
    beside_a_sleeper(|_, pool| assert_eq!(take_all(pool, KIB).len(), 1024));
    beside_a_sleeper(|_, pool| {
        let tried: Vec<_> = (0..1024).map(|_| pool.try_get(KIB).unwrap()).collect();
        assert!(!pool.has_free(KIB) && tried.len() == pool.stats().class_for(KIB).used());
    });
    beside_a_sleeper(|_, pool| assert_eq!(pool.trim().unwrap(), MIB));
    beside_a_sleeper(|rig, _| drop(rig.pool().get(MIB).unwrap()));
}

#[test]
fn a_sleeping_thread_keeps_no_buffer_from_others() {
    reach_the_sleeper_in_every_way();
}

#[test]
fn nor_does_it_without_membarrier() {
    alone(|| {
        refuse_system_calls(&[libc::SYS_membarrier]);
        logged();
        reach_the_sleeper_in_every_way();
        let lines = logged();
        assert!(lines.contains("INFO gets and hits are slower") && !lines.contains("WARN"));
    });
}

#[test]
fn nor_does_it_when_membarrier_is_refused_later() {
    alone(|| {
        beside_a_sleeper(|rig, pool| {
            let hold = find(&rig.domain, &pool.get(KIB).unwrap()).unwrap();
            refuse_system_calls(&[libc::SYS_membarrier]);
            logged();
            assert_eq!(pool.trim().unwrap(), MIB);
            assert_says(&logged(), "WARN membarrier is now refused");
            assert_eq!(rig.fake.live(), [hold.key().clone()]);
            drop(hold);
            rig.assert_empty();
        });
        reach_the_sleeper_in_every_way();
    });
}

#[test]
fn regions_that_are_found_after_that_end_without_a_pause() {
    alone(|| {
        let rig = Rig::new(MIB);
        let find_and_end = || drop(find(&rig.domain, &rig.domain.register(vec![0]).unwrap()));
        find_and_end();
        refuse_system_calls(&[libc::SYS_membarrier]);
        find_and_end();
        // A sleep that is refused panics.
        refuse_system_calls(&[libc::SYS_nanosleep, libc::SYS_clock_nanosleep]);
        find_and_end();
        rig.assert_empty();
    });
}

#[test]
fn threads_that_ended_keep_no_buffer_from_others() {
    let rig = Rig::new(MIB);
    let pool = rig.builder().class(KIB, 64).temporary(false).build().unwrap();
    for _ in 0..50 {
        assert_eq!(on_another_thread(|| take_all(&pool, KIB).len()), 64);
    }
    assert_eq!((take_all(&pool, KIB).len(), rig.fake.registrations()), (64, 1));
}

#[test]
fn a_thread_local_destructor_may_do_anything() {
    struct Last(Pool<Fake>, Vec<Buffer<Fake>>, mpsc::Sender<usize>);
    impl Drop for Last {
        fn drop(&mut self) {
            self.0.get_timeout(MIB, std::time::Duration::from_millis(1)).unwrap_err();
            self.1.clear();
            drop(self.0.get_timeout(MIB, LONG).unwrap());
            self.2.send(take_all(&self.0, KIB).len()).unwrap();
        }
    }
    thread_local!(static LAST: RefCell<Option<Last>> = const { RefCell::new(None) });

    // Destructors run in reverse order of first use: this one before, then after, pinhold's own.
    for before_any_get in [false, true] {
        let (rig, (report, reported)) = (Rig::new(MIB), mpsc::channel());
        let pool = rig.pool();
        on_another_thread(|| {
            if before_any_get {
                LAST.set(None);
            }
            let buffers = take(&pool, 100, KIB);
            LAST.set(Some(Last(pool, buffers, report)));
        });
        assert_eq!(reported.recv().unwrap(), 1024);
        rig.assert_empty();
    }
}

#[test]
fn gets_and_puts_go_on_while_the_registrar_blocks() {
    let rig = Rig::new(MIB);
    let pool = rig.pool();
    let kept = take(&pool, 200, KIB);
    drop(pool.get(UNIT));
    let (begun, resume) = rig.stall_deregistration();
    thread::scope(|scope| {
        scope.spawn(|| pool.trim());
        begun.recv().unwrap();
        drop(kept);
        assert!(take(&pool, 200, KIB).iter().all(|buffer| find(&rig.domain, buffer).is_some()));
        drop(resume);
    });
}

/// The bytes that are pinned after each of `threads` threads has used `len` bytes, three times over
/// and one at a time.
fn pinned_after_turns(threads: usize, len: usize) -> usize {
    let (rig, turn, round) = (Rig::new(64 << 30), Mutex::new(()), Barrier::new(threads));
    let pool = rig.pool();
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                for _ in 0..3 {
                    drop((turn.lock().map(|_turn| drop(pool.get(len))), round.wait()));
                }
            });
        }
    });
    let (pinned, stats) = (rig.pinned(), pool.stats());
    assert_eq!((stats.class_for(len).failures(), stats.class_for(len).used()), (0, 0));
    assert_eq!(pool.trim().unwrap(), pinned);
    pinned
}

#[test]
fn what_idle_threads_keep_does_not_grow_with_their_number() {
    // On any machine, stacks may keep 32 MiB and one buffer more. The last slab may double that.
    assert!(pinned_after_turns(64, 4 * MIB) <= 2 * 36 * MIB);
    assert!(pinned_after_turns(32, UNIT) >= 32 * UNIT, "small stacks are left alone");
}

#[test]
fn dropping_a_pool_or_a_cache_on_the_registrars_thread_ends_what_was_deferred() {
    let rig = Rig::with_limits(16 * UNIT, Limits::default().on_this_thread_only());
    let users: [Box<dyn Send>; 2] =
        [Box::new(rig.pool()), Box::new(Cache::builder(&rig.domain).build().unwrap())];
    for user in users {
        let registered = rig.domain.register(vec![0; KIB]).unwrap();
        on_another_thread(|| drop(registered));
        assert_eq!(rig.fake.live().len(), 1);
        drop(user);
        rig.assert_empty();
    }
}
