//! Getting many values in one call.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use pinhold::{Arena, ErrorKind};

use crate::support::*;

#[test]
fn a_batch_of_any_length_gives_what_single_gets_give() {
    let (arena, mut random) = (anonymous(16 * MIB), Random(1));
    let key = |number: u64| pattern(number, 8 + number as usize % 150);
    (0..2000).for_each(|number| arena.put(key(2 * number), pattern(number, 70)).unwrap());
    for len in [0, 1, 31, 32, 33, 64, 1000] {
        let keys = Vec::from_iter((0..len).map(|_| key(random.bits() % 4000)));
        let counts = || arena.stats().map(|stats| [stats.hits(), stats.misses()]).unwrap();
        let (before, views, after) = (counts(), arena.get_many(&keys).unwrap(), counts());
        let hits = views.iter().flatten().count();
        assert_eq!(
            [after[0] - before[0], after[1] - before[1]],
            [hits, len - hits].map(|n| n as u64)
        );
        for (key, view) in keys.iter().zip(&views) {
            assert_eq!(view.as_deref(), arena.get(key).unwrap().as_deref());
        }
    }
}

#[test]
fn a_batch_that_fails_keeps_no_view() {
    // The test runs alone, since another test's fork could inherit the views.
    pinhold_testkit::alone(|| {
        let arena = Arena::anonymous().size(MIB).max_views(100).create().unwrap();
        arena.put("key", "value").unwrap();
        let kind = |keys: Vec<String>| arena.get_many(keys).unwrap_err().kind();
        let good = |count| vec!["key".to_owned(); count];
        assert_eq!(kind(good(117)), ErrorKind::Exhausted);
        assert_eq!(kind([good(50), vec!["k".repeat(4097)]].concat()), ErrorKind::InvalidInput);
        assert_eq!(arena.get_many(good(116)).unwrap().len(), 116);
        assert_all_free(&arena);
    });
}

#[test]
fn a_batch_misses_no_key_while_values_are_replaced_and_tables_split() {
    let (arena, is_done) = (anonymous(32 * MIB), AtomicBool::new(false));
    let put = |key: u64| arena.put(key.to_le_bytes(), pattern(key, 100)).unwrap();
    (0..100).for_each(put);
    thread::scope(|scope| {
        scope.spawn(|| {
            (100..30_000).for_each(|key| [key, key % 100].into_iter().for_each(put));
            is_done.store(true, Relaxed);
        });
        while !is_done.load(Relaxed) {
            let views = arena.get_many((0..100).map(u64::to_le_bytes)).unwrap();
            (0..).zip(views).for_each(|(key, view)| assert_filled(&view.unwrap(), key));
        }
    });
}
