//! What a disk holds, and how its space comes back.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use pinhold::ErrorKind::Exhausted;
use pinhold::arena::WhenFull;
use pinhold::{Arena, Error};
use pinhold_testkit::alone;

use super::*;

#[test]
fn a_disk_does_what_a_map_does_across_reopenings() {
    alone(|| {
        let (folder, builder) = in_shm(MIB, 4 * MIB);
        let (mut arena, mut random) = (builder.create().unwrap(), Random(1));
        let mut model = BTreeMap::<Vec<u8>, (u64, usize)>::new();
        for seed in 0..3000 {
            let number = random.below(300);
            let key = vec![number as u8; [number / 256, 9, 100, 4096][number % 4]];
            let len = random.size(1, 100_000) - 1;
            let has = model.get(&key).copied();
            match random.below(100) {
                0..30 => {
                    arena.put(&key, pattern(seed, len)).unwrap();
                    model.insert(key, (seed, len));
                }
                30..40 => {
                    let block = block_of(&arena, seed, len);
                    assert_eq!(arena.publish_if_absent(&key, block).unwrap(), has.is_none());
                    model.entry(key).or_insert((seed, len));
                }
                40..45 => {
                    let view = match seed % 2 {
                        0 => arena.get_or_put(&key, || Ok::<_, Error>(pattern(seed, len))),
                        _ => arena.get_or_publish(&key, || Ok(block_of(&arena, seed, len))),
                    };
                    let (seed, len) = *model.entry(key).or_insert((seed, len));
                    assert!(*view.unwrap() == pattern(seed, len));
                }
                45..60 => assert_eq!(arena.remove_key(&key).unwrap(), model.remove(&key).is_some()),
                60..99 => {
                    assert_eq!(arena.value_len(&key).unwrap(), has.map(|(_, len)| len));
                    let found = arena.get(&key).unwrap();
                    assert!(
                        found.as_deref() == has.map(|(seed, len)| pattern(seed, len)).as_deref()
                    );
                }
                _ => {
                    arena.check().unwrap();
                    assert!(footprint(folder.path()) <= stats(&arena).used_bytes());
                    if random.below(4) == 0 {
                        drop(arena);
                        arena = builder.create().unwrap();
                    }
                    let mut keys = Vec::from_iter(arena.keys().map(Result::unwrap));
                    keys.sort();
                    assert!(keys.iter().eq(model.keys()));
                }
            }
            assert_eq!(arena.key_count().unwrap(), model.len());
            assert!(stats(&arena).used_bytes() <= 4 * MIB);
        }
    });
}

#[test]
fn a_full_disk_refuses_and_still_takes_replacements_and_removals() {
    for (size, len) in [(MIB, 8), (MIB, 40_000), (8 * MIB, 3000), (8 * MIB, 70_000)] {
        let (folder, builder) = in_shm(MIB, size);
        let (arena, mut random) = (builder.create().unwrap(), Random(2));
        let count = (0..).take_while(|&key| put(&arena, key, len).is_ok()).count();
        assert_fails(put(&arena, count as u64, len), Exhausted, "`disk_size`");
        assert!(stats(&arena).live_bytes() + len + 200 > stats(&arena).capacity());
        for _ in 0..count.min(600) {
            put(&arena, random.below(count) as u64, len).unwrap();
            assert!(stats(&arena).used_bytes() <= size);
        }
        assert!(footprint(folder.path()) <= size);
        for key in 0..count as u64 {
            assert_has(&arena, key, len);
            assert!(arena.remove_key(key.to_le_bytes()).unwrap());
        }
        assert!(footprint(folder.path()) < size / 4, "{}", footprint(folder.path()));
        arena.compact().unwrap();
        assert_eq!(files(folder.path(), "").len(), 1);
        (0..count as u64).for_each(|key| put(&arena, !key, len).unwrap());
        arena.check().unwrap();
    }
}

#[test]
fn the_padding_after_short_records_is_counted_and_is_no_damage() {
    alone(|| {
        let (folder, builder) = in_shm(MIB, 20 * MIB);
        let arena = builder.create().unwrap();
        for key in 0..300 {
            put(&arena, key, 4000).unwrap();
            assert!(footprint(folder.path()) <= stats(&arena).used_bytes());
        }
        let lens =
            files(folder.path(), "values").into_iter().map(|it| it.metadata().unwrap().len());
        assert_eq!(
            Vec::from_iter(lens.map(|len| len % (128 << 10) == 0)),
            [false, false, false, true]
        );
        drop(arena);
        let arena = builder.create().unwrap();
        (0..300).for_each(|key| assert_has(&arena, key, 4000));
        assert_eq!(stats(&arena).damaged(), 0);
    });
}

#[test]
fn nine_tenths_of_a_disk_are_for_records() {
    let (_folder, builder) = in_shm(MIB, 1 << 30);
    let arena = builder.create().unwrap();
    assert_eq!(stats(&arena).capacity() / ((1 << 30) / 1000), 905);
}

#[test]
fn a_disk_that_evicts_keeps_the_newest_values_and_those_in_use() {
    let (folder, builder) = in_shm(MIB, 8 * MIB);
    let arena = builder.when_full(WhenFull::Evict).create().unwrap();
    assert_eq!(arena.when_full(), WhenFull::Evict);
    for key in 0..3000 {
        put(&arena, key, 8000).unwrap();
        if key % 100 == 50 {
            assert_has(&arena, 7, 8000);
            assert!(footprint(folder.path()) <= 8 * MIB);
        }
    }
    let keys = arena.key_count().unwrap() as u64;
    assert!(keys > 750 && keys + arena.counters().evictions() == 3000, "{keys}");
    (2300..3000).for_each(|key| assert_has(&arena, key, 8000));
    assert!(!arena.contains(8u64.to_le_bytes()).unwrap());
    arena.check().unwrap();
}

#[test]
fn a_dataset_evicts_others_and_never_itself() {
    let (_folder, builder) = in_shm(MIB, 4 * MIB);
    let arena = builder.when_full(WhenFull::Evict).create().unwrap();
    let store = |key: &u32| {
        arena.sparing(b"set/").put_if_absent(format!("set/{key}").as_bytes(), &[1; 8000])
    };
    // The oldest segments are its own.
    assert!((0..40).all(|key| store(&key).unwrap()));
    (0..330).for_each(|key| put(&arena, key << 8, 8000).unwrap());
    let count = (0..1000).take_while(|key| store(key).is_ok()).count();
    assert!((350..500).contains(&count), "{count}");
    assert!((0..count).all(|key| arena.contains(format!("set/{key}")).unwrap()));
}

#[test]
fn the_catalog_grows_to_its_limit_and_says_so() {
    alone(|| {
        let (folder, builder) = in_shm(2 * MIB, 64 * MIB);
        let arena = builder.create().unwrap();
        let count = (0..).take_while(|&key| put(&arena, key, 8).is_ok()).count();
        assert!(count == stats(&arena).max_keys() && stats(&arena).catalog_bytes() <= MIB);
        assert_fails(put(&arena, count as u64, 8), Exhausted, "larger arena");
        put(&arena, 0, 9).unwrap();
        arena.check().unwrap();
        drop(arena);
        let before = footprint(folder.path());
        assert_fails(builder.clone().size(MIB).create(), Exhausted, "more keys");
        assert!(footprint(folder.path()) >= before);
        let arena = builder.create().unwrap();
        assert_eq!(BTreeSet::from_iter(arena.keys().map(Result::unwrap)).len(), count);
    });
}

#[test]
fn a_full_catalog_evicts_few_keys_at_once() {
    let (_folder, builder) = in_shm(MIB, 1 << 30);
    let arena = builder.when_full(WhenFull::Evict).create().unwrap();
    let most = stats(&arena).max_keys();
    (0..=most).for_each(|key| put(&arena, key as u64, 8).unwrap());
    assert_eq!(arena.key_count().unwrap(), most - most / 8 + 1);
}

#[test]
fn the_longest_value_can_be_read_after_the_catalog_has_grown_in_a_full_memory() {
    let (_folder, builder) = in_shm(MIB, 64 * MIB);
    let arena = builder.create().unwrap();
    let longest = arena.capacity() / 4 / 4096 * 4096;
    put(&arena, 0, longest).unwrap();
    for key in 1..stats(&arena).max_keys() as u64 {
        put(&arena, key, 500).unwrap();
        // A value that is read just after its put is admitted, so memory turns over.
        assert_has(&arena, key, 500);
    }
    assert_has(&arena, 0, longest);
}

#[test]
fn a_thread_makes_checkpoints_and_ends_with_the_arena() {
    alone(|| {
        let threads = || fs::read_dir("/proc/self/task").unwrap().count();
        let ((folder, builder), before) = (on_disk(4 * MIB, 1 << 30), threads());
        let arena = builder.create().unwrap();
        let value = vec![7; 500_000];
        (0..80u8).for_each(|key| arena.put([key], &value).unwrap());
        drop(arena);
        let summaries = files(folder.path(), "summary");
        assert!(summaries[..2].iter().all(|path| path.metadata().unwrap().len() > 0));
        assert_eq!(builder.create().unwrap().key_count().unwrap(), 80);
        // The kernel lists a thread for a moment after it has been joined.
        pinhold_testkit::eventually("the threads have ended", || threads() == before);
    });
}

#[test]
fn a_value_may_be_longer_than_a_segment_but_not_than_a_quarter_of_memory() {
    let (_folder, builder) = on_disk(16 * MIB, 8 * MIB);
    let arena = builder.when_full(WhenFull::Evict).create().unwrap();
    (0..3).for_each(|key| put(&arena, key, 3 * MIB).unwrap());
    assert_fails(put(&arena, 9, 4 * MIB), Exhausted, "read into memory");
    (1..3).for_each(|key| assert_has(&arena, key, 3 * MIB));

    let (_folder, builder) = in_shm(8 * MIB, MIB);
    let arena = builder.when_full(WhenFull::Evict).create().unwrap();
    put(&arena, 0, 100).unwrap();
    assert_fails(put(&arena, 1, MIB), Exhausted, "`disk_size`");
    assert_has(&arena, 0, 100);
}

#[test]
fn a_value_of_over_64_mib_comes_back() {
    alone(|| {
        let (_folder, builder) = on_disk(272 * MIB, 64 << 30);
        let arena = builder.create().unwrap();
        [100, 64 * MIB, 100]
            .into_iter()
            .zip(0..)
            .for_each(|(len, key)| put(&arena, key, len).unwrap());
        drop(arena);
        let arena = builder.create().unwrap();
        [100, 64 * MIB, 100]
            .into_iter()
            .zip(0..)
            .for_each(|(len, key)| assert_has(&arena, key, len));
    });
}

#[test]
fn many_reopenings_leave_few_files() {
    alone(|| {
        let (folder, builder) = in_shm(MIB, MIB);
        (0..200).for_each(|key| put(&builder.create().unwrap(), key, 100).unwrap());
        let arena = builder.create().unwrap();
        (0..200).for_each(|key| assert_has(&arena, key, 100));
        assert!(footprint(folder.path()) <= MIB);
    });
}

#[test]
#[ignore = "needs the guest"]
fn in_the_guest_a_full_file_system_is_named_and_loses_nothing() {
    alone(|| {
        let (folder, builder) = on_disk(MIB, 64 * MIB);
        let run = |words: &str| Command::new("sh").args(["-c", words]).arg(folder.path()).status();
        // SAFETY: the call takes only a number.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
        let mount = r#"mount --make-rprivate / && mount -t tmpfs -o size=8m none "$0""#;
        assert!(run(mount).unwrap().success());
        let arena: Arena = builder.create().unwrap();
        let count = (0..).take_while(|&key| put(&arena, key, 50_000).is_ok()).count() as u64;
        assert_fails(put(&arena, count, 50_000), Exhausted, "file system that is full");
        assert!(count > 140);

        // Another program takes the rest, and then gives it back.
        let other = folder.path().join("other");
        fs::write(&other, vec![1; MIB]).unwrap_err();
        assert_fails(arena.flush(), Exhausted, "Free some space");
        (0..count).for_each(|key| assert_has(&arena, key, 50_000));
        fs::remove_file(other).unwrap();
        arena.clear().unwrap();
        (0..count).for_each(|key| put(&arena, key, 50_000).unwrap());
        drop(arena);
        assert!(run(r#"umount "$0""#).unwrap().success());
    });
}
