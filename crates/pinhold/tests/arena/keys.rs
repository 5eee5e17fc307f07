//! Values by key.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use pinhold::{Arena, ErrorKind};

use crate::script::set_setting;
use crate::support::*;

#[test]
fn keys_are_any_bytes_up_to_the_limit() {
    let arena = anonymous(MIB);
    let keys = [vec![], vec![0], vec![0, 0], vec![0xff; 9], vec![b'k'; Arena::MAX_KEY_LEN]];
    (0..).zip(&keys).for_each(|(len, key)| arena.put(key, pattern(1, len)).unwrap());
    for (len, key) in (0..).zip(&keys) {
        assert_eq!(*arena.get(key).unwrap().unwrap(), pattern(1, len));
    }
    assert_eq!(arena.keys().map(Result::unwrap).collect::<HashSet<_>>(), keys.into());
    let long = vec![0; Arena::MAX_KEY_LEN + 1];
    assert_fails(arena.put(&long, "x"), ErrorKind::InvalidInput, "at most 4096");
    assert_fails(arena.get(&long), ErrorKind::InvalidInput, "at most 4096");
    let rejected = arena.publish(&long, block_of(&arena, 3, 100)).unwrap_err();
    assert_filled(&rejected.into_inner(), 3);
    assert_all_free(&arena);
}

#[test]
fn publishing_copies_nothing() {
    let arena = anonymous(MIB);
    // With room for the key behind the value, and without.
    for len in [5000, 8 * KIB] {
        let block = block_of(&arena, 1, len);
        let offset = block.offset();
        arena.publish("key", block).unwrap();
        assert!(!arena.publish_if_absent("key", block_of(&arena, 2, len)).unwrap());
        let view = arena.get("key").unwrap().unwrap();
        assert_eq!((view.offset(), view.len(), view.handle()), (offset, len, None));
        assert_filled(&view, 1);
    }
    let foreign = anonymous(MIB).alloc(1).unwrap();
    assert_fails(arena.publish("key", foreign), ErrorKind::InvalidInput, "another arena");
}

#[test]
fn a_full_arena_refuses_and_goes_on_serving() {
    let arena = anonymous(2 * MIB);
    let put = |key: u64| arena.put(key.to_le_bytes(), pattern(key, 3000));
    let count = (0..).take_while(|&key| put(key).is_ok()).count() as u64;
    assert_fails(put(count), ErrorKind::Exhausted, "remove keys");
    assert!(count * 3000 > arena.capacity() as u64 / 8 * 7, "{count}");
    let views: Vec<_> =
        (0..=count).map_while(|key| arena.get(key.to_le_bytes()).unwrap()).collect();
    (0..).zip(&views).for_each(|(key, view)| assert_filled(view, key));
    let stats = arena.stats().unwrap();
    assert_eq!(
        [stats.keys() as u64, stats.hits(), stats.misses(), stats.evictions()],
        [count, count, 1, 0]
    );
    drop(views);
}

/// An arena whose id, which seeds the hash of its keys, is always the same.
fn seeded(size: usize, sub_pools: usize) -> Arena {
    let fresh = Arena::anonymous().size(size).sub_pools_per_node(sub_pools).nodes([0]);
    let fresh = fresh.create().unwrap();
    let file = File::from(fresh.as_fd().try_clone_to_owned().unwrap());
    drop(fresh);
    set_setting(&file, 2, 1);
    Arena::from_fd(file).unwrap()
}

/// The hash is seeded, because an unlucky key needs a page for the index besides.
#[test]
fn removing_keys_makes_room_for_as_many_others() {
    // The tables fill together, so these sizes leave them at different loads.
    let small = [16, 18, 21, 25, 29].map(|size| (size, 8, 1));
    let large = [(40, 700, 1), (40, 700, 3), (128, 4096, 1), (128, 4096, 4), (128, 2048, 4)];
    for (size, len, sub_pools) in small.into_iter().chain(large) {
        let (arena, mut random) = (seeded(size * 64 * KIB, sub_pools), Random(size as u64));
        let put = |key: u64| arena.put(key.to_le_bytes(), vec![1; len]);
        let mut keys: Vec<u64> = (0..).take_while(|&key| put(key).is_ok()).collect();
        for round in 1..=keys.len() as u64 / 4 {
            let mut remove = || keys.swap_remove(random.below(keys.len())).to_le_bytes();
            (0..8).for_each(|_| assert!(arena.remove_key(remove()).unwrap()));
            keys.extend((round << 32..).take(8).inspect(|&key| put(key).unwrap()));
        }
    }
}

#[test]
fn views_have_a_limit_that_is_shared_and_comes_back() {
    let arena = Arena::anonymous().size(4 * MIB).max_views(20_000).create().unwrap();
    arena.put("key", "value").unwrap();
    for client in [Arena::from_fd(&arena).unwrap(), arena.clone()] {
        let mut views: Vec<_> = std::iter::from_fn(|| client.get("key").ok()?).collect();
        assert_eq!(views.len(), 20_016);
        assert_fails(client.get("key"), ErrorKind::Exhausted, "`max_views`");
        // The last is the furthest out, and must count even when the rest are gone.
        let last = views.pop().unwrap();
        drop(views);
        arena.put("key", "other").unwrap();
        arena.reclaim().unwrap();
        arena.put("key", "value").unwrap();
        assert_eq!(arena.stats().unwrap().keyed_bytes(), 2 * 64);
        drop(last);
        assert_eq!(arena.stats().unwrap().keyed_bytes(), 64);
    }
}

/// `ARENA_KEYS` sets how many.
#[test]
fn the_index_grows_under_readers_and_iterators() {
    let count: u32 = std::env::var("ARENA_KEYS").map_or(150_000, |set| set.parse().unwrap());
    let (arena, stored) = (anonymous(count as usize * 110 + MIB), AtomicU32::new(0));
    let is_going = || stored.load(SeqCst) < count;
    let put = |key: u32| arena.put(key.to_le_bytes(), key.to_be_bytes()).unwrap();
    put(0);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = Random(1);
            while is_going() {
                let key = random.below(stored.load(SeqCst).max(1) as usize) as u32;
                assert_eq!(*arena.get(key.to_le_bytes()).unwrap().unwrap(), key.to_be_bytes());
            }
        });
        scope.spawn(|| {
            for _ in (0..5).take_while(|_| is_going()) {
                let (before, mut seen) = (stored.load(SeqCst), HashSet::new());
                arena.keys().for_each(|key| assert!(seen.insert(key.unwrap())));
                assert!((0..before).all(|key| seen.contains(&key.to_le_bytes()[..])));
            }
        });
        let all =
            scope.spawn(|| (0..count).for_each(|key| (put(key), stored.store(key, SeqCst)).0));
        let outcome = all.join();
        stored.store(count, SeqCst);
        outcome.unwrap();
    });
    assert_eq!(arena.key_count().unwrap(), count as usize);
    assert_all_free(&arena);
}

#[test]
fn a_reader_sees_a_whole_value_while_it_is_replaced() {
    let arena = anonymous(MIB);
    arena.put("key", [0; 5000]).unwrap();
    thread::scope(|scope| {
        let writer = scope
            .spawn(|| (0..30_000).for_each(|round| arena.put("key", [round as u8; 5000]).unwrap()));
        while !writer.is_finished() {
            let view = arena.get("key").unwrap().unwrap();
            let first = view[0];
            thread::yield_now();
            assert!(*view == [first; 5000]);
        }
    });
    assert_all_free(&arena);
}
