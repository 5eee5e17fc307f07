//! Moments in a race that are too short to meet by chance.

use super::{filled, is_killed};
use crate::arena::Arena;
use crate::arena::format::LINE;
use crate::arena::shared::Patience;
use crate::arena::shared::at_unlock::unchecked;
use crate::arena::shared::hazard_word;

#[test]
fn a_lookup_that_protects_a_stale_line_keeps_no_frozen_block() {
    // The test runs alone, since another test's fork could inherit the view.
    crate::testkit::alone(|| {
        let arena = Arena::anonymous().size(1 << 20).create().unwrap();
        let view = filled(&arena, 64).freeze().unwrap();
        // The first search for old exports would find the block too.
        arena.reclaim().unwrap();
        // The lookup read a slot when this line was still an entry.
        let line = (view.offset() / LINE) as u64;
        let hazard =
            arena.member().with_thread(|client, thread| thread.protect(client, line)).unwrap();
        drop(view);
        hazard.set(0);
        arena.alloc(arena.capacity()).unwrap();
    });
}

/// A claim of the first release may exchange a word where a record was, and a handle may lie there.
#[test]
fn no_part_of_a_handle_reads_as_its_blocks_state() {
    let arena = Arena::anonymous().size(1 << 20).create().unwrap();
    for _ in 0..256 {
        let handle = filled(&arena, 64).export();
        let state = arena.member().segment.spot(handle.offset()).unwrap().record.state();
        assert!(handle.to_bytes().windows(8).all(|word| word != state.0.to_ne_bytes()));
    }
}

#[test]
fn a_hazard_that_was_taken_as_the_reach_was_cut_back_goes_with_its_reader() {
    crate::testkit::alone(|| {
        let arena = Arena::anonymous().size(4 << 20).max_views(20_000).create().unwrap();
        let many_views = || (0..20_000).map(|_| arena.get("key").unwrap()).collect::<Vec<_>>();
        arena.put("key", "value").unwrap();
        let line = (many_views()[0].as_ref().unwrap().offset() / LINE) as u64;
        arena.stats().unwrap();
        is_killed(0, |_| {
            let reader = arena.member().client().unwrap();
            assert!(reader.scan_len() < 15_000);
            reader.spare_hazards()[15_000].set(hazard_word(reader.id, line));
        });
        arena.reclaim().unwrap();
        let views = many_views();
        arena.remove_key("key").unwrap();
        drop(views);
        arena.alloc(arena.capacity()).unwrap();
    });
}

/// Otherwise each view would lengthen scans, and searches for a free hazard, by hundreds of words.
#[test]
fn a_thread_that_only_freezes_keeps_its_hazards_together() {
    crate::testkit::alone(|| {
        let arena = Arena::anonymous().size(16 << 20).create().unwrap();
        let blocks = [64; 500].map(|len| filled(&arena, len));
        let _views = std::thread::spawn(|| blocks.map(|block| block.freeze().unwrap())).join();
        assert!(arena.member().segment.scan_len() < 1000);
    });
}

/// Each new view would otherwise take over the hazard of one that was dropped, far out in the table.
#[test]
fn scans_shrink_after_a_burst_though_views_go_on_overlapping() {
    crate::testkit::alone(|| {
        let arena = Arena::anonymous().size(4 << 20).max_views(20_000).create().unwrap();
        let first = filled(&arena, 64).freeze().unwrap();
        let view = || arena.view(first.handle().unwrap()).unwrap();
        let scan_len = || arena.member().segment.scan_len();
        let mut views = unchecked(|| Vec::from_iter((0..20_000).map(|_| view())));
        assert!(scan_len() >= 19_000);
        unchecked(|| drop(views.drain(..19_900)));
        for turn in 0..300 {
            views[turn % 100] = view();
        }
        assert!(scan_len() < 1000, "{}", scan_len());
    });
}

#[test]
fn a_sweep_goes_on_though_the_client_that_died_in_it_is_in_quarantine() {
    crate::testkit::alone(|| {
        let arena = Arena::anonymous().size(1 << 20).nodes([0]).create().unwrap();
        is_killed(0, |_| std::mem::forget(filled(&arena, 600_000)));
        assert!(is_killed(2, |fuse| {
            let client = arena.member().client().unwrap();
            client.seat().has_device.set(1);
            let heap = client.heap(0, Patience::Full).unwrap();
            assert!(heap.has_garbage());
            fuse.light();
            heap.sweep(false).unwrap();
        }));
        arena.alloc(600_000).unwrap();
    });
}

#[test]
fn an_idle_block_is_room_for_a_key_during_the_pause_between_rounds() {
    crate::testkit::alone(|| {
        let builder = Arena::anonymous().size(1 << 20).nodes([0]).client_id(0);
        let arena = builder.when_full(crate::arena::WhenFull::Evict).create().unwrap();
        arena.put("old", [0; 12_000]).unwrap();
        let free = arena.stats().unwrap().free_bytes();
        let mut blocks = Vec::from_iter((0..free / 4096).map(|_| filled(&arena, 4096)));
        blocks.pop();
        arena.reclaim().unwrap();
        let other = Arena::from_fd(&arena).unwrap();
        drop(filled(&other, 4096));
        arena.member().segment.header().census.before_eviction.begin(2_000_000_000);
        arena.put("new", [0; 12_288]).unwrap();
    });
}
