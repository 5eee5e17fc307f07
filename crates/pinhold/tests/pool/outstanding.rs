//! Names, the list of what is out, and the counts of waiters and bytes.

use std::thread;
use std::time::{Duration, Instant};

use pinhold::{Buffer, Cache, ErrorKind, Pool};
use pinhold_testkit::{Fake, Random, alone, assert_says, eventually, in_child};

use crate::support::*;

fn listed(pool: &Pool<Fake>) -> Vec<(usize, usize)> {
    pool.outstanding().unwrap().iter().map(|it| (it.address(), it.capacity())).collect()
}

fn places(buffers: &[Buffer<Fake>]) -> Vec<(usize, usize)> {
    buffers.iter().map(|it| (it.as_ptr().addr(), it.capacity())).collect()
}

#[test]
fn a_name_is_any_text_of_1_to_200_bytes() {
    let rig = Rig::new(MIB);
    let cache = || Cache::builder(&rig.domain);
    assert_eq!((rig.pool().name(), cache().build().unwrap().name()), (None, None));
    for name in ["rx", "a/b \"\n\0", &"é".repeat(100)] {
        assert_eq!(rig.builder().name(name).build().unwrap().clone().name(), Some(name));
        assert_eq!(cache().name(name).build().unwrap().clone().name(), Some(name));
    }
    for name in ["", &"x".repeat(201)] {
        assert_fails(rig.builder().name(name).build(), ErrorKind::InvalidInput, "1 to 200");
        assert_fails(cache().name(name).build(), ErrorKind::InvalidInput, "1 to 200");
    }
}

#[test]
fn the_log_names_a_pool_that_is_dropped_too_early() {
    alone(|| {
        logged();
        let _buffer = Rig::new(MIB).builder().name("rx\n").build().unwrap().get(1).unwrap();
        assert_says(&logged(), r#"the pool "rx\n" was dropped with 1 of its buffers"#);
    });
}

#[test]
fn the_list_and_the_bytes_follow_every_get_and_drop() {
    for is_checked in [false, true] {
        let builder = Rig::new(64 * MIB).builder().class(64, usize::MAX).class(4 * KIB, 3);
        let pool = builder.checked(is_checked).build().unwrap();
        let (mut random, mut held) = (Random(17), Vec::new());
        for _ in 0..300 {
            match random.below(5) {
                kind @ 0..3 => held.push(pool.get([1, 4000, UNIT + 1][kind]).unwrap()),
                _ if held.is_empty() => {}
                3 => drop(held.swap_remove(random.below(held.len()))),
                _ => on_another_thread(|| drop(held.remove(0))),
            }
            held.sort_by_key(|it| it.as_ptr());
            let bytes: usize = held.iter().map(Buffer::capacity).sum();
            assert_eq!(pool.stats().used_bytes(), bytes);
            let (mut found, expected) = (listed(&pool), places(&held));
            if is_checked {
                found.sort();
            }
            assert_eq!(found, expected);
        }
        let (stats, out) = (pool.stats(), pool.outstanding().unwrap());
        let (full, oversize) = (stats.class_for(4000), stats.class_for(UNIT + 1));
        assert!(full.temporary() > 0 && oversize.used_bytes() > UNIT);
        let temporary = out.iter().filter(|it| it.is_temporary()).count();
        assert_eq!(temporary, full.temporary_used() + oversize.temporary_used());
        assert!(out.iter().all(|it| it.taken_at().is_some() == is_checked));
        assert!(out.iter().all(|it| it.thread_id().is_some() == is_checked));
    }
}

#[test]
fn a_checked_pool_says_who_took_each_buffer_and_when() {
    let pool = Rig::new(64 * MIB).builder().checked(true).build().unwrap();
    // A new slab's first buffer, a buffer from the depot, and an oversize one.
    let takers =
        [("first", 1), ("fourteen-bytesé", 1), ("oversize", 5 * MIB)].map(|(name, len)| {
            thread::sleep(Duration::from_millis(1));
            let pool = pool.clone();
            // SAFETY: the call has no arguments.
            let take = move || (Instant::now(), pool.get(len).unwrap(), unsafe { libc::gettid() });
            let taken =
                thread::Builder::new().name(name.into()).spawn(take).unwrap().join().unwrap();
            (name.trim_end_matches('é'), taken, Instant::now())
        });
    let out = pool.outstanding().unwrap();
    assert_eq!(out.len(), 3);
    for (it, (name, (before, buffer, id), after)) in out.iter().zip(takers) {
        assert_eq!(it.address(), buffer.as_ptr().addr());
        assert_eq!((it.thread_name(), it.thread_id()), (Some(name), Some(id as u32)));
        assert!((before..=after).contains(&it.taken_at().unwrap()));
    }
    assert_eq!(pool.outstanding().unwrap(), []);
}

#[test]
fn the_list_is_exact_beside_busy_threads() {
    let pool = Rig::new(64 * MIB).pool();
    let kept = take(&pool, 100, 512);
    thread::scope(|scope| {
        let churn = || (0..2000).for_each(|_| drop(take(&pool, 3, 512)));
        let threads = [scope.spawn(churn), scope.spawn(churn)];
        while !threads.iter().all(|thread| thread.is_finished()) {
            let out = listed(&pool);
            assert!(out.len() <= 106 && places(&kept).iter().all(|it| out.contains(it)));
        }
    });
    assert_eq!(listed(&pool).len(), 100);
}

#[test]
fn waiters_count_until_they_are_served_or_cancelled() {
    let pool = Rig::new(2 * UNIT).builder().class(UNIT, 2).build().unwrap();
    let mut held = take(&pool, 2, UNIT);
    let waiters = || [UNIT, 2 * UNIT].map(|len| pool.stats().class_for(len).waiters());
    thread::scope(|scope| {
        let thread = scope.spawn(|| pool.get_timeout(UNIT, LONG).unwrap());
        eventually("the thread waits", || waiters() == [1, 0]);
        let [task, oversize] = [UNIT, 2 * UNIT].map(|len| Request::waiting(&pool, len));
        assert_eq!((waiters(), pool.stats().waiters(), listed(&pool).len()), ([2, 1], 3, 2));
        drop((task, held.pop()));
        held.push(thread.join().unwrap());
        assert_eq!(waiters(), [0, 1]);
        drop(oversize);
    });
    assert_fails(pool.get_timeout(UNIT, Duration::ZERO), ErrorKind::TimedOut, "came free");
    assert_eq!(pool.stats().waiters(), 0);
}

#[test]
fn a_forked_child_gets_no_list() {
    let pool = Rig::new(MIB).pool();
    in_child(|| assert_fails(pool.outstanding(), ErrorKind::Forked, "fork"));
}
