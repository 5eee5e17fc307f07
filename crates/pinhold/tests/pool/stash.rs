//! Buffers that a caller keeps to itself.

use pinhold::{Buffer, ErrorKind, Pool};
use pinhold_testkit::{Fake, in_child};

use crate::support::*;

fn used(pool: &Pool<Fake>, len: usize) -> usize {
    pool.stats().class_for(len).used()
}

#[test]
fn it_gives_back_what_was_put_with_its_key_and_its_own_length() {
    let Some((mut ring, domain)) = ring_domain(16, 2 * MIB) else { return };
    let pool = Pool::builder(&domain).node(0).build().unwrap();
    let mut stash = pool.stash(1000, 8).unwrap();
    let mut buffers = take(&pool, 8, 600);
    let starts = Vec::from_iter(buffers.iter().rev().map(|buffer| buffer.as_ptr()));
    buffers.drain(..).for_each(|buffer| stash.put(buffer));
    on_another_thread(|| buffers.extend((0..8).map(|_| stash.try_get().unwrap())));
    for (buffer, start) in buffers.iter_mut().zip(starts) {
        assert_eq!((buffer.as_ptr(), buffer.len(), buffer.capacity()), (start, 1000, 1024));
        assert_reaches_buffer(&mut ring, &domain, buffer);
    }
}

#[test]
fn it_keeps_its_count_of_its_own_class_and_returns_the_rest() {
    let rig = Rig::new(16 * UNIT);
    let (pool, other) = (rig.pool(), rig.pool());
    let mut stash = pool.stash(KIB, 3).unwrap();
    assert_fails(stash.try_get(), ErrorKind::WouldBlock, "");
    let strangers = [pool.get(512), pool.get(2 * KIB), other.get(KIB)].map(Result::unwrap);
    strangers.into_iter().chain(take(&pool, 5, KIB)).for_each(|buffer| stash.put(buffer));
    let all_used = || [used(&pool, KIB), used(&pool, 512), used(&pool, 2 * KIB), used(&other, KIB)];
    assert_eq!(all_used(), [3, 0, 0, 0]);
    stash.clear();
    assert_eq!(all_used(), [0; 4]);
    let buffer = stash.get().unwrap();
    stash.put(buffer);
    drop((pool, other));
    stash.get().unwrap().fill(1);
    drop(stash);
    rig.assert_empty();
}

#[test]
fn it_keeps_nothing_that_the_pool_must_see() {
    let rig = Rig::new(16 * MIB);
    let pools = [
        (rig.builder().zeroed(true), KIB),
        (rig.builder().checked(true), KIB),
        (rig.builder().class(KIB, 8), 2 * KIB),
    ];
    for (pool, len) in pools {
        let pool = pool.build().unwrap();
        let mut stash = pool.stash(len, 8).unwrap();
        let mut buffer = stash.get().unwrap();
        buffer.fill(7);
        stash.put(buffer);
        assert_eq!(pool.stats().used_bytes(), 0);
        assert!(!stash.get().unwrap().contains(&7));
    }
    assert_fails(rig.pool().stash(KIB, usize::MAX), ErrorKind::InvalidInput, "at most 65536");
}

#[test]
fn a_put_gives_everything_to_a_waiter_of_any_pool() {
    let rig = Rig::new(3 * UNIT);
    let pool = rig.pool();
    let mut stash = pool.stash(UNIT, 8).unwrap();
    let mut buffers: Vec<Buffer<_>> = take_all(&pool, UNIT);
    let last = buffers.pop().unwrap();
    buffers.into_iter().for_each(|buffer| stash.put(buffer));
    let mut request = Request::waiting(&rig.pool(), 3 * UNIT);
    stash.put(last);
    request.outcome().unwrap();
}

#[test]
fn a_forked_child_gets_none_of_its_buffers() {
    let pool = Rig::new(UNIT).pool();
    let mut stash = pool.stash(KIB, 8).unwrap();
    stash.put(pool.get(KIB).unwrap());
    in_child(|| {
        assert_fails(stash.get(), ErrorKind::Forked, "fork");
        assert_fails(pool.stash(KIB, 8), ErrorKind::Forked, "fork");
        stash.clear();
    });
}
