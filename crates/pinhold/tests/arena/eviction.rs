//! Arenas that evict.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use pinhold::arena::WhenFull;
use pinhold::{Arena, ErrorKind};

use crate::support::*;

fn evicting(size: usize) -> Arena {
    let builder = Arena::anonymous().size(size).nodes([0]).sub_pools_per_node(4).client_id(2);
    builder.when_full(WhenFull::Evict).create().unwrap()
}

fn put(arena: &Arena, keys: std::ops::Range<u64>, len: usize) {
    keys.for_each(|key| arena.put(key.to_le_bytes(), pattern(key, len)).unwrap());
}

fn present(arena: &Arena, keys: std::ops::Range<u64>) -> u64 {
    keys.filter(|key| arena.contains(key.to_le_bytes()).unwrap()).count() as u64
}

#[test]
fn the_least_recently_used_go_first() {
    for len in [200, 40 * KIB] {
        let arena = evicting(8 * MIB);
        let room = (arena.capacity() / (len + 110)) as u64;
        let hot = room / 10;
        put(&arena, 0..hot, len);
        for round in 1..30 {
            put(&arena, round * hot..(round + 1) * hot, len);
            for key in 0..hot {
                assert_filled(&arena.get(key.to_le_bytes()).unwrap().expect("it is hot"), key);
            }
        }
        // The order is approximate: the hand may pass a few old values, which go in its next lap.
        assert_eq!(present(&arena, hot..9 * hot), 0);
        assert!(present(&arena, hot..18 * hot) < room / 20);
        // When the index grows, it may take a whole page of small values, however young.
        assert!(6 * hot - present(&arena, 24 * hot..30 * hot) <= 6 * hot / 200);
        let stats = arena.stats().unwrap();
        assert!(stats.keys() as u64 > room / 10 * 9, "{} of {room}", stats.keys());
        assert_eq!(stats.evictions(), 30 * hot - stats.keys() as u64);
        assert_all_free(&arena);
    }
}

#[test]
fn what_is_being_read_stays() {
    let arena = evicting(4 * MIB);
    put(&arena, 0..1, 100 * KIB);
    let view = arena.get(0u64.to_le_bytes()).unwrap().unwrap();
    put(&arena, 1..300, 100 * KIB);
    assert_eq!(present(&arena, 0..10), 1);
    assert_filled(&view, 0);
}

#[test]
fn a_large_value_pushes_out_little_more_than_its_size() {
    let (arena, mut random) = (evicting(16 * MIB), Random(1));
    // Reads scatter the recently used over the whole arena.
    for key in 0..8000 {
        put(&arena, key..key + 1, 3000);
        arena.get((key - random.below(key.min(4000) as usize + 1) as u64).to_le_bytes()).unwrap();
    }
    for (key, len) in [(10_000, 300 * KIB), (10_001, 2 * MIB)] {
        let before = arena.key_count().unwrap();
        put(&arena, key..key + 1, len);
        assert!((before - arena.key_count().unwrap()) * 3000 <= len + 32 * KIB);
    }
}

#[test]
fn a_value_that_cannot_fit_evicts_nothing() {
    let arena = evicting(4 * MIB);
    let _in_the_middle = arena.alloc(100).unwrap();
    put(&arena, 0..30, 100 * KIB);
    for len in [3 * MIB, 5 * MIB] {
        assert_fails(arena.put("large", vec![0; len]), ErrorKind::Exhausted, "larger arena");
    }
    assert_eq!(present(&arena, 0..30), 30);
}

#[test]
fn a_put_evicts_little_more_than_it_needs() {
    // The keys of values of 4 KiB have blocks of their own, and take their values with them.
    for (small, taken) in [(100, 208), (4096, 4096), (20_000, 20_480)] {
        let (arena, mut random) = (evicting((small * 4096).clamp(4 * MIB, 16 * MIB)), Random(2));
        let count = (2 * arena.capacity() / taken) as u64;
        for key in 0..count {
            put(&arena, key..key + 1, small);
            let earlier = key.saturating_sub(random.below(count as usize / 2) as u64);
            arena.get(earlier.to_le_bytes()).unwrap();
        }
        let before = arena.key_count().unwrap();
        let lens = [(); 20].map(|()| random.size(small.max(4096), 300 * KIB));
        (count..).zip(lens).for_each(|(key, len)| put(&arena, key..key + 1, len));
        let evicted = (before + lens.len() - arena.key_count().unwrap()) * taken;
        let times = evicted as f64 / lens.iter().sum::<usize>() as f64;
        assert!((0.8..1.25).contains(&times), "{times} among values of {small} bytes");
    }
}

#[test]
fn a_put_that_views_leave_no_run_for_evicts_nothing() {
    let arena = evicting(16 * MIB);
    put(&arena, 0..400, 60_000);
    let mut views: Vec<_> = arena.keys().map(|key| arena.get(key.unwrap()).unwrap()).collect();
    views.sort_by_key(|view| view.as_ref().unwrap().offset());
    let (count, mut views) = (views.len(), Vec::from_iter(views.into_iter().step_by(10)));
    assert_fails(arena.put("large", vec![0; 900_000]), ErrorKind::Exhausted, "drop views");
    assert_eq!(arena.key_count().unwrap(), count);
    views.remove(3);
    arena.put("large", vec![0; 900_000]).unwrap();
}

/// A put may need three blocks: for its value, for its key, and for the index.
#[test]
fn with_one_value_unread_a_put_succeeds_or_evicts_nothing() {
    for key_len in [8, 300, 4000] {
        let (arena, mut views, mut failures) = (evicting(2 * MIB), Vec::new(), 0);
        let key = |number: u64, len: usize| [&number.to_le_bytes()[..], &vec![0; len - 8]].concat();
        while arena.put(key(views.len() as u64, 8), [0; 4096]).is_ok() {
            views.push(arena.get(key(views.len() as u64, 8)).unwrap());
        }
        for (number, view) in (1 << 32..).zip(&mut views) {
            *view = None;
            let evictions = arena.stats().unwrap().evictions();
            if arena.put(key(number, key_len), [0; 4096]).is_err() {
                assert_eq!(arena.stats().unwrap().evictions(), evictions);
                failures += 1;
            }
            *view = arena.get(key(number, key_len)).unwrap();
        }
        assert!(failures < views.len() * 2 / 3 && (key_len > 8 || failures < 9), "{failures}");
    }
}

#[test]
fn large_values_get_their_share_after_small_ones() {
    let (arena, mut random) = (evicting(8 * MIB), Random(3));
    let hits = |key: u64, len| {
        let hit = arena.get(key.to_le_bytes()).unwrap().is_some();
        hit || (put(&arena, key..key + 1, len), false).1
    };
    put(&arena, 0..45_000, 100);
    let mut step = |_| {
        (0..45_000).step_by(50).for_each(|key| _ = hits(key, 100));
        (0..5).filter(|_| hits(1 << 40 | random.below(25) as u64, 100_000)).count()
    };
    let hit: usize =
        (0..60).map(&mut step).enumerate().filter(|it| it.0 >= 40).map(|it| it.1).sum();
    assert!(hit >= 90, "{hit} of 100");
}

#[test]
fn small_values_get_their_share_after_large_ones() {
    let arena = evicting(8 * MIB);
    put(&arena, 0..20, 600_000);
    put(&arena, 100..25_000, 100);
    assert!(present(&arena, 100..25_000) > 24_000);
}

#[test]
fn spared_keys_push_out_others_and_never_their_own() {
    for len in [700, 4096, 50_000] {
        let (arena, value) = (evicting(4 * MIB), pattern(1, len));
        put(&arena, 0..1500, 3000);
        let key = |number: usize| format!("own/{number}");
        let spare = |number| arena.sparing(b"own/").put_if_absent(key(number).as_bytes(), &value);
        let tries = 2 * arena.capacity() / len;
        let stored: Vec<_> = (0..tries).filter(|&number| spare(number).is_ok()).collect();
        assert!(stored.iter().all(|&number| arena.contains(key(number)).unwrap()));
        assert!((tries * 2 / 5..tries / 2).contains(&stored.len()), "{} of {tries}", stored.len());
        put(&arena, 0..1, len);
        assert_all_free(&arena);
    }
}

#[test]
fn many_views_make_eviction_work_ahead_but_only_on_old_values() {
    let arena = evicting(8 * MIB);
    put(&arena, 0..4000, 3000);
    let views = Vec::from_iter((0..5000).map(|_| arena.get(3999u64.to_le_bytes()).unwrap()));
    let evicted = |key: u64| {
        let before = arena.key_count().unwrap();
        put(&arena, key..key + 1, 3000);
        before + 1 - arena.key_count().unwrap()
    };
    let batches = Vec::from_iter((4000..9000).map(evicted).filter(|&count| count > 0));
    assert!(batches.len() < 1000 && batches.iter().all(|&count| count < 32), "{batches:?}");
    assert_eq!(present(&arena, 7500..9000) + present(&arena, 3999..4000), 1501);
    drop(views);
    assert_all_free(&arena);
}

#[test]
fn clients_that_evict_at_once_never_fail() {
    let arena = evicting(4 * MIB);
    thread::scope(|scope| {
        for worker in 0..4 {
            let (arena, mut random) = (Arena::from_fd(&arena).unwrap(), Random(worker));
            let keys = worker << 32..(worker << 32) + 2000;
            scope.spawn(move || {
                keys.for_each(|key| put(&arena, key..key + 1, random.size(10, 100 * KIB)))
            });
        }
    });
    assert_all_free(&arena);
}

/// Stores a value without the time that filling it would take.
fn publish(arena: &Arena, key: u32, len: usize) -> pinhold::Result<()> {
    Ok(arena.publish(key.to_le_bytes(), arena.alloc(len)?)?)
}

#[test]
fn a_client_that_loses_a_free_run_to_another_clears_the_next() {
    let arena = evicting(16 * MIB);
    thread::scope(|scope| {
        for worker in 0..4 {
            let (arena, keys) = (Arena::from_fd(&arena).unwrap(), (worker << 24..).take(8000));
            scope.spawn(move || keys.for_each(|key| publish(&arena, key, MIB + 100).unwrap()));
        }
    });
    assert_all_free(&arena);
}

#[test]
fn readers_that_use_every_value_do_not_make_it_full() {
    let (arena, is_done) = (evicting(4 * MIB), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                (0..32u32).for_each(|key| drop(arena.get(key.to_le_bytes())));
            }
        });
        let outcome = (0..5000).try_for_each(|key| publish(&arena, key % 32, 250_000));
        is_done.store(true, SeqCst);
        outcome.unwrap();
    });
}

#[test]
fn the_index_makes_way_for_a_large_value() {
    let arena = evicting(8 * MIB);
    // Smaller values follow larger ones, so the index grows when the arena is already full.
    put(&arena, 0..3000, 3000);
    put(&arena, 3000..60_000, 100);
    let before = arena.key_count().unwrap() as u64;
    put(&arena, 0..1, 2 * MIB);
    assert!(present(&arena, 0..60_000) > before / 2);
    assert_all_free(&arena);
}

#[test]
fn the_free_pages_that_a_value_takes_are_no_room_for_its_key() {
    // With 4,000 keys the index has tables, whose pages are free once it is empty.
    for count in [10, 4000] {
        let arena = evicting(MIB);
        put(&arena, 0..count, 10);
        let whole = vec![0; arena.capacity()];
        assert_fails(arena.put("whole", &whole), ErrorKind::Exhausted, "larger arena");
        assert_eq!(present(&arena, 0..count), count);
        arena.put("nearly", &whole[4 * KIB..]).unwrap();
        assert_all_free(&arena);
    }
}

#[test]
fn tables_leave_the_only_run_that_is_long_enough() {
    // Before a block at the start there is no room for the tables, so the whole index must go.
    for (client_id, least_kept) in [(0, 0), (1, 500)] {
        let arena = evicting(MIB);
        let wall = arena.request(4 * KIB).client_id(client_id).alloc().unwrap();
        let behind = arena.size() - wall.offset() - wall.len();
        put(&arena, 0..8000, 10);
        let count = arena.key_count().unwrap();
        assert_fails(arena.alloc(behind + 1), ErrorKind::Exhausted, "larger arena");
        assert_eq!(arena.key_count().unwrap(), count);
        let block = arena.alloc(behind).unwrap();
        assert_eq!(present(&arena, 0..8000), arena.key_count().unwrap() as u64);
        assert!(present(&arena, 0..8000) >= least_kept);
        drop((block, wall));
        assert_all_free(&arena);
    }
}

/// Blocks that take every free page.
fn take_the_rest(arena: &Arena) -> Vec<pinhold::Block> {
    let free = arena.stats().unwrap().free_bytes();
    (0..free / (4 * KIB)).map(|_| arena.alloc(4 * KIB).unwrap()).collect()
}

#[test]
fn a_slab_finds_room_in_a_value_that_crosses_a_border() {
    let arena = evicting(MIB);
    let first = arena.stats().unwrap().sub_pools()[0].size();
    let _before = arena.request(first - 4 * KIB).client_id(0).alloc().unwrap();
    // Only the run from the first sub-pool's last page to the end is long enough.
    put(&arena, 0..1, arena.capacity() - first + 100);
    arena.alloc(14_000).unwrap();
}

#[test]
fn a_slab_that_would_take_the_room_of_its_key_evicts_nothing() {
    for pages in 1..14 {
        let arena = evicting(16 * MIB);
        let mut rest = vec![arena.alloc(4 * KIB).unwrap()];
        put(&arena, 0..1, pages * 4 * KIB - 100);
        rest.extend(take_the_rest(&arena));
        let is_stored = arena.put("key", [0; 2048]).is_ok();
        assert_eq!(present(&arena, 0..1), u64::from(!is_stored), "{pages} pages");
        assert!(is_stored || [1, 11].contains(&pages), "{pages} pages");
    }
}
