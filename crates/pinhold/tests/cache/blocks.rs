//! Many requests inside one large block, as in an inference server's KV cache.

use std::io;
use std::sync::{Mutex, mpsc};
use std::thread;

use pinhold::registrar::Limits;
use pinhold::{Access, Cache, CacheBuilder, Hold};
use pinhold_testkit::{Call, Fake, MIB, Random};

use crate::support::{Pages, key_id, page};

fn eager(fake: &Fake, budget: usize) -> CacheBuilder<Fake> {
    Cache::builder(&fake.domain(budget)).whole_blocks(true)
}

fn grant(cache: &Cache<Fake>, bytes: &[u8], access: Access) -> Hold<Fake> {
    // SAFETY: the bytes outlive each hold, and the fake has no peers.
    unsafe { cache.get_raw(bytes.as_ptr(), bytes.len(), access) }.unwrap()
}

/// Runs transfers of 100 parts of 16 pages each, which start at random multiples of `grain` in a
/// block of 3,200 pages. The budget is a quarter larger. Returns the last ones' registrations.
fn last_registrations(grain: usize, overlap_transfers: bool) -> u64 {
    let (fake, mut random) = (Fake::new(), Random(1));
    let (block, len) = (Pages::tracked(3201), 16 * page());
    let area = &block[16..][..3200 * page()];
    let cache = Cache::builder(&fake.domain(4000 * page())).build().unwrap();
    let (mut previous, mut settled) = (Vec::new(), 0);
    for transfer in 0..40 {
        if transfer == 30 {
            settled = fake.registrations();
        }
        let mut part = || &area[random.below((area.len() - len) / grain + 1) * grain..][..len];
        let holds = Vec::from_iter((0..100).map(|_| cache.get(part()).unwrap()));
        previous = if overlap_transfers { holds } else { Vec::new() };
    }
    drop(previous);
    assert!(fake.registered_bytes() <= 4 * area.len(), "{} bytes", fake.registered_bytes());
    fake.registrations() - settled
}

#[test]
fn scattered_parts_of_a_block_that_fits_stop_registering() {
    assert_eq!(last_registrations(16 * page(), false), 0, "parts that lie side by side");
    assert_eq!(last_registrations(16 * page(), true), 0, "with too many held for the whole");
    assert_eq!(last_registrations(64, false), 0, "parts that start anywhere");
}

#[test]
fn the_whole_replaces_its_pieces_once_they_cost_more() {
    let (fake, memory) = (Fake::new(), Pages::tracked(8));
    let cache = Cache::builder(&fake.domain(1 << 30)).build().unwrap();
    let across = |border: usize| &memory[border * page() - 1..][..2];
    (1..=4).for_each(|border| drop(cache.get(across(border)).unwrap()));
    assert_eq!((cache.stats().regions(), cache.stats().pinned_bytes()), (4, 8 * page()));
    assert!(cache.get(across(5)).unwrap().key().covers(&memory));
    assert_eq!((cache.stats().regions(), cache.stats().pinned_bytes()), (1, 8 * page()));
}

#[test]
fn whole_blocks_registers_a_block_at_first_sight_but_not_for_peers() {
    let (fake, data) = (Fake::new(), vec![0u8; MIB]);
    let cache = eager(&fake, 1 << 30).build().unwrap();
    let id = key_id(&cache, &data[5000..5001]);
    assert_eq!((key_id(&cache, &data), fake.registrations()), (id, 1));
    assert_eq!(grant(&cache, &data[10..20], Access::REMOTE_READ).key().range.len(), 10);
}

#[test]
fn for_peers_the_region_is_exactly_the_block_and_can_be_revoked() {
    let (fake, data) = (Fake::new(), vec![0u8; 100_001]);
    // SAFETY: the fake has no peers.
    let builder = unsafe { Cache::builder(&fake.domain(1 << 30)).whole_blocks_remote(true) };
    let cache = builder.build().unwrap();
    let key = grant(&cache, &data[5000..5001], Access::REMOTE_READ).key().clone();
    assert_eq!((key.range.start, key.range.len()), (data.as_ptr().addr(), data.len()));
    for range in [0..100_001, 7..9, 100_000..100_001] {
        assert_eq!(grant(&cache, &data[range], Access::REMOTE_READ).key().id, key.id);
    }
    assert_eq!(grant(&cache, &data[..9], Access::REMOTE_WRITE).access(), Access::REMOTE_WRITE);
    let local = cache.get(&data[..9]).unwrap();
    assert!(local.key().access == Access::LOCAL_READ && !local.key().covers(&data));
    cache.revoke(data[..1].as_ptr_range()).unwrap();
    assert_eq!(fake.live(), [local.key().clone()]);
}

#[test]
fn a_block_above_the_largest_region_is_registered_in_equal_parts() {
    let fake = Fake::with_limits(Limits::default().with_max_region_len(4 * page()));
    let (cache, memory) = (eager(&fake, 1 << 30).build().unwrap(), Pages::tracked(10));
    let pages = |bytes| cache.get(bytes).unwrap().key().range.len() / page();
    assert_eq!([0, 3, 5, 9].map(|number| pages(memory.page(number))), [4, 4, 4, 2]);
    key_id(&cache, memory.pages(3..5));
    assert_eq!(fake.registrations(), 4, "bytes that cross a border get a region of their own");
}

#[test]
fn a_whole_block_evicts_only_if_it_then_fits() {
    let (first, second) = (Pages::tracked(8), Pages::tracked(8));
    let one_region = Limits::default().with_max_regions(1);
    for (limits, budget) in [(Limits::default(), 12), (one_region, 99)] {
        let fake = Fake::with_limits(limits);
        let cache = eager(&fake, budget * page()).build().unwrap();
        for memory in [&first, &second, &first] {
            assert!(cache.get(memory.page(1)).unwrap().key().covers(memory));
        }
    }
    let fake = Fake::new();
    let cache = eager(&fake, 15 * page()).build().unwrap();
    let _held = cache.get(&first).unwrap();
    (0..7).for_each(|number| drop(cache.get(second.page(number)).unwrap()));
    assert_eq!((cache.stats().regions(), cache.stats().evictions()), (8, 0));
}

#[test]
fn a_whole_that_the_registrar_refuses_is_seldom_tried_again() {
    let (fake, memory) = (Fake::new(), Pages::tracked(1024));
    let domain = fake.domain(1 << 40);
    let cache = Cache::builder(&domain).whole_blocks(true).build().unwrap();
    fake.on_call(|call| match call {
        Call::Register(range) if range.len() > page() => Err(io::Error::other("a guard page")),
        _ => Ok(()),
    });
    (0..1024).for_each(|number| drop(cache.get(memory.page(number)).unwrap()));
    assert_eq!((cache.stats().misses(), domain.stats().failures()), (1024, 17));
}

#[test]
fn threads_that_miss_in_one_block_register_it_once() {
    let (fake, memory) = (Fake::new(), Pages::tracked(8));
    let cache = eager(&fake, 1 << 30).build().unwrap();
    let ((begun, hear), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
    let resumed = Mutex::new(resumed);
    fake.on_call(move |_| {
        _ = (begun.send(()), resumed.lock().unwrap().recv());
        Ok(())
    });
    thread::scope(|scope| {
        let (cache, memory) = (&cache, &memory);
        for number in 0..8 {
            scope.spawn(move || key_id(cache, memory.page(number)));
        }
        hear.recv().unwrap();
        // The count is right with or without this pause, in which the others arrive.
        thread::sleep(std::time::Duration::from_millis(20));
        drop(resume);
    });
    assert_eq!(fake.registrations(), 1);
}
