//! Arenas in a domain.

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use pinhold::registrar::{Limits, Uring};
use pinhold::{Access, Arena, Cache, Domain, ErrorKind, Pool, TrackedRange};
use pinhold_loopback::{Loopback, RingLoopback};
use pinhold_testkit::{Fake, alone, eventually, in_child, skip};

use crate::support::*;

#[test]
fn an_arena_that_fits_is_one_region() {
    let (fake, arena) = (Fake::new(), anonymous(4 * MIB));
    let domain = fake.domain(64 * MIB);
    let attachment = arena.attach(&domain).unwrap();
    let block = arena.alloc(arena.capacity()).unwrap();
    assert!(domain.lookup(block.as_ptr(), block.len(), Access::LOCAL_WRITE).unwrap().is_some());
    assert!(attachment.hold(&block).unwrap().key().covers(&block));
    assert_eq!((fake.registrations(), domain.budget().pinned()), (1, arena.capacity()));
    assert_fails(attachment.hold(&[0; 8]), ErrorKind::InvalidInput, "not in a block");
    drop(attachment);
    assert_eq!(fake.live(), []);
}

#[test]
fn a_larger_arena_stays_within_the_budget_and_every_block_has_one_key() {
    for limits in [Limits::default(), Limits::default().without_overlap().with_max_regions(3)] {
        let (fake, arena, mut random) = (Fake::with_limits(limits), anonymous(64 * MIB), Random(1));
        let domain = fake.domain(4 * MIB);
        let attachment = arena.attach(&domain).unwrap();
        let blocks: Vec<_> =
            std::iter::from_fn(|| arena.alloc(random.size(64, 3 * MIB)).ok()).collect();
        for block in &blocks {
            let bytes = attachment.hold(block).unwrap();
            assert!(bytes.key().covers(block) && fake.is_live(bytes.key()));
            assert!(fake.live().iter().map(|key| key.range.len()).sum::<usize>() <= 4 * MIB);
        }
        // Idle windows make way for others, and held ones do not.
        let held = attachment.hold(&blocks[0][..1]).unwrap();
        let pool = Pool::builder(&domain).class(2 * MIB, 1).build().unwrap();
        pool.get(2 * MIB).unwrap();
        assert!(fake.is_live(held.key()));
    }
}

#[test]
fn a_block_too_long_for_one_region_has_keys_for_its_parts() {
    let (fake, arena) =
        (Fake::with_limits(Limits::default().with_max_region_len(MIB)), anonymous(8 * MIB));
    let attachment = arena.attach(&fake.domain(64 * MIB)).unwrap();
    let block = arena.alloc(3 * MIB).unwrap();
    assert_fails(attachment.hold(&block), ErrorKind::InvalidInput, "in parts");
    for part in block[1..].chunks(MIB) {
        assert!(attachment.hold(part).unwrap().key().covers(part));
    }
}

#[test]
fn a_ring_writes_a_block_and_reads_a_view() {
    let Ok(mut ring) = RingLoopback::new() else { return skip("it needs io_uring") };
    let domain =
        Domain::builder(Uring::new(&ring, 0..16).unwrap()).budget(2 * MIB).build().unwrap();
    let arena = anonymous(16 * MIB);
    let attachment = arena.attach(&domain).unwrap();
    for seed in 0..40 {
        let block = arena.alloc(300_000).unwrap();
        let bytes = attachment.hold(&block).unwrap();
        // SAFETY: the block is ours, and nothing refers to its bytes.
        unsafe { ring.write(bytes.as_ptr(), bytes.key(), &pattern(seed, 300_000)) }.unwrap();
        arena.publish([seed as u8], block).unwrap();
        let view = arena.get([seed as u8]).unwrap().unwrap();
        let bytes = attachment.hold(&view).unwrap();
        assert_filled(&ring.read(bytes.as_ptr(), view.len(), bytes.key()).unwrap(), seed);
    }
}

#[test]
fn a_dead_clients_blocks_wait_for_its_devices() {
    alone(|| {
        for quarantine in [Duration::from_secs(600), Duration::from_millis(200)] {
            let arena = Arena::anonymous().size(MIB).quarantine(quarantine).create().unwrap();
            // The blocks of a client that leaves cleanly are not quarantined.
            drop(Arena::from_fd(&arena).unwrap().attach(&Fake::new().domain(MIB)));
            let mut child = Child::ready(|line| {
                let _kept = (arena.attach(&Fake::new().domain(MIB)), arena.alloc(600 * KIB));
                line.linger();
            });
            let killed = Instant::now();
            child.kill();
            assert_fails(
                arena.alloc(600 * KIB),
                ErrorKind::Exhausted,
                "until its devices are done",
            );
            if quarantine.as_secs() == 0 {
                eventually("the quarantine ended", || arena.alloc(600 * KIB).is_ok());
                assert!(killed.elapsed() >= quarantine);
            }
        }
    });
}

#[test]
fn an_inherited_attachment_refuses() {
    alone(|| {
        let (fake, arena) = (Fake::new(), anonymous(MIB));
        let mut attachment = arena.attach(&fake.domain(4 * MIB)).ok();
        in_child(|| {
            let block = arena.alloc(1).unwrap();
            assert_fails(attachment.take().unwrap().hold(&block), ErrorKind::Forked, "fork");
            assert_eq!(fake.live().len(), 1);
        });
    });
}

/// A real entry of this kind may cover memory that was at this address before the arena was mapped.
#[test]
fn a_caches_entry_for_memory_that_has_ended_is_no_key_for_a_block() {
    alone(|| {
        let (fake, arena) = (Fake::new(), anonymous(16 * MIB));
        let domain = fake.domain(4 * MIB);
        let (attachment, cache) = (arena.attach(&domain).unwrap(), Cache::builder(&domain).build());
        let (cache, mut block) = (cache.unwrap(), arena.alloc(256 * KIB).unwrap());
        // SAFETY: the block outlives the tracked range.
        let tracked = unsafe { TrackedRange::new(NonNull::from(&mut block[0]), 256 * KIB) };
        let cached = cache.get_mut(&mut block).unwrap().key().clone();
        drop(tracked.unwrap());
        assert_ne!(*attachment.hold(&block).unwrap().key(), cached);
    });
}

#[test]
fn a_views_own_address_gets_only_keys_that_cover_it() {
    let (fake, arena) = (Fake::new(), anonymous(MIB));
    let domain = fake.domain(64 * MIB);
    let (attachment, cache) = (arena.attach(&domain).unwrap(), Cache::builder(&domain).build());
    let view = block_of(&arena, 1, 100).freeze().unwrap();
    assert!(domain.lookup(view.as_ptr(), view.len(), Access::LOCAL_READ).unwrap().is_none());
    assert!(cache.unwrap().get(&view).unwrap().key().covers(&view));
    let bytes = attachment.hold(&view).unwrap();
    assert_eq!(arena.offset_of(bytes.as_ptr()), Some(view.offset()));
    assert!(bytes.key().range.contains(&bytes.as_ptr().addr()));
}

#[test]
fn where_overlaps_are_refused_idle_windows_give_way_to_anyone() {
    let (fake, arena) = (Fake::with_limits(Limits::default().without_overlap()), anonymous(MIB));
    let (domain, block) = (fake.domain(64 * MIB), arena.alloc(100).unwrap());
    let first = arena.attach(&domain).unwrap();
    let held = first.hold(&block).unwrap();
    assert_fails(arena.attach(&domain), ErrorKind::Busy, "refuses overlaps");
    drop(held);
    for attachment in [arena.attach(&domain).unwrap(), first] {
        assert!(fake.is_live(attachment.hold(&block).unwrap().key()));
    }
}

#[test]
fn the_domain_locates_a_view_at_the_address_that_a_device_can_read() {
    let Ok(mut ring) = RingLoopback::new() else { return skip("no io_uring") };
    let domain = Domain::builder(Uring::new(&ring, 0..8).unwrap()).budget(4 * MIB).build().unwrap();
    let arena = anonymous(MIB);
    let view = block_of(&arena, 7, 5000).freeze().unwrap();
    let locate = |access| domain.locate(view[1..].as_ptr(), 4999, access).unwrap();
    let attachments = [(); 2].map(|()| arena.attach(&domain).unwrap());
    for attachment in attachments {
        let segments = domain.segments(view[1..].as_ptr(), 4999, Access::LOCAL_READ).unwrap();
        for found in segments.map(Result::unwrap).chain([locate(Access::LOCAL_READ).unwrap()]) {
            assert_eq!(ring.read(found.as_ptr(), found.len(), found.key()).unwrap(), view[1..]);
        }
        assert!(locate(Access::LOCAL_WRITE).is_none(), "a view is read-only");
        drop(attachment);
    }
    assert!(locate(Access::LOCAL_READ).is_none());
}
