//! `stats` and `check` with a pause after each of their steps, and `counters` beside held locks.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::format::{BlockState, Kind, PAGE};
use super::shared::at_unlock::unchecked;
use super::shared::{Patience, between_steps};
use super::{Arena, Block, View, WhenFull};
use crate::ErrorKind;
use crate::testkit::Random;

#[track_caller]
fn assert_corrupt(checked: crate::Result<()>, words: &str) {
    let error = checked.unwrap_err();
    assert!(error.kind() == ErrorKind::Corrupt && error.to_string().contains(words), "{error}");
}

/// A second client. It never waits, so it fails if it meets a lock that was kept during a pause.
struct Writer {
    arena: Arena,
    random: Random,
    blocks: Vec<Block>,
    views: Vec<View>,
}

impl Writer {
    /// Makes an arena that has a bit of everything.
    fn new(seed: u64, when_full: WhenFull) -> (Arena, Rc<RefCell<Self>>) {
        let builder = Arena::anonymous().size(8 << 20).nodes([0]).sub_pools_per_node(2);
        let arena = builder.when_full(when_full).create().unwrap();
        let own = Arena::anonymous().lock_timeout(Duration::ZERO).open_fd(&arena).unwrap();
        let mut writer = Self { arena: own, random: Random(seed), blocks: vec![], views: vec![] };
        (0..1500u32).for_each(|key| writer.arena.put(key.to_le_bytes(), "small").unwrap());
        (0..300).for_each(|_| writer.act());
        (arena, Rc::new(RefCell::new(writer)))
    }

    fn act(&mut self) {
        let Self { arena, random, blocks, views } = self;
        let (key, len) = ((random.below(3000) as u32).to_le_bytes(), random.size(8, 200_000));
        let outcome = match random.below(1000) {
            0 => arena.clear(),
            1..10 => arena.reclaim(),
            10..300 => arena.put(key, vec![1; len]),
            300..500 => arena.put(key, "small"),
            500..650 => arena.remove_key(key).map(drop),
            650..800 => arena.get(key).map(|view| views.extend(view)),
            _ => arena.alloc(len).map(|block| blocks.push(block)),
        };
        if let Err(error) = outcome {
            assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
        }
        (blocks.len() > 30).then(|| blocks.swap_remove(random.below(30)));
        (views.len() > 30).then(|| views.swap_remove(random.below(30)));
    }
}

/// Runs `work`, while `writer` acts a few times after each of its steps.
fn beside<T>(writer: &Rc<RefCell<Writer>>, work: impl FnOnce() -> T) -> T {
    let writer = writer.clone();
    between_steps::with(move || (0..3).for_each(|_| writer.borrow_mut().act()), work)
}

#[test]
fn a_writer_between_all_steps_causes_no_false_damage_and_no_absurd_figure() {
    unchecked(|| {
        for (seed, when_full) in (0..8).zip([WhenFull::Evict, WhenFull::Refuse].iter().cycle()) {
            let (arena, writer) = Writer::new(seed, *when_full);
            for _ in 0..4 {
                let before = arena.counters();
                beside(&writer, || arena.check()).unwrap();
                assert_ne!(arena.counters(), before, "the writer did not get through");
                let stats = beside(&writer, || arena.stats()).unwrap();
                assert!(stats.sub_pools().iter().all(|it| it.free_bytes() <= it.size()));
                assert!(stats.largest_free_run() <= stats.free_bytes());
                assert_eq!(stats.garbage_bytes(), 0);
            }
        }
    });
}

#[test]
fn pauses_alone_change_no_figure() {
    unchecked(|| {
        let (arena, _writer) = Writer::new(1, WhenFull::Evict);
        let stats = arena.stats().unwrap();
        assert_eq!(between_steps::with(|| {}, || arena.stats()).unwrap(), stats);
    });
}

#[test]
fn free_pages_that_merge_behind_the_walk_are_still_counted() {
    let arena = Arena::anonymous().size(8 << 20).nodes([0]).sub_pools_per_node(1).create().unwrap();
    let mut block = Some(arena.alloc(100 * PAGE).unwrap());
    let stats = between_steps::with(move || drop(block.take()), || arena.stats()).unwrap();
    assert_eq!(stats.clients()[0].owned_bytes(), 100 * PAGE);
    assert_eq!(stats.free_bytes(), arena.capacity() - 100 * PAGE);
}

#[test]
fn damage_that_spans_stretches_is_found_across_pauses() {
    type Spoil = fn(&Arena);
    fn leak(arena: &Arena, state: BlockState) {
        let block = std::mem::ManuallyDrop::new(arena.alloc(PAGE).unwrap());
        block.owned().unwrap().1.record.set_state(state);
    }
    let miscount: Spoil = |arena| arena.member().segment.header().writer.entries.add(1);
    let cases: [(Spoil, &str, bool); 3] = [
        (|arena| leak(arena, BlockState::INDEX), "neither in the index nor retired", true),
        (|arena| leak(arena, Kind::Keyed.with(1)), "neither in the index nor retired", true),
        (miscount, "and counts", false),
    ];
    unchecked(|| {
        for (spoil, words, is_found_while_busy) in cases {
            let (arena, _writer) = Writer::new(2, WhenFull::Refuse);
            spoil(&arena);
            assert_corrupt(between_steps::with(|| {}, || arena.check()), words);
            if is_found_while_busy {
                let other = arena.clone();
                let put = move || other.put("busy", "value").unwrap();
                assert_corrupt(between_steps::with(put, || arena.check()), words);
            }
        }
    });
}

#[test]
fn a_blank_page_where_an_extent_must_start_is_found_after_a_pause() {
    unchecked(|| {
        let arena = Arena::anonymous().size(1 << 20).nodes([0]).create().unwrap();
        let blocks = std::mem::ManuallyDrop::new([PAGE; 2].map(|len| arena.alloc(len).unwrap()));
        blocks[1].owned().unwrap().1.record.set_state(BlockState::BLANK);
        let checked = between_steps::with(|| {}, || arena.check());
        assert_corrupt(checked, "unknown state");
    });
}

#[test]
fn counters_are_exact_and_need_no_lock() {
    let arena = Arena::anonymous().size(1 << 20).nodes([0]).when_full(WhenFull::Evict);
    let arena = arena.create().unwrap();
    (0..30).for_each(|key| arena.put([key], [key; 100_000]).unwrap());
    // The arena has 8 lanes, so most of these clients count in the header.
    let others = Vec::from_iter((0..20).map(|_| Arena::from_fd(&arena).unwrap()));
    for other in &others {
        assert!(other.get([29]).unwrap().is_some());
        (0..2).for_each(|_| assert!(other.get("absent").unwrap().is_none()));
    }
    drop(others);
    let (keys, client) = (arena.keys().count(), arena.member().client().unwrap());
    let _locks = (client.lock_keys(Patience::Full), client.heap(0, Patience::Full));
    let counters = arena.counters();
    assert_eq!((counters.keys(), counters.hits(), counters.misses()), (keys, 20, 40));
    assert_eq!(counters.evictions(), 30 - keys as u64);
}
