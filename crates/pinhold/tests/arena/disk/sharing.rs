//! Many clients on one disk.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use pinhold_testkit::alone;

use super::*;

const KEYS: usize = 120;

/// A value that tells its version.
fn versioned(key: usize, version: u64) -> Vec<u8> {
    let len = 8 + (key * 997 + version as usize * 4099) % 40_000;
    let mut value = pattern(version ^ (key as u64) << 32, len);
    value[..8].copy_from_slice(&version.to_le_bytes());
    value
}

#[track_caller]
fn version_of(key: usize, value: &[u8]) -> u64 {
    let version = u64::from_le_bytes(value[..8].try_into().unwrap());
    assert!(value == versioned(key, version), "{key} is torn");
    version
}

#[test]
fn no_reader_misses_or_gets_an_old_value_while_the_disk_compacts() {
    let (_folder, builder) = in_shm(MIB, 4 * MIB);
    let (arena, is_done) = (builder.create().unwrap(), AtomicBool::new(false));
    let versions = [const { AtomicU64::new(0) }; KEYS];
    (0..KEYS).for_each(|key| arena.put([key as u8], versioned(key, 0)).unwrap());
    let write = |half: usize| {
        let (arena, mut random) = (Arena::from_fd(&arena).unwrap(), Random(half as u64));
        for version in 1..700 {
            let key = random.below(KEYS / 2) * 2 + half;
            arena.put([key as u8], versioned(key, version)).unwrap();
            versions[key].store(version, SeqCst);
        }
    };
    let read = |count: usize| {
        let (arena, mut random) = (Arena::from_fd(&arena).unwrap(), Random(count as u64));
        while !is_done.load(SeqCst) {
            let keys = Vec::from_iter((0..count).map(|_| random.below(KEYS / count.max(2))));
            let least = Vec::from_iter(keys.iter().map(|&key| versions[key].load(SeqCst)));
            let views = arena.get_many(keys.iter().map(|&key| [key as u8])).unwrap();
            for ((key, least), view) in keys.into_iter().zip(least).zip(views) {
                assert!(version_of(key, &view.unwrap()) >= least, "{key} is stale");
            }
            if random.below(50) == 0 {
                let keys = Vec::from_iter(arena.keys().map(Result::unwrap));
                assert_eq!([keys.len(), HashSet::<_>::from_iter(keys).len()], [KEYS; 2]);
                arena.check().unwrap();
            }
        }
    };
    thread::scope(|scope| {
        for count in [1, 4] {
            scope.spawn(move || read(count));
        }
        let writers = [0, 1].map(|half| scope.spawn(move || write(half))).map(|it| it.join());
        is_done.store(true, SeqCst);
        assert!(writers.iter().all(Result::is_ok));
    });
    assert!(stats(&arena).written_bytes() > 20 * MIB as u64 && stats(&arena).damaged() == 0);
}

#[test]
fn clients_that_are_killed_at_random_lose_nothing() {
    alone(|| {
        let (folder, builder) = on_disk(MIB, 4 * MIB);
        let (arena, mut random) = (builder.create().unwrap(), Random(7));
        (0..KEYS).for_each(|key| arena.put([key as u8], versioned(key, 0)).unwrap());
        let start = |seed: u64| {
            Child::ready(|line| {
                let mut random = Random(seed);
                line.signal();
                loop {
                    let keys = [(); 4].map(|()| [random.below(KEYS) as u8]);
                    arena
                        .put(keys[0], versioned(keys[0][0].into(), random.below(999) as u64))
                        .unwrap();
                    for (key, view) in keys.iter().zip(arena.get_many(keys).unwrap()) {
                        version_of(key[0].into(), &view.unwrap());
                    }
                }
            })
        };
        let mut children = [0, 1, 2].map(start);
        for seed in 3..60 {
            thread::sleep(Duration::from_millis(random.below(20) as u64));
            let child = &mut children[random.below(3)];
            child.kill();
            *child = start(seed);
        }
        children.iter_mut().for_each(|child| child.kill());
        arena.flush().and_then(|()| arena.check()).unwrap();
        assert!(footprint(folder.path()) <= 4 * MIB && stats(&arena).damaged() == 0);
        let all = |arena: &Arena| {
            Vec::from_iter(
                (0..KEYS).map(|key| version_of(key, &arena.get([key as u8]).unwrap().unwrap())),
            )
        };
        let before = all(&arena);
        drop(arena);
        assert_eq!(all(&builder.create().unwrap()), before);
    });
}

#[test]
fn a_forked_child_reads_and_writes_beside_its_parent() {
    alone(|| {
        let (_folder, builder) = on_disk(MIB, 16 * MIB);
        let arena = builder.create().unwrap();
        let read = || {
            for keys in Vec::from_iter(0..300u64).chunks(10) {
                let views = arena.get_many(keys.iter().map(|key| key.to_le_bytes())).unwrap();
                keys.iter().zip(views).for_each(|(&key, view)| assert_filled(&view.unwrap(), key));
            }
        };
        (0..300).for_each(|key| put(&arena, key, 10_000).unwrap());
        arena.flush().unwrap();
        read();
        let child = Child::start(|_| {
            read();
            put(&arena, 300, 10).unwrap();
        });
        read();
        child.join();
        assert_has(&arena, 300, 10);
    });
}
