//! Who is served first.

use std::collections::VecDeque;

use pinhold::ErrorKind;
use pinhold::registrar::Limits;
use pinhold::{Cache, Domain, Pool};
use pinhold_testkit::Fake;

use crate::support::*;

#[test]
fn waiters_for_one_class_are_served_in_order_and_before_newcomers() {
    let pool = Rig::new(UNIT).pool();
    let mut only = pool.get(UNIT).unwrap();
    let mut requests = Vec::from([(); 4].map(|()| Request::waiting(&pool, UNIT)));
    while !requests.is_empty() {
        drop(only);
        assert_fails(pool.get(UNIT), ErrorKind::Exhausted, "earlier requests are waiting");
        assert_fails(pool.try_get(UNIT), ErrorKind::WouldBlock, "kept for earlier requests");
        assert!(!pool.has_free(UNIT));
        assert!(requests[1..].iter_mut().all(|later| later.poll().is_pending()));
        only = requests.remove(0).outcome().unwrap();
    }
}

#[test]
fn a_large_request_is_not_starved_by_small_ones() {
    for (reserve, same_pool) in [(0, true), (0, false), (8 * UNIT, true)] {
        let rig = Rig::new(8 * UNIT);
        let pool = rig.builder().reserve(reserve).build().unwrap();
        let for_small = if same_pool { pool.clone() } else { rig.pool() };
        let small = take(&for_small, 7, UNIT);
        let mut large = Request::waiting(&pool, 8 * UNIT);
        let mut later = Request::waiting(&for_small, 1);
        for buffer in small {
            large.assert_waits();
            drop(buffer);
            assert_fails(for_small.get(UNIT), ErrorKind::Exhausted, "earlier requests");
            later.assert_waits();
        }
        drop(large.outcome().unwrap());
        later.outcome().unwrap();
    }
}

#[test]
fn small_requests_go_on_when_the_large_one_gives_up() {
    let pool = Rig::new(2 * UNIT).pool();
    let _half = pool.get(UNIT).unwrap();
    let large = Request::waiting(&pool, 2 * UNIT);
    let mut small = Request::waiting(&pool, 1);
    drop(large);
    small.outcome().unwrap();
}

#[test]
fn a_waiter_for_a_used_up_class_holds_up_no_other() {
    let rig = Rig::new(MIB);
    let pool = rig.builder().class(KIB, 1).class(UNIT, 4).temporary(false).build().unwrap();
    let _only = pool.get(1).unwrap();
    let mut request = Request::waiting(&pool, 1);
    assert_eq!(take_all(&pool, UNIT).len(), 4);
    request.assert_waits();
}

#[test]
fn inside_its_reserve_a_pool_stands_behind_no_other() {
    let rig = Rig::new(8 * UNIT);
    let (sends, receives) = (rig.pool(), rig.builder().reserve(4 * UNIT).build().unwrap());
    let _sent = sends.get(UNIT).unwrap();
    let mut large = Request::waiting(&sends, 4 * UNIT);
    // From the second on, the reserve is full of another class's idle slabs.
    for len in [UNIT, 2 * UNIT, 4 * UNIT, KIB, UNIT] {
        assert_eq!(take_all(&receives, len).len() * len, 4 * UNIT);
        large.assert_waits();
    }
}

#[test]
fn a_waiter_for_a_slot_holds_up_its_own_domain_only() {
    let rig = Rig::with_limits(MIB, Limits::default().with_max_regions(1));
    let other = Domain::builder(Fake::new()).shared_budget(rig.domain.budget()).build().unwrap();
    let (pool, cache) = (rig.pool(), Cache::builder(&other).build().unwrap());
    let small = pool.get(KIB).unwrap();
    let mut large = Request::waiting(&pool, 2 * UNIT);
    assert_fails(pool.get(2 * KIB), ErrorKind::Exhausted, "earlier requests");
    let buffer = Pool::builder(&other).build().unwrap().get(UNIT).unwrap();
    cache.get(private_pages(UNIT)).unwrap();
    assert_eq!(cache.stats().uncached_full(), 0);
    large.assert_waits();
    drop((small, buffer));
    large.outcome().unwrap();
}

#[test]
fn a_waiter_that_long_lived_buffers_hold_up_leaves_the_free_ones_to_others() {
    for (same_pool, checked) in [(true, false), (false, false), (true, true)] {
        let rig = Rig::new(MIB);
        let pool = rig.builder().checked(checked).build().unwrap();
        let for_large = if same_pool { pool.clone() } else { rig.pool() };
        // Each of three slabs keeps one buffer, and the last has some that were never used.
        let kept = Vec::from_iter(take(&pool, 2 * 64 + 9, KIB).into_iter().step_by(64));
        let mut large = Request::waiting(&for_large, MIB);
        let free = pool.stats().class_for(KIB).free();
        assert!(free > 128 && pool.has_free(KIB));
        drop(pool.try_get(KIB).unwrap());
        drop(pool.get_timeout(KIB, LONG).unwrap());
        assert!(!large.was_woken(), "a request that passes brings it no room");

        let mut all = take_all(&pool, KIB);
        assert!(all.len() == free && !pool.has_free(KIB));
        assert_fails(pool.try_get(KIB), ErrorKind::WouldBlock, "is free right now");
        let mut small = Request::waiting(&pool, KIB);
        all.pop();
        drop((small.outcome().unwrap(), all));
        large.assert_waits();
        drop(kept);
        large.outcome().unwrap();
    }
}

#[test]
fn small_requests_that_keep_every_slab_in_use_do_not_starve_a_large_one() {
    let pool = Rig::new(MIB).pool();
    let mut in_use = VecDeque::from_iter(take(&pool, 128, KIB).into_iter().step_by(8));
    let mut large = Request::waiting(&pool, MIB);
    // Each new buffer is taken before the oldest goes back, as in a pipeline.
    let mut passed = 0;
    while !in_use.is_empty() {
        large.assert_waits();
        let has_free = pool.has_free(KIB);
        let next = pool.try_get(KIB);
        assert_eq!(next.is_ok(), has_free);
        match next {
            Ok(buffer) => in_use.push_back(buffer),
            refused => assert_fails(refused, ErrorKind::WouldBlock, "kept for earlier requests"),
        }
        in_use.pop_front();
        passed += usize::from(has_free);
        assert!(passed <= 16, "only the buffers from before the waiter keep slabs open");
    }
    assert_eq!(passed, 16);
    large.outcome().unwrap();
}

#[test]
fn buffers_that_were_kept_for_a_waiter_serve_again_when_it_leaves() {
    let pool = Rig::new(MIB).pool();
    let first = pool.get(KIB).unwrap();
    let [large, mut next] = [MIB, MIB].map(|len| Request::waiting(&pool, len));
    let mut passed = take(&pool, 64 - 1, KIB);
    drop(first);
    passed.truncate(1);
    assert_fails(pool.get(KIB), ErrorKind::Exhausted, "earlier requests");
    drop(large);
    // To the next waiter, the buffer that passed the first is one from before.
    next.assert_waits();
    assert_eq!(take_all(&pool, KIB).len(), 63);
    drop(next);
    assert_eq!(take_all(&pool, KIB).len(), 1023);
}
