//! The observer of `pinhold top`, which looks at an arena without joining it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread;

use pinhold::Arena;
use pinhold::arena::{ArenaStats, Observer};

use crate::support::*;

fn keys(observer: &Observer) -> BTreeMap<Vec<u8>, usize> {
    let mut all = BTreeMap::new();
    observer.keys_in_memory(|key, len| _ = all.insert(key.to_vec(), len));
    all
}

/// Stores values of all kinds of length, and enough of them to split the index.
fn stock(arena: &Arena) -> BTreeMap<Vec<u8>, usize> {
    let len = |at: usize| if at.is_multiple_of(100) { at * 50 } else { at % 300 };
    let all = BTreeMap::from_iter((0..700).map(|at| (format!("key/{at}").into_bytes(), len(at))));
    all.iter().for_each(|(key, &len)| arena.put(key, vec![1; len]).unwrap());
    all
}

#[test]
fn it_counts_what_a_client_counts_and_writes_nothing() {
    let (folder, builder) = named();
    let arena = builder.clone().size(4 * MIB).sub_pools_per_node(4).create().unwrap();
    let _spanning = arena.alloc(3 * MIB / 2).unwrap();
    let stored = stock(&arena);
    let _held = (arena.alloc(100).unwrap().freeze().unwrap(), arena.get("key/7").unwrap());
    let _handle = arena.alloc(9000).unwrap().export();
    drop(arena.alloc(5000));
    let (expected, file) = (arena.stats().unwrap(), folder.path().join("pinhold.a"));
    let before = fs::read(&file).unwrap();
    let observer = builder.observe().unwrap();
    let words =
        |stats: &ArenaStats| format!("{stats:?}").replace("is_self: true", "is_self: false");
    assert_eq!(words(&observer.stats().unwrap()), words(&expected));
    assert_eq!(keys(&observer), stored);
    assert!(!observer.keys_on_disk(|_, _| panic!("it has no disk")).unwrap());
    assert!(fs::read(&file).unwrap() == before);
}

#[test]
fn beside_a_writer_it_sees_only_values_that_were_stored() {
    let (_folder, builder) = named();
    let arena = builder.clone().size(2 * MIB).create().unwrap();
    let (stored, observer) = (stock(&arena), builder.observe().unwrap());
    thread::scope(|scope| {
        let writer = scope.spawn(|| (0..3).for_each(|_| drop((arena.clear(), stock(&arena)))));
        while !writer.is_finished() {
            observer.keys_in_memory(|key, len| assert_eq!(stored.get(key), Some(&len)));
            assert!(observer.stats().unwrap().free_bytes() <= observer.capacity());
        }
    });
    assert_eq!(keys(&observer), stored);
}

#[test]
fn no_damage_crashes_or_hangs_it() {
    let (folder, builder) = named();
    let arena = builder.clone().size(MIB).create().unwrap();
    let (stored, metadata) = (stock(&arena), arena.size() - arena.capacity());
    drop(arena);
    let path = folder.path().join("pinhold.a");
    let (whole, file) = (fs::read(&path).unwrap(), File::options().write(true).open(path).unwrap());
    let words = whole.as_chunks::<8>().0.iter().enumerate().skip(16);
    let is_used = |&(at, word): &(usize, &[u8; 8])| ![[0; 8], [1; 8]].contains(word) || at < 128;
    let used = Vec::from_iter(words.filter(is_used).map(|(at, _)| at as u64 * 8));
    let (early, observer) = (used.partition_point(|&at| at < metadata as u64), builder.observe());
    let (mut random, observer, mut noticed) = (Random(3), observer.unwrap(), 0);
    for _ in 0..100 {
        file.write_all_at(&whole, 0).unwrap();
        for among in [early, used.len()].repeat(20) {
            let word = random.bits() >> random.below(64);
            file.write_all_at(&word.to_ne_bytes(), used[random.below(among)]).unwrap();
        }
        assert!(observer.stats().unwrap().free_bytes() <= observer.capacity());
        noticed += usize::from(keys(&observer) != stored);
    }
    assert!(noticed > 50, "the damage reached the keys only {noticed} times");
}
