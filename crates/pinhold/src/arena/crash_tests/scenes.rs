//! One scene for each protocol. A forked victim inherits the survivor's views, so it has hazards.

use std::mem::forget;
use std::time::Duration;

use super::{Fuse, Stage, assert_whole, at_every_write, contents, filled, is_killed};
use crate::arena::format::PAGE;
use crate::arena::shared::Patience;
use crate::arena::{Arena, WhenFull};
use crate::{ErrorKind, Handle};

fn plain() -> (Stage, ()) {
    (Stage::new(|builder| builder), ())
}

/// Unclaimed exports can be taken back at once.
fn impatient() -> (Stage, ()) {
    (Stage::new(|builder| builder.claim_timeout(Duration::ZERO)), ())
}

fn evicting_stage() -> Stage {
    Stage::new(|builder| builder.when_full(WhenFull::Evict))
}

fn from_the_start(work: impl Fn(&Arena)) -> impl Fn(&Arena, &(), Fuse) {
    move |arena, (), fuse| {
        fuse.light();
        work(arena);
    }
}

fn nothing_more(_: &Arena, (): ()) {}

#[test]
fn joining_and_leaving() {
    let work = |arena: &Arena| {
        let client = Arena::from_fd(arena).unwrap();
        drop((client.alloc(64), client.get("read")));
    };
    at_every_write(plain, from_the_start(work), nothing_more);
}

#[test]
fn splitting_and_merging() {
    let work = |arena: &Arena| {
        let [left, middle, right] = [70_000; 3].map(|len| filled(arena, len));
        let aligned = arena.request(8192).align(32 << 10).alloc().unwrap();
        drop((left, right, middle, aligned));
    };
    at_every_write(plain, from_the_start(work), nothing_more);
}

#[test]
fn slabs_and_shelves() {
    let work = |arena: &Arena| {
        // A new slab, filled and emptied, and a slot beside the survivor's.
        drop([14_000; 3].map(|len| filled(arena, len)));
        drop([filled(arena, 100), filled(arena, PAGE)]);
        drop([filled(arena, 100), filled(arena, PAGE)]);
    };
    at_every_write(plain, from_the_start(work), nothing_more);
}

#[test]
fn a_block_over_three_sub_pools() {
    let work = |arena: &Arena| drop(filled(arena, 800_000));
    at_every_write(plain, from_the_start(work), nothing_more);
}

#[test]
fn exporting_and_claiming() {
    let set = || {
        let (stage, ()) = impatient();
        let handles = [90, 30_000].map(|len| filled(&stage.arena, len).export());
        (stage, handles)
    };
    let victim = |arena: &Arena, handles: &[Handle; 2], fuse: Fuse| {
        fuse.light();
        let [small, large] = handles.map(|handle| arena.claim(handle).unwrap());
        let _ = (small.export(), large.export());
    };
    at_every_write(set, victim, |arena, handles| {
        for handle in handles {
            match arena.claim(handle) {
                Ok(block) => assert_whole(&block),
                Err(error) => assert_eq!(error.kind(), ErrorKind::StaleHandle),
            }
        }
    });
}

#[test]
fn freezing_and_viewing() {
    let work = |arena: &Arena| {
        for len in [200, 20_000] {
            let first = filled(arena, len).freeze().unwrap();
            let second = arena.view(first.handle().unwrap()).unwrap();
            drop((first, second));
        }
    };
    at_every_write(plain, from_the_start(work), nothing_more);
}

#[test]
fn seizing_a_living_clients_idle_blocks() {
    let set = || {
        let (stage, ()) = plain();
        drop([100, 700, PAGE].map(|len| filled(&stage.arena, len)));
        (stage, ())
    };
    at_every_write(set, from_the_start(|arena| arena.reclaim().unwrap()), |arena, ()| {
        let blocks = [100, 700, PAGE, 100, 700, PAGE].map(|len| filled(arena, len));
        arena.check().unwrap();
        blocks.iter().for_each(|block| assert_whole(block));
    });
}

#[test]
fn recovering_from_a_client_that_died_with_every_lock() {
    let set = || {
        let (stage, ()) = impatient();
        let arena = &stage.arena;
        is_killed(0, |_| {
            arena.put("gone", contents(5000)).unwrap();
            forget((arena.get("gone"), arena.remove_key("gone"), filled(arena, 500).freeze()));
            forget((filled(arena, 100), filled(arena, 20_000).export(), filled(arena, 400_000)));
            drop(filled(arena, 700));
            let client = arena.member().client().unwrap();
            let census = &client.header().census;
            forget(client.lock(&census.lock, &census.waiters, Patience::Full));
            forget(client.lock_keys(Patience::Full));
            (0..3).for_each(|index| forget(client.heap(index, Patience::Full)));
        });
        (stage, ())
    };
    at_every_write(set, from_the_start(|arena| arena.reclaim().unwrap()), nothing_more);
}

#[test]
fn putting_replacing_and_removing() {
    let work = |arena: &Arena| {
        arena.put("new", contents(10)).unwrap();
        arena.put("read", contents(8192)).unwrap();
        arena.publish("read", filled(arena, 9000)).unwrap();
        assert!(arena.remove_key("new").unwrap() && arena.get("read").unwrap().is_some());
    };
    at_every_write(plain, from_the_start(work), |arena, ()| {
        assert!([300, 8192, 9000].contains(&arena.get("read").unwrap().unwrap().len()));
    });
}

/// Stores keys in a new stage until its index has split once, or would with the next. Also returns
/// how many. The arena must evict, since otherwise its tables split early.
fn crowded(new: impl Fn() -> Stage, split: bool) -> (Stage, u32) {
    let stage = new();
    let (arena, segment) = (&stage.arena, &stage.arena.member().segment);
    let hash = |key: u32| crate::arena::keys::Hash::of(segment, &key.to_le_bytes());
    let slots = |key: u32| hash(key).buckets(segment.root()).into_iter().flatten();
    let stored = (0..).take_while(|&key| slots(key).any(|slot| slot.get() == 0));
    let count = stored.map(|key| arena.put(key.to_le_bytes(), contents(8)).unwrap()).count() as u32;
    // In about one arena in a thousand, the key's buckets would still be full after one split.
    if slots(count).all(|slot| (slot.get() ^ hash(count).tag()) & 1 == 0) {
        return crowded(new, split);
    }
    if split {
        arena.put(count.to_le_bytes(), contents(8)).unwrap();
    }
    (stage, count + u32::from(split))
}

#[test]
fn splitting_the_index() {
    let set = || crowded(evicting_stage, false);
    let victim = |arena: &Arena, count: &u32, fuse: Fuse| {
        // Writes 80 to 500 only fill a page that nobody else sees, so they are passed over.
        Fuse(if fuse.0 < 80 { fuse.0 } else { fuse.0 + 420 }).light();
        arena.put(count.to_le_bytes(), contents(8)).unwrap();
        assert_eq!(arena.member().segment.depth(), 1);
    };
    at_every_write(set, victim, |arena, count| {
        // Lookups take no lock, so these come before any repair.
        (0..count).for_each(|key| assert!(arena.contains(key.to_le_bytes()).unwrap()));
    });
}

#[test]
fn moving_a_table() {
    let set = || crowded(evicting_stage, true);
    let victim = |arena: &Arena, _: &u32, fuse: Fuse| {
        let client = arena.member().client().unwrap();
        let page = client.directory()[1].get();
        let writer = client.lock_keys(Patience::Full).unwrap();
        // As in a split, most writes only fill a page that nobody else sees.
        Fuse(if fuse.0 < 30 { fuse.0 } else { fuse.0 + 480 }).light();
        writer.move_tables(&client.area(&(page..page + 1)).unwrap(), page..page + 1).unwrap();
        assert_ne!(client.directory()[1].get(), page);
    };
    at_every_write(set, victim, |arena, count| {
        (0..count).for_each(|key| assert!(arena.contains(key.to_le_bytes()).unwrap()));
    });
}

#[test]
fn clearing_and_dropping_the_index() {
    let set = || {
        let (stage, count) = crowded(evicting_stage, true);
        (2..count).for_each(|key| assert!(stage.arena.remove_key(key.to_le_bytes()).unwrap()));
        stage.arena.reclaim().unwrap();
        (stage, ())
    };
    at_every_write(set, from_the_start(|arena| arena.clear().unwrap()), nothing_more);
}

#[test]
fn evicting() {
    let set = || {
        let stage = evicting_stage();
        (0..30u8).for_each(|key| stage.arena.put([key], contents(40_000)).unwrap());
        (stage, ())
    };
    let work = |arena: &Arena| {
        let before = arena.member().segment.header().writer.evictions.get();
        arena.put("oldest go", contents(40_000)).unwrap();
        arena.put("a run goes", contents(100_000)).unwrap();
        assert!(arena.member().segment.header().writer.evictions.get() >= before + 2);
    };
    at_every_write(set, from_the_start(work), |arena, ()| assert!(arena.contains("read").unwrap()));
}

#[test]
fn evicting_slots_and_values_whose_keys_are_apart() {
    let set = || {
        let stage = evicting_stage();
        for key in 0..80u8 {
            stage.arena.put([key], contents([32_768, 14_000, 1000][key as usize % 3])).unwrap();
        }
        // Long scans make eviction work ahead.
        let views = Vec::from_iter((0..300).map(|_| stage.arena.get("read").unwrap()));
        drop(views);
        (stage, ())
    };
    let work = |arena: &Arena| {
        let evictions = || arena.member().segment.header().writer.evictions.get();
        for len in [14_000, 32_768] {
            let before = evictions();
            let keys = (0..99u8).take_while(|_| evictions() == before);
            keys.for_each(|key| arena.put([0, key], contents(len)).unwrap());
            assert!(evictions() > before);
        }
    };
    at_every_write(set, from_the_start(work), |arena, ()| assert!(arena.contains("read").unwrap()));
}

#[test]
fn evicting_across_sub_pools() {
    let set = || {
        let stage = evicting_stage();
        (0..3u8).for_each(|key| stage.arena.put([key], contents(61 * PAGE)).unwrap());
        (stage, ())
    };
    let work = |arena: &Arena| arena.put("wide", contents(700_000)).unwrap();
    at_every_write(set, from_the_start(work), nothing_more);
}

/// A stage with a table at the arena's end, and the length from the stage's last block to there.
fn with_table_behind(new: impl Fn() -> Stage) -> (Stage, usize) {
    let (stage, count) = crowded(new, true);
    (2..count).for_each(|key| assert!(stage.arena.remove_key(key.to_le_bytes()).unwrap()));
    stage.arena.reclaim().unwrap();
    let last = stage.blocks.last().map(|block| block.offset() + block.len());
    let len = last.map_or(stage.arena.capacity(), |end| stage.arena.size() - end);
    (stage, len)
}

#[test]
fn evicting_for_a_table_that_is_in_the_way() {
    let new = || {
        let mut stage = evicting_stage();
        stage.arena.put("its page is the table's", contents(4000)).unwrap();
        stage.blocks.push(filled(&stage.arena, PAGE));
        stage
    };
    let set = || with_table_behind(new);
    let victim = |arena: &Arena, len: &usize, fuse: Fuse| {
        // As in a split, most writes only fill a page that nobody else sees.
        Fuse(if fuse.0 < 200 { fuse.0 } else { fuse.0 + 310 }).light();
        forget(arena.alloc(*len).unwrap());
        assert!(!arena.contains("its page is the table's").unwrap());
    };
    at_every_write(set, victim, |arena, _| assert!(arena.contains("read").unwrap()));
}

#[test]
fn evicting_the_whole_index() {
    let set = || {
        with_table_behind(|| Stage { blocks: Vec::new(), views: Vec::new(), ..evicting_stage() })
    };
    let victim = |arena: &Arena, len: &usize, fuse: Fuse| {
        fuse.light();
        forget(arena.alloc(*len).unwrap());
    };
    // A victim that has left nothing behind is buried only on request.
    at_every_write(set, victim, |arena, _| arena.reclaim().unwrap());
}

#[test]
fn forking_with_views() {
    // The victim counts the fork's end after its child exists, so it can die before that child.
    // The orphan is a living client with views, and the space comes back only when it has ended.
    let set = || {
        // SAFETY: the call takes only numbers.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong) }, 0);
        plain()
    };
    at_every_write(set, from_the_start(|_| _ = is_killed(0, |_| {})), |_, ()| {
        // SAFETY: the status may be null.
        while unsafe { libc::wait(std::ptr::null_mut()) } > 0 {}
    });
}

#[test]
fn a_creator_that_is_killed_leaves_no_arena_or_a_whole_one() {
    crate::testkit::alone(|| {
        for writes in 0.. {
            let folder = tempfile::tempdir().unwrap();
            let builder = Arena::builder("raced").folder(folder.path()).size(1 << 20);
            let was_killed = is_killed(writes, |fuse| {
                fuse.light();
                builder.create().unwrap().put("key", "value").unwrap();
            });
            builder.open_or_create().unwrap().check().unwrap();
            builder.remove().unwrap();
            assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
            if !was_killed {
                break;
            }
        }
    });
}
