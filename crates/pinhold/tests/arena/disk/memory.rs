//! Which values memory keeps.

use super::*;

const LEN: usize = 4000;

/// Reads the keys once in a random order, and returns the share that came from memory.
fn epoch(arena: &Arena, keys: std::ops::Range<u64>, batch: usize, random: &mut Random) -> f64 {
    let (mut order, before) = (Vec::from_iter(keys.map(u64::to_le_bytes)), stats(arena).reads());
    (1..order.len()).for_each(|at| order.swap(at, random.below(at + 1)));
    for keys in order.chunks(batch) {
        assert!(arena.get_many(keys).unwrap().iter().all(Option::is_some));
    }
    1.0 - (stats(arena).reads() - before) as f64 / order.len() as f64
}

/// An arena with `times` as many values as fit in its memory, and how many fit.
fn filled(times: f64) -> (TempDir, Arena, u64, u64) {
    let (folder, builder) = on_disk(4 * MIB, 256 * MIB);
    let arena = builder.create().unwrap();
    let fit = (arena.capacity() / 4096) as u64;
    let count = (fit as f64 * times) as u64;
    (0..count).for_each(|key| arena.put(key.to_le_bytes(), [1; LEN]).unwrap());
    (folder, arena, fit, count)
}

#[test]
fn shuffled_epochs_hit_about_the_share_that_fits() {
    for (times, batch) in [(0.5, 1), (1.5, 1), (4.0, 32), (8.0, 32)] {
        let ((_folder, arena, _, count), mut random) = (filled(times), Random(3));
        for _ in 0..3 {
            let share = epoch(&arena, 0..count, batch, &mut random);
            assert!(share > 0.8 / times || share == 1.0, "{share} at {times} times");
        }
    }
}

#[test]
fn memory_turns_to_a_new_working_set() {
    let ((_folder, arena, fit, count), mut random) = (filled(4.0), Random(4));
    let shares = [(); 5].map(|()| epoch(&arena, count - fit / 2..count, 8, &mut random));
    assert!(shares[4] > 0.9, "{shares:?}");
}

#[test]
fn memory_that_a_block_had_is_filled_again() {
    let ((_folder, arena, _, count), mut random) = (filled(3.0), Random(5));
    drop(arena.alloc(3 * MIB).unwrap());
    let shares = [(); 4].map(|()| epoch(&arena, 0..count, 8, &mut random));
    assert!(shares[3] > 0.25, "{shares:?}");
}

#[test]
fn hits_and_misses_count_both_tiers() {
    let (_folder, arena, _, count) = filled(2.0);
    let views = arena.get_many([0, count - 1, count].map(u64::to_le_bytes)).unwrap();
    assert!(arena.get(count.to_le_bytes()).unwrap().is_none() && views[2].is_none());
    let (counters, disk) = (arena.counters(), stats(&arena));
    assert_eq!([counters.hits(), counters.misses(), counters.evictions()], [2, 2, 0]);
    assert!(counters.keys() == count as usize && disk.keys_in_memory() < disk.keys());
    assert!(disk.reads() >= 1);
}
