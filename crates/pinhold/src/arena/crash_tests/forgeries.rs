//! A user's bytes that look like a record, where that record has just been.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::{FUSE, Fuse, Stage, at_every_write, filled, is_killed, is_signalled};
use crate::arena::format::{BlockState, Kind};
use crate::arena::shared::Patience;
use crate::arena::{Arena, Block};
use crate::{ErrorKind, Handle};

/// A length too great for this arena's shelves, so that dropping the block ends its slab.
const IN_A_SLAB: usize = 4600;

fn arena() -> Arena {
    Arena::anonymous().size(1 << 20).nodes([0]).sub_pools_per_node(1).create().unwrap()
}

/// Takes all free pages, and fills them with records in `state`.
fn forge(arena: &Arena, state: BlockState) -> Vec<Block> {
    let hasty = Arena::anonymous().lock_timeout(Default::default()).open_fd(arena).unwrap();
    let mut blocks: Vec<_> = std::iter::from_fn(|| hasty.alloc(4096).ok()).collect();
    for record in blocks.iter_mut().flat_map(|block| block.as_chunks_mut::<16>().0) {
        record[..8].copy_from_slice(&state.0.to_ne_bytes());
        record[8..].copy_from_slice(&IN_A_SLAB.to_ne_bytes());
    }
    blocks
}

#[track_caller]
fn assert_untouched(blocks: &[Block], state: BlockState) {
    let mut records = blocks.iter().flat_map(|block| block.as_chunks::<16>().0);
    assert!(records.all(|record| record[..8] == state.0.to_ne_bytes()), "a user's bytes changed");
}

/// The claimer is stopped before each of its writes. Meanwhile a rival takes the block and frees
/// it, and its slab becomes forged records.
fn a_stopped_claim_meets_forgeries(finds_the_lock_taken: bool) {
    crate::testkit::alone(|| {
        let mut rounds_with_forgeries = 0;
        for writes in 0.. {
            let arena = arena();
            let handle = filled(&arena, IN_A_SLAB).export();
            let state = Kind::Exported.with(handle.ticket().0);
            let outcome = &mut Arena::anonymous().size(1 << 20).create().unwrap();
            let client = arena.member().client().unwrap();
            let locked = Cell::new(finds_the_lock_taken.then(|| client.heap(0, Patience::Full)));
            let claim = |fuse: Fuse| {
                arena.member().with_thread(|_, _| Ok(())).unwrap();
                fuse.light();
                let claimed = arena.claim(handle);
                FUSE.store(0, Relaxed);
                match claimed {
                    Ok(block) => outcome.put("won", &block[..]).unwrap(),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::StaleHandle),
                }
            };
            let (mut rival_won, mut forged) = (false, Vec::new());
            let was_stopped = is_signalled(libc::SIGSTOP, writes, claim, || {
                drop(locked.take());
                rival_won = arena.claim(handle).is_ok();
                forged = forge(&arena, state);
            });
            drop(locked);
            assert_ne!(outcome.contains("won").unwrap(), rival_won, "after {writes} writes");
            assert_untouched(&forged, state);
            rounds_with_forgeries += usize::from(rival_won && !forged.is_empty());
            drop(forged);
            arena.check().unwrap();
            arena.alloc(arena.capacity()).unwrap();
            if !was_stopped {
                break;
            }
        }
        assert!(rounds_with_forgeries > 0);
    });
}

#[test]
fn a_handle_is_claimed_once_whatever_lies_where_its_record_was() {
    a_stopped_claim_meets_forgeries(false);
}

#[test]
fn the_same_holds_for_a_claim_that_goes_round_a_stopped_client() {
    a_stopped_claim_meets_forgeries(true);
}

#[test]
fn ending_a_slab_that_a_claim_protects() {
    let set = || {
        let stage = Stage::new(|builder| builder);
        let handle = filled(&stage.arena, IN_A_SLAB).export();
        (stage, handle)
    };
    let work = |arena: &Arena, &handle: &Handle, fuse: Fuse| {
        let (other, block) = (Arena::from_fd(arena).unwrap(), arena.claim(handle).unwrap());
        let sub_pool = arena.geometry().sub_pool_at(handle.offset());
        let locked = other.member().client().unwrap().heap(sub_pool, Patience::Full).unwrap();
        let guarded = arena.member().with_thread(|client, thread| {
            let hazard = |line| thread.protect(client, line).inspect(|_| fuse.light());
            client.with_true_spot(handle.offset(), hazard, |spot| {
                drop((locked, block));
                let page = &client.pages()[spot.unwrap().slab.unwrap() as usize];
                Ok(page.record.state().kind())
            })
        });
        assert_eq!(guarded.unwrap(), Kind::Frozen);
    };
    at_every_write(set, work, |_, _| {});
}

/// A killed writer has freed a removed value, but not its key. The next writer finds the value's
/// sub-pool busy, is stopped before each write, and a slab that is there becomes forged records.
#[test]
fn a_value_that_was_freed_already_is_not_freed_from_a_users_bytes() {
    crate::testkit::alone(|| {
        for writes in 0.. {
            let arena = arena();
            arena.put("stays", "so that the index is not empty").unwrap();
            arena.put("key", [7; 4608]).unwrap();
            let view = arena.get("key").unwrap().unwrap();
            let (offset, client) = (view.offset(), arena.member().client().unwrap());
            let (record, state) =
                client.spot(offset).map(|it| (it.record, it.record.state())).unwrap();
            drop((arena.remove_key("key"), view));
            is_killed(0, |_| {
                let client = arena.member().client().unwrap();
                std::mem::forget(client.lock_keys(Patience::Full).unwrap());
                assert!(client.free(offset, state).unwrap());
            });
            drop(client.lock_keys(Patience::Full).unwrap());
            let next = filled(&arena, 4608);
            assert!(std::ptr::eq(client.spot(next.offset()).unwrap().record, record));
            let locked = Cell::new(Some((client.heap(0, Patience::Full), next)));
            let collect = |fuse: Fuse| {
                let writer = arena.member().client().unwrap().lock_keys(Patience::Full).unwrap();
                fuse.light();
                writer.collect_garbage().unwrap();
            };
            let mut forged = Vec::new();
            let was_stopped = is_signalled(libc::SIGSTOP, writes, collect, || {
                drop(locked.take());
                forged = forge(&arena, state);
            });
            assert_untouched(&forged, state);
            drop((locked, forged));
            arena.clear().unwrap();
            arena.alloc(arena.capacity()).unwrap();
            if !was_stopped {
                break;
            }
        }
    });
}
