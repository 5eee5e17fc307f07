//! Damaged bytes cost only the records that they touch.

use std::os::unix::fs::FileExt;

use pinhold::ErrorKind::Corrupt;
use pinhold_testkit::alone;

use super::*;

/// Keys 0 to 5 once had other values. Then 0 to 3 got their own, and 4 and 5 were removed.
fn history(builder: &ArenaBuilder) {
    let arena = builder.create().unwrap();
    (0..6u64).for_each(|key| arena.put(key.to_le_bytes(), "an old value").unwrap());
    put(&arena, 6, 100).unwrap();
    drop(arena);
    let arena = builder.create().unwrap();
    (0..4).for_each(|key| put(&arena, key, 100).unwrap());
    (4..6u64).for_each(|key| assert!(arena.remove_key(key.to_le_bytes()).unwrap()));
    arena.flush().unwrap();
}

/// Counts the keys that miss, and asserts that no other has a wrong or an old value.
#[track_caller]
fn losses(arena: &Arena) -> u64 {
    let views = arena.get_many((0..7).map(u64::to_le_bytes)).unwrap();
    assert!(views[4].is_none() && views[5].is_none());
    (0..)
        .zip(&views)
        .for_each(|(key, view)| assert!(view.iter().all(|it| **it == pattern(key, 100))));
    views.iter().filter(|view| view.is_none()).count() as u64 - 2
}

fn flip(path: &Path, at: u64) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 0x10], at).unwrap();
}

#[test]
fn a_flipped_bit_costs_at_most_one_value_and_brings_none_back() {
    alone(|| {
        let (folder, builder) = in_shm(MIB, MIB);
        history(&builder);
        let mut all = 0;
        for path in files(folder.path(), "") {
            for at in (0..fs::metadata(&path).unwrap().len()).step_by(19) {
                let copy = copy_of(folder.path());
                flip(&copy.path().join(path.file_name().unwrap()), at);
                let builder = builder.clone().disk(copy.path(), MIB);
                let arena = builder.create().unwrap();
                let (is_sound, lost) = (arena.check().is_ok(), losses(&arena));
                assert!(lost <= u64::from(path.extension().is_some_and(|it| it == "values")));
                assert_eq!((is_sound, stats(&arena).damaged()), (lost == 0, lost));
                arena.check().unwrap();
                drop(arena);
                assert_eq!(losses(&builder.create().unwrap()), lost);
                all += lost;
            }
        }
        assert!(all > 30);
    });
}

#[test]
fn a_file_that_is_cut_short_or_gone_costs_only_its_values() {
    alone(|| {
        let (folder, builder) = in_shm(MIB, MIB);
        history(&builder);
        for (end, len, lost) in [
            ("values", None, 4),
            ("values", Some(400), 2),
            ("summary", None, 0),
            ("summary", Some(100), 0),
        ] {
            let copy = copy_of(folder.path());
            let path = files(copy.path(), end).pop().unwrap();
            match len {
                Some(len) => {
                    fs::File::options().write(true).open(path).unwrap().set_len(len).unwrap()
                }
                None => fs::remove_file(path).unwrap(),
            }
            let arena = builder.clone().disk(copy.path(), MIB).create().unwrap();
            assert_eq!((losses(&arena), stats(&arena).damaged()), (lost, lost));
            arena.compact().and_then(|()| arena.check()).unwrap();
            assert_eq!(losses(&arena), lost);
        }
    });
}

#[test]
fn damage_under_a_live_arena_is_found_by_check_and_survived_by_compaction() {
    let (folder, builder) = in_shm(MIB, MIB);
    let arena = builder.create().unwrap();
    (0..20).for_each(|key| put(&arena, key, 1000).unwrap());
    arena.flush().unwrap();
    let [values, summary] = ["values", "summary"].map(|end| files(folder.path(), end).remove(0));
    flip(&summary, 3);
    assert_fails(arena.check(), Corrupt, "cost no value");
    // Key 0 has now lost both its head and its entry, and key 1 a byte of its value.
    flip(&values, 3);
    flip(&values, 1500);
    assert_fails(arena.check(), Corrupt, "1 of its 19 values are damaged");
    (5..20u64).for_each(|key| assert!(arena.remove_key(key.to_le_bytes()).unwrap()));
    arena.compact().and_then(|()| arena.check()).unwrap();
    assert_eq!((arena.key_count().unwrap(), stats(&arena).damaged()), (3, 2));
    assert!(arena.get(0u64.to_le_bytes()).unwrap().is_none());
    (2..5).for_each(|key| assert_has(&arena, key, 1000));
}

#[test]
fn no_damage_crashes_the_reader_or_gives_a_false_value() {
    alone(|| {
        let mut random = Random(8);
        for _ in 0..100 {
            script::run(named().0.path(), &Vec::from_iter((0..96).map(|_| random.bits() as u8)));
        }
    });
}
