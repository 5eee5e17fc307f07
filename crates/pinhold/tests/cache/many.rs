//! Scatter lists, requests that may not register, and what a hold says about itself.

use std::{io, ptr};

use pinhold::{Access, Cache, ErrorKind, Uncached};
use pinhold_testkit::{
    Call, Fake, alone, assert_fails, assert_says, in_child, refuse_system_calls,
};

use crate::support::{
    PRIVATE, Pages, Rig, can_watch, fake_cache, fake_cache_of, fill_fresh, key_id, map, page,
};

#[test]
fn each_part_gets_the_key_that_a_single_request_gets() {
    let ((fake, cache), mut data) = (fake_cache(), vec![0u8; 100_000]);
    let other = vec![0u8; 5000];
    let parts = [&data[..], &other, &[], &data[70_000..]];
    let sources = cache.get_many(&parts).unwrap();
    for (source, part) in sources.iter().zip(parts) {
        assert_eq!((source.key(), source.len()), (cache.get(part).unwrap().key(), part.len()));
    }
    assert_eq!((sources.len(), fake.registrations()), (4, 3));
    assert!(cache.get_many(&[]).unwrap().is_empty());
    drop(sources);
    let sinks = cache.get_many_mut(data.chunks_mut(60_000)).unwrap();
    assert!(sinks.iter().all(|it| it.key().covers(it) && it.key().access == Access::LOCAL_WRITE));
    assert_eq!(Vec::from_iter(sinks.iter().map(|sink| sink.len())), [60_000, 40_000]);
}

#[test]
fn a_part_that_fails_lets_the_others_go() {
    let ((fake, cache), memory) = (fake_cache(), Pages::tracked(2));
    key_id(&cache, memory.page(0));
    fake.on_call(|call| match call {
        Call::Register(_) => Err(io::Error::other("the device is gone")),
        _ => Ok(()),
    });
    assert_says(&cache.get_many(&[memory.page(0), memory.page(1)]).unwrap_err(), "is gone");
    let ranges = [(memory.as_ptr(), usize::MAX), (ptr::null(), 1), (memory.as_ptr(), 1)];
    // SAFETY: the bad ranges are refused before any memory is touched.
    let holds = unsafe { cache.get_many_raw(ranges, Access::LOCAL_READ) };
    let kinds = Vec::from_iter(holds.map(|hold| hold.err().map(|error| error.kind())));
    assert_eq!(kinds, [Some(ErrorKind::InvalidInput), Some(ErrorKind::InvalidInput), None]);
    cache.flush().unwrap();
    assert_eq!(fake.live(), []);
}

#[test]
fn watched_parts_share_one_probe() {
    type Form = fn(&Cache<Fake>, Vec<&mut [u8]>) -> usize;
    let forms: [Form; 3] = [
        |cache, parts| cache.get_many(&Vec::from_iter(parts.iter().map(|it| &**it))).unwrap().len(),
        |cache, parts| cache.get_many_mut(parts).unwrap().len(),
        |cache, parts| {
            let ranges = parts.iter().map(|part| (part.as_ptr(), part.len()));
            // SAFETY: the parts are borrowed throughout.
            unsafe { cache.get_many_raw(ranges, Access::LOCAL_WRITE) }.flatten().count()
        },
    ];
    let check = |form: Form| {
        let ((fake, cache), mut watched) = (fake_cache(), Pages::untracked(64));
        form(&cache, watched.chunks_mut(page()).collect());
        // The second part misses, and from then on this process can make no probe.
        let (mut tracked, mut parts) =
            (Pages::tracked(1), Vec::from_iter(watched.chunks_mut(page())));
        parts.insert(1, &mut tracked);
        fake.on_call(|_| {
            refuse_system_calls(&[libc::SYS_ioctl]);
            Ok(())
        });
        assert_eq!(form(&cache, parts), 65);
        assert_eq!((cache.stats().watched_hits(), cache.stats().uncached()), (64, 0));
        let next = cache.get(watched.page(0)).unwrap();
        assert!(next.hold().uncached().is_some(), "the next call probes again");
    };
    alone(|| {
        if can_watch() {
            forms.into_iter().for_each(|form| in_child(|| check(form)));
        }
    });
}

#[test]
fn no_part_is_stale_after_its_pages_were_replaced() {
    let Some(mut rig) = Rig::ring().filter(|_| can_watch()) else { return };
    let mut memory = Pages::untracked(8);
    for replaced in 0..8 {
        drop(rig.cache.get_many_mut(memory.chunks_mut(page())).unwrap());
        let flags = PRIVATE | libc::MAP_FIXED;
        // SAFETY: the page is ours, and nothing refers to it.
        unsafe { map(memory.start.add(replaced * page()), page(), flags, -1) };
        fill_fresh(&mut memory);
        for source in rig.cache.get_many(&Vec::from_iter(memory.chunks(page()))).unwrap() {
            assert!(rig.device.read(source.as_ptr(), page(), source.key()).unwrap() == *source);
        }
    }
}

#[test]
fn a_try_serves_every_kind_of_hit_and_never_registers() {
    alone(|| {
        let (fake, cache) = fake_cache();
        let watched = can_watch().then(|| Pages::untracked(2));
        let mut kinds = Vec::from_iter([Pages::tracked(2)].into_iter().chain(watched));
        for memory in &mut kinds {
            let before = fake.registrations();
            assert_fails(cache.try_get(memory), ErrorKind::WouldBlock, "Use `get`");
            let id = key_id(&cache, memory);
            let twice = [(); 2].map(|()| cache.try_get(memory.page(1)).unwrap());
            assert_eq!(twice.map(|source| source.key().id), [id; 2]);
            assert_fails(cache.try_get_mut(memory), ErrorKind::WouldBlock, "Use `get`");
            let (start, remote) = (memory.start, Access::REMOTE_READ);
            // SAFETY: the pages outlive the holds, and the fake has no peers.
            unsafe {
                assert_fails(cache.try_get_raw(start, 9, remote), ErrorKind::WouldBlock, "`get`");
                let id = cache.get_raw(start, 9, remote).unwrap().key().id;
                assert_eq!(cache.try_get_raw(start, 9, remote).unwrap().key().id, id);
                let wraps = cache.try_get_raw(start, usize::MAX, remote);
                assert_fails(wraps, ErrorKind::InvalidInput, "address space");
            }
            assert_eq!(fake.registrations(), before + 2);
        }
        kinds[0].track();
        assert_fails(cache.try_get(&kinds[0]), ErrorKind::WouldBlock, "Use `get`");
    });
}

#[test]
fn a_hold_says_what_it_costs_and_why_it_is_uncached() {
    alone(|| {
        let ((fake, cache), memory) = (fake_cache_of(1), Pages::tracked(4));
        let cached = cache.get(&memory[1..][..page()]).unwrap();
        assert_eq!((cached.hold().uncached(), cached.hold().cost()), (None, 2 * page()));
        let no_room = cache.get(memory.page(3)).unwrap().hold().uncached();
        assert_eq!(no_room, Some(Uncached::Full));
        assert_eq!(cache.stats().advice(), Some(Uncached::Full.advice()));
        drop(cached);

        let (inner, range) = (cache.clone(), memory.start.addr()..memory.start.addr() + 1);
        cache.flush().unwrap();
        fake.on_call(move |_| {
            let range = ptr::without_provenance(range.start)..ptr::without_provenance(range.end);
            inner.invalidate(range).map_err(io::Error::other)
        });
        let spoiled = cache.get(memory.page(0)).unwrap();
        fake.on_call(|_| Ok(()));
        assert_eq!(spoiled.hold().uncached(), Some(Uncached::Full));
        if can_watch() {
            let shared = Pages::with(1, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1);
            assert_eq!(cache.get(&shared).unwrap().hold().uncached(), Some(Uncached::NotPrivate));
        }
    });
}
