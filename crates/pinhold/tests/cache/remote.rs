//! Remote access: only on request, exact to the byte, and revoked for certain.

use std::collections::HashMap;
use std::io;

use pinhold::registrar::Both;
use pinhold::{Access, Cache, Domain, ErrorKind, Hold, Pool, Registrar};
use pinhold_loopback::VerbsLoopback;
use pinhold_testkit::{Call, Fake, assert_says};

use crate::support::{Pages, Rig, eventually, fake_cache, fake_cache_of, key_id};

fn grant<R: Registrar>(cache: &Cache<R>, bytes: &[u8], access: Access) -> Hold<R> {
    // SAFETY: each test revokes or flushes before it unmaps, and lets no peer write meanwhile.
    unsafe { cache.get_raw(bytes.as_ptr(), bytes.len(), access) }.unwrap()
}

#[test]
fn a_remote_region_is_exact_and_serves_only_the_same_request() {
    let (memory, (_, cache)) = (Pages::tracked(4), fake_cache());
    let local = key_id(&cache, &memory);
    let bytes = &memory[100..5000];
    let key = grant(&cache, bytes, Access::REMOTE_READ).key().clone();
    assert_eq!((key.range.start, key.range.len()), (bytes.as_ptr().addr(), 4900));
    assert_eq!(key.access, Access::REMOTE_READ);
    for _ in 0..3 {
        assert_eq!(grant(&cache, bytes, Access::REMOTE_READ).key().id, key.id);
        assert_eq!(key_id(&cache, bytes), local);
    }
    assert_eq!(grant(&cache, &bytes[1..], Access::REMOTE_READ).key().range.len(), 4899);
    let both = Access::REMOTE_READ | Access::REMOTE_WRITE;
    assert_eq!(grant(&cache, bytes, both).access(), both);
    assert_eq!(grant(&cache, bytes, Access::REMOTE_READ).key().id, key.id);
}

/// Each request is made often enough to reach the hot path, which must refuse the others' regions.
#[test]
fn a_repeated_request_never_gets_the_region_of_other_rights_or_another_cache() {
    let (read, write) = (Access::REMOTE_READ, Access::REMOTE_WRITE);
    let all = [read | write, read | Access::RELAXED_ORDERING, write, read, Access::LOCAL_READ];
    for whole_blocks in [false, true] {
        let (memory, fake) = (Pages::tracked(4), Fake::new());
        let domain = fake.domain(1 << 30);
        // SAFETY: the fake has no peers.
        let build =
            |()| unsafe { Cache::builder(&domain).whole_blocks_remote(whole_blocks) }.build();
        let caches = [(); 2].map(build).map(Result::unwrap);
        let mut ids = HashMap::new();
        for _ in 0..3 {
            for (number, cache) in caches.iter().enumerate() {
                for access in all.into_iter().flat_map(|access| [access; 3]) {
                    let hold = grant(cache, &memory[100..5000], access);
                    assert_eq!(hold.access(), access);
                    let id = hold.key().id;
                    assert_eq!(*ids.entry((number, access)).or_insert(id), id);
                }
            }
        }
        assert_eq!(fake.live().len(), 2 * all.len());
    }
}

#[test]
fn a_remote_hit_ends_with_its_memory() {
    let (mut memory, (_, cache)) = (Pages::tracked(1), fake_cache());
    let mut last = None;
    for _ in 0..100 {
        let ids = [(); 3].map(|()| grant(&cache, &memory, Access::REMOTE_READ).key().id);
        assert_eq!(ids, [ids[0]; 3]);
        assert_ne!(last.replace(ids[0]), Some(ids[0]));
        memory.track();
    }
}

#[test]
fn revoking_succeeds_only_once_no_peer_can_reach_the_bytes() {
    // With room for one entry, the remote hold is cached; with the local one held, it is not.
    for hold_local in [false, true] {
        let (memory, (fake, cache)) = (Pages::tracked(2), fake_cache_of(1));
        let _local = hold_local.then(|| cache.get(&memory).unwrap());
        let hold = grant(&cache, &memory[100..200], Access::REMOTE_READ);
        cache.revoke(memory[200..].as_ptr_range()).unwrap();
        for _ in 0..2 {
            let error = cache.revoke(memory[199..].as_ptr_range()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Busy);
            assert_says(&error, "Drop every hold");
        }
        drop(hold);
        cache.revoke(memory.as_ptr_range()).unwrap();
        assert_eq!(fake.live().len(), usize::from(hold_local), "local entries stay");
    }
}

#[test]
fn revoking_fails_for_a_pool_and_after_a_failed_deregistration() {
    let (memory, fake) = (Pages::tracked(1), Fake::new());
    let domain = fake.domain(1 << 30);
    let cache = Cache::builder(&domain).build().unwrap();
    let buffer = Pool::builder(&domain).remote_read().build().unwrap().get(100).unwrap();
    assert_eq!(grant(&cache, &buffer, Access::REMOTE_READ).key().id, buffer.key().id);
    cache.revoke(buffer.as_ptr_range()).unwrap_err();

    drop(grant(&cache, &memory, Access::REMOTE_READ));
    fake.on_call(|call| {
        if let Call::Deregister(_) = call { Err(io::Error::other("stuck")) } else { Ok(()) }
    });
    (0..2).for_each(|_| drop(cache.revoke(memory.as_ptr_range()).unwrap_err()));
}

#[test]
#[ignore = "needs the guest"]
fn guest_a_peer_reaches_exactly_what_was_granted_until_it_is_revoked() {
    let (mut memory, rig) = (Pages::tracked(2), Rig::verbs().unwrap());
    memory.fill(7);
    let mut peer = VerbsLoopback::new(rig.domain.registrar()).unwrap();
    let bytes = &memory[100..5000];
    let local_key = rig.cache.get(bytes).unwrap().key().rkey();
    peer.read_as_peer(bytes.as_ptr(), 10, local_key).unwrap_err();

    let rkey = grant(&rig.cache, bytes, Access::REMOTE_READ).key().rkey();
    assert_eq!(peer.read_as_peer(bytes.as_ptr(), bytes.len(), rkey).unwrap(), bytes);
    peer.read_as_peer(memory[99..].as_ptr(), 2, rkey).unwrap_err();
    peer.read_as_peer(memory[4999..].as_ptr(), 2, rkey).unwrap_err();
    peer.write_as_peer(bytes.as_ptr().cast_mut(), rkey, b"no").unwrap_err();
    assert_eq!(peer.read_as_peer(bytes.as_ptr(), 1, rkey).unwrap(), [7]);
    rig.cache.revoke(memory.as_ptr_range()).unwrap();
    peer.read_as_peer(bytes.as_ptr(), 1, rkey).unwrap_err();
}

#[test]
fn revoking_fails_after_a_registration_that_could_not_be_undone() {
    let (memory, first, second) = (Pages::tracked(1), Fake::new(), Fake::new());
    let stuck = || Err(io::Error::other("stuck"));
    first.on_call(move |call| if let Call::Deregister(_) = call { stuck() } else { Ok(()) });
    second.on_call(move |_| stuck());
    let domain = Domain::builder(Both::new(first.clone(), second).unwrap()).build().unwrap();
    let cache = Cache::builder(&domain).build().unwrap();
    // SAFETY: the fakes have no peers.
    unsafe { cache.get_raw(memory.start, 100, Access::REMOTE_READ) }.map(drop).unwrap_err();
    assert_eq!(first.live().len(), 1);
    cache.revoke(memory.as_ptr_range()).unwrap_err();
}

#[test]
fn thousands_of_lengths_stay_exact_and_end_with_their_memory() {
    let (mut memory, neighbour, (fake, cache)) =
        (Pages::tracked(2), Pages::tracked(1), fake_cache());
    let kept = grant(&cache, &neighbour, Access::REMOTE_READ).key().clone();
    for _ in 0..2 {
        for len in 1..=2000 {
            assert_eq!(grant(&cache, &memory[..len], Access::REMOTE_READ).key().range.len(), len);
        }
    }
    assert_eq!((cache.stats().misses(), cache.stats().hits()), (2001, 2000));
    cache.revoke(memory[1500..].as_ptr_range()).unwrap();
    assert_eq!(fake.live().len(), 1501);
    memory.track();
    eventually("they were deregistered", || fake.live().len() == 1);
    assert!(fake.is_live(&kept));
}
