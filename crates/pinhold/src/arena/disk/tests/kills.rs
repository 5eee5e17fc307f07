//! A real process is killed or stopped before each write to the annex, the catalog and the files.

use std::time::Duration;

use super::super::open::tier_under;
use super::{Contents, assert_lasts, contents, new_folder, on, put};
use crate::ErrorKind::TimedOut;
use crate::arena::crash_tests::{Fuse, is_killed, is_signalled};
use crate::arena::shared::Patience;
use crate::arena::shared::at_unlock::unchecked;
use crate::arena::{Arena, WhenFull};

/// Kills `victim` before each of its writes, and then a client that repairs. Each key must have what
/// it had before the victim, or what it has after a victim that lives.
fn at_every_write(when_full: WhenFull, set: impl Fn(&Arena), victim: impl Fn(&Arena)) {
    let stage = || {
        let folder = new_folder();
        let arena = on(folder.path(), when_full).create().unwrap();
        set(&arena);
        (folder, arena)
    };
    let run = || {
        let (_folder, arena) = stage();
        let before = contents(&arena);
        let (_folder, arena) = stage();
        victim(&arena);
        let after = contents(&arena);
        for writes in 0.. {
            let (folder, arena) = stage();
            let in_child = |work: &dyn Fn(), fuse: Fuse| {
                // The first call of a thread takes a lane, whose writes other tests cover.
                arena.member().with_thread(|_, _| Ok(())).unwrap();
                fuse.light();
                work();
            };
            let was_killed = is_killed(writes, |fuse| in_child(&|| victim(&arena), fuse));
            // Readers come before any repair, and must leave nothing stale in memory.
            before.keys().for_each(|&key| drop(arena.get([key]).unwrap()));
            is_killed(writes % 23, |fuse| in_child(&|| arena.flush().unwrap(), fuse));
            arena.flush().unwrap();
            assert_between(&contents(&arena), &before, &after, writes);
            // What the victim has left must not hinder the same work, and no table may leak.
            victim(&arena);
            assert_lasts_without_leak(arena, folder.path());
            if !was_killed {
                println!("{writes} writes");
                return assert!(writes > 10);
            }
        }
    };
    crate::testkit::alone(|| unchecked(run));
}

#[track_caller]
fn assert_between(found: &Contents, before: &Contents, after: &Contents, writes: u64) {
    for key in 0..=u8::MAX {
        let [found, before, after] = [found, before, after].map(|it| it.get(&key));
        assert!(found == before || found == after, "{key} is {found:?} after {writes} writes");
    }
}

fn assert_lasts_without_leak(arena: Arena, folder: &std::path::Path) {
    let memory = without_disk(&arena);
    memory.clear().unwrap();
    assert_eq!(memory.stats().unwrap().keyed_bytes(), arena.disk_stats().unwrap().catalog_bytes());
    drop(memory);
    assert_lasts(arena, folder);
}

fn without_disk(arena: &Arena) -> Arena {
    let mut memory = arena.clone();
    memory.disk = None;
    memory
}

/// Puts keys with values of `len` bytes.
fn fill(arena: &Arena, keys: std::ops::Range<u8>, version: u8, len: usize) {
    keys.for_each(|key| put(arena, key, version, len).unwrap());
}

#[test]
fn adding_replacing_and_removing() {
    at_every_write(
        WhenFull::Refuse,
        |arena| fill(arena, 0..4, 1, 100),
        |arena| {
            put(arena, 9, 1, 100).unwrap();
            put(arena, 0, 2, 2000).unwrap();
            arena.remove_key([1]).unwrap();
        },
    );
}

#[test]
fn starting_a_segment_and_flushing() {
    at_every_write(
        WhenFull::Refuse,
        |arena| fill(arena, 0..4, 1, 16_000),
        |arena| put(arena, 0, 2, 2000).and_then(|()| arena.flush()).unwrap(),
    );
}

#[test]
fn reading_into_memory() {
    let set = |arena: &Arena| {
        fill(arena, 0..4, 1, 2000);
        without_disk(arena).clear().unwrap();
    };
    at_every_write(WhenFull::Refuse, set, |arena| drop(arena.get([1]).unwrap()));
}

#[test]
fn splitting_a_table() {
    let split = |arena: &Arena| {
        let tier = tier_under(without_disk(arena)).unwrap();
        let log = tier.lock_log(Patience::Full).unwrap();
        if log.state.tables.get() == 1 {
            log.add_table(Some((0, 0))).unwrap();
        }
    };
    at_every_write(WhenFull::Refuse, |arena| fill(arena, 0..16, 1, 10), split);
}

#[test]
fn compacting() {
    // The second segment has live and dead values, which both kill values of the first.
    let set = |arena: &Arena| {
        fill(arena, 0..3, 1, 100);
        put(arena, 3, 1, 64_000).unwrap();
        put(arena, 0, 2, 2000).unwrap();
        put(arena, 1, 2, 8000).unwrap();
        put(arena, 1, 3, 100).unwrap();
        arena.remove_key([2]).unwrap();
    };
    at_every_write(WhenFull::Refuse, set, |arena| arena.compact().unwrap());
}

#[test]
fn evicting() {
    let evict = |arena: &Arena| {
        let tier = tier_under(without_disk(arena)).unwrap();
        if arena.contains([1]).unwrap() {
            assert!(tier.keeper(Patience::Full).unwrap().evict(Some(&[0])).unwrap());
        }
    };
    at_every_write(WhenFull::Evict, |arena| fill(arena, 0..4, 1, 20_000), evict);
}

#[test]
fn creating_an_arena_on_a_folder_that_was_not_flushed() {
    crate::testkit::alone(|| {
        for writes in 0u32.. {
            let folder = new_folder();
            let builder = on(folder.path(), WhenFull::Refuse);
            let arena = builder.create().unwrap();
            fill(&arena, 0..4, 1, 20_000);
            fill(&arena, 1..3, 2, 100);
            let before = contents(&arena);
            drop(arena);
            let create = |_| {
                let mut left = writes;
                super::super::files::watch::WATCHER.set(Some(Box::new(move |_| {
                    // SAFETY: the call takes no pointers.
                    left = left
                        .checked_sub(1)
                        .unwrap_or_else(|| unsafe { libc::raise(libc::SIGKILL) as _ });
                    Ok(())
                })));
                builder.create().unwrap();
            };
            let was_killed = is_killed(0, create);
            let arena = builder.create().unwrap();
            assert_eq!(contents(&arena), before);
            assert_lasts(arena, folder.path());
            if !was_killed {
                return assert!(writes > 10);
            }
        }
    });
}

#[test]
fn a_stopped_client_holds_up_no_reader_while_memory_has_room() {
    let run = || {
        for writes in 0.. {
            let folder = new_folder();
            // A read needs a block, and so a sub-pool that the victim has not locked.
            let arena = on(folder.path(), WhenFull::Refuse).sub_pools_per_node(3).create().unwrap();
            let hasty = Arena::anonymous().lock_timeout(Duration::ZERO).open_fd(&arena).unwrap();
            fill(&arena, 0..4, 1, 3000);
            without_disk(&arena).clear().unwrap();
            let victim = |fuse: Fuse| {
                arena.member().with_thread(|_, _| Ok(())).unwrap();
                fuse.light();
                assert_eq!(arena.get([0]).unwrap().unwrap().len(), 3000);
                put(&arena, 1, 2, 100).and_then(|()| arena.flush()).unwrap();
            };
            let mut is_replaced = false;
            let others = || {
                let views = arena.get_many([[1], [2]]).unwrap();
                assert!(views.iter().all(Option::is_some) && arena.contains([3]).unwrap());
                let outcome = put(&hasty, 0, 2, 3000);
                is_replaced = outcome.is_ok();
                for outcome in [outcome, hasty.flush()] {
                    assert!(outcome.err().is_none_or(|error| error.kind() == TimedOut));
                }
            };
            let was_stopped = is_signalled(libc::SIGSTOP, writes, victim, others);
            // The victim went on with the old value of 0, and the reader had the old value of 1.
            let found = contents(&arena);
            assert_eq!([found[&0].0, found[&1].0], [1 + u8::from(is_replaced), 2]);
            drop(hasty);
            assert_lasts(arena, folder.path());
            if !was_stopped {
                return assert!(writes > 50);
            }
        }
    };
    crate::testkit::alone(|| unchecked(run));
}
