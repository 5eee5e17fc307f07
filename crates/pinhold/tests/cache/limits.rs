//! Limits, eviction, and sharing a budget.

use std::collections::VecDeque;
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{io, thread};

use pinhold::registrar::Limits;
use pinhold::{Access, Cache, ErrorKind, Pool};
use pinhold_testkit::{Call, Fake, Random, alone};

use crate::support::{Pages, eventually, fake_cache, fake_cache_of, key_id, page};

#[test]
fn the_least_recently_used_idle_entry_goes_first() {
    let ((fake, cache), memory) = (fake_cache_of(3), Pages::tracked(5));
    let held = cache.get(memory.page(0)).unwrap();
    let ids = [1, 2, 1].map(|number| key_id(&cache, memory.page(number)));
    key_id(&cache, memory.page(3));
    assert_eq!(
        (key_id(&cache, memory.page(0)), key_id(&cache, memory.page(1))),
        (held.key().id, ids[0])
    );
    assert_eq!((fake.live().len(), cache.stats().evictions()), (3, 1));
    assert_ne!(key_id(&cache, memory.page(2)), ids[1]);
}

#[test]
fn the_limit_on_bytes_holds() {
    let (fake, memory) = (Fake::new(), Pages::tracked(40));
    let cache = Cache::builder(&fake.domain(1 << 30)).max_bytes(10 * page()).build().unwrap();
    for first in (0..36).step_by(3) {
        key_id(&cache, memory.pages(first..first + 3));
        assert!(fake.live().iter().map(|key| key.range.len()).sum::<usize>() <= 10 * page());
    }
    key_id(&cache, memory.pages(0..11));
    let stats = cache.stats();
    assert_eq!(
        (stats.uncached_full(), stats.pinned_bytes()),
        (1, 9 * page()),
        "too large evicts nothing"
    );
}

#[test]
fn a_cache_full_of_held_regions_serves_uncached() {
    let ((fake, cache), memory) = (fake_cache_of(2), Pages::tracked(3));
    key_id(&cache, memory.page(1));
    let held = [0, 1].map(|number| cache.get(memory.page(number)).unwrap());
    let extra = cache.get(memory.page(2)).unwrap();
    assert_eq!((fake.live().len(), cache.stats().uncached_full()), (3, 1));
    assert!(cache.stats().advice().unwrap().contains("Raise its limits"));
    drop(extra);
    assert_eq!((fake.live().len(), cache.stats().evictions()), (2, 0));
    drop(held);
    key_id(&cache, memory.page(2));
    assert_eq!((cache.stats().uncached(), cache.stats().evictions()), (1, 1));
}

#[test]
fn invalidate_and_flush_deregister_at_once() {
    let ((fake, cache), memory) = (fake_cache(), Pages::tracked(4));
    let ids = [0, 1, 2, 3].map(|number| key_id(&cache, memory.page(number)));
    cache.invalidate(memory[2 * page() - 1..=2 * page()].as_ptr_range()).unwrap();
    cache.invalidate(memory[10..10].as_ptr_range()).unwrap();
    let mut live: Vec<_> = fake.live().iter().map(|key| key.id).collect();
    live.sort();
    assert_eq!((live, cache.stats().invalidations()), (vec![ids[0], ids[3]], 2));
    cache.flush().unwrap();
    assert_eq!(
        (fake.live().len(), cache.stats().regions(), cache.stats().pinned_bytes()),
        (0, 0, 0)
    );
}

#[test]
fn every_kind_of_refusal_evicts_and_retries() {
    let refusing = Fake::new();
    let seen = refusing.clone();
    refusing.on_call(move |call| match call {
        Call::Register(_) if seen.live().len() == 4 => {
            Err(io::Error::from_raw_os_error(libc::ENOMEM))
        }
        _ => Ok(()),
    });
    let few_slots = Fake::with_limits(Limits::default().with_max_regions(4));
    for (fake, budget) in [(Fake::new(), 4 * page()), (few_slots, 1 << 30), (refusing, 1 << 30)] {
        let (cache, memory) =
            (Cache::builder(&fake.domain(budget)).build().unwrap(), Pages::tracked(20));
        (0..20).for_each(|number| drop(cache.get(memory.page(number)).unwrap()));
        assert_eq!((cache.stats().evictions(), fake.live().len()), (16, 4));
        let _held: Vec<_> = (0..4).map(|number| cache.get(memory.page(number)).unwrap()).collect();
        assert_eq!(cache.get(memory.page(9)).unwrap_err().kind(), ErrorKind::Exhausted);
    }
}

#[test]
fn a_cache_and_a_pool_give_way_to_each_other() {
    let (fake, memory) = (Fake::new(), Pages::tracked(64));
    let domain = fake.domain(memory.len());
    let (pool, cache) =
        (Pool::builder(&domain).build().unwrap(), Cache::builder(&domain).build().unwrap());
    key_id(&cache, &memory);
    drop(pool.get(memory.len()).unwrap());
    assert_eq!(cache.stats().regions(), 0);
    key_id(&cache, &memory);
    assert_eq!(pool.stats().pinned_bytes(), 0);
}

#[test]
fn letting_go_of_an_entry_wakes_a_waiting_pool() {
    let (fake, memory) = (Fake::new(), Pages::tracked(64));
    let domain = fake.domain(memory.len());
    let (pool, cache) =
        (Pool::builder(&domain).build().unwrap(), Cache::builder(&domain).build().unwrap());
    key_id(&cache, &memory);
    let held = cache.get(&memory).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.get_timeout(page(), Duration::from_secs(60)));
        eventually("the pool asked for the entry", || cache.stats().regions() == 0);
        assert!(fake.is_live(held.key()) && !waiter.is_finished());
        drop(held);
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn the_hit_rate_on_a_skewed_trace_is_that_of_exact_lru() {
    let (buffers, capacity, requests) = (2000, 256, 40_000);
    let ((_, cache), memory) = (fake_cache_of(capacity), Pages::tracked(buffers));
    let (mut lru, mut lru_hits, mut random) = (VecDeque::new(), 0, Random(1));
    for _ in 0..requests {
        // Log-uniform ranks, which is Zipf's law with an exponent of 1.
        let number = random.size(1, buffers);
        key_id(&cache, memory.page(number));
        lru_hits +=
            lru.iter().position(|&n| n == number).and_then(|at| lru.remove(at)).iter().count();
        lru.push_front(number);
        lru.truncate(capacity);
    }
    let points = (cache.stats().hits() as f64 - lru_hits as f64) * 100.0 / requests as f64;
    assert!(points.abs() <= 2.0, "{points} points from exact LRU");
}

#[test]
fn a_million_regions_work() {
    let count = 1_000_000;
    let ((fake, cache), memory) = (fake_cache(), Pages::tracked(count));
    for number in (0..count).chain((0..count).step_by(100)) {
        assert_eq!(key_id(&cache, memory.page(number)), number as u64 + 1);
    }
    assert_eq!((cache.stats().regions(), cache.stats().hits()), (count, 10_000));
    cache.flush().unwrap();
    assert!(fake.live().is_empty());
}

#[test]
fn a_request_that_cannot_fit_beside_the_held_entries_evicts_nothing() {
    let (memory, fake) = (Pages::tracked(16), Fake::new());
    let cache = Cache::builder(&fake.domain(1 << 30)).max_bytes(8 * page()).build().unwrap();
    let _held = cache.get(memory.pages(0..4)).unwrap();
    (4..8).for_each(|number| drop(cache.get(memory.page(number)).unwrap()));
    key_id(&cache, memory.pages(10..15));
    let stats = cache.stats();
    assert_eq!((stats.uncached_full(), stats.evictions()), (1, 0));
}

#[test]
fn an_entry_that_leaves_while_held_does_not_count_as_room() {
    alone(|| {
        // All 16 reapers are held up in other caches, so that the request below does the sweeping.
        let (others, meeting) = ([(); 16].map(|()| fake_cache()), Arc::new(Barrier::new(17)));
        let freed = Pages::tracked(1);
        for (slow, other) in &others {
            let for_hook = meeting.clone();
            key_id(other, &freed);
            slow.on_call(move |_| {
                for_hook.wait();
                for_hook.wait();
                Ok(())
            });
        }
        drop(freed);
        meeting.wait();

        let domain = Fake::new().domain(4 * page());
        let cache = Cache::builder(&domain).build().unwrap();
        let (mut ended, idle) = (Pages::tracked(2), Pages::tracked(2));
        // SAFETY: the pages stay mapped.
        let _held = unsafe { cache.get_raw(ended.start, ended.len(), Access::LOCAL_READ) }.unwrap();
        key_id(&cache, &idle);
        ended.track();
        let outcome = domain.register(vec![0u8; 16]).map(drop).map_err(|error| error.to_string());
        meeting.wait();
        outcome.unwrap();
    });
}

#[test]
fn a_large_cache_that_is_full_of_held_regions_caches_again_once_they_are_let_go() {
    const COUNT: usize = 4096;
    let (memory, (_, cache)) = (Pages::tracked(COUNT + 100), fake_cache_of(COUNT));
    let held: Vec<_> = (0..COUNT).map(|number| cache.get(memory.page(number)).unwrap()).collect();
    key_id(&cache, memory.page(COUNT));
    drop(held);
    (COUNT..COUNT + 100).for_each(|number| drop(cache.get(memory.page(number)).unwrap()));
    let uncached = cache.stats().uncached_full();
    assert!((1..=1 + COUNT as u64 / 256).contains(&uncached), "{uncached}");
}
