//! Budgets, explicit registration, adoption and lookups.

use std::ptr::{self, NonNull};

use pinhold::registrar::{Limits, Several};
use pinhold::{Access, Budget, Domain, ErrorKind, Pool};
use pinhold_testkit::{Call, Fake, FakeKey, PRIVATE, assert_says, page};

use crate::support::*;

#[test]
fn explicit_memory_is_counted_found_and_deregistered_on_drop() {
    let rig = Rig::new(MIB);
    let mut memory = rig.domain.register(&mut private_pages(2 * UNIT)[1..=UNIT]).unwrap();
    memory.fill(7);
    let key = memory.registration().key_for(0..UNIT).unwrap().clone();
    assert_eq!((key.range.len(), key.access), (UNIT, Access::LOCAL_WRITE));
    assert_eq!(find(&rig.domain, &memory[100..200]).unwrap().key(), &key);
    assert_eq!((rig.pinned(), rig.domain.stats().explicit_regions()), (UNIT + page(), 1));
    let bytes = memory.into_inner();
    assert!(bytes.iter().all(|&byte| byte == 7) && find(&rig.domain, bytes).is_none());
    let stats = rig.domain.stats();
    assert_eq!(
        (stats.registrations(), stats.deregistrations(), stats.explicit_regions()),
        (1, 1, 0)
    );
    rig.assert_empty();
}

#[test]
fn explicit_memory_evicts_idle_slabs_and_is_never_evicted() {
    let rig = Rig::new(4 * UNIT);
    let pool = rig.pool();
    drop(take(&pool, 4, UNIT));
    let memory = rig.domain.register(private_pages(3 * UNIT)).unwrap();
    assert_fails(pool.get(2 * UNIT), ErrorKind::Exhausted, "the budget is 256 KiB");
    assert!(rig.fake.is_live(memory.registration().regions()[0].key()));
}

#[test]
fn refused_memory_comes_back_unchanged() {
    let rig = Rig::new(UNIT);
    let rejected = rig.domain.register(vec![3u8; 2 * UNIT]).unwrap_err();
    assert_eq!(rejected.error().kind(), ErrorKind::Exhausted);
    assert!(rejected.into_inner() == vec![3; 2 * UNIT]);
    assert_says(&rig.domain.register(Vec::new()).unwrap_err(), "0 bytes");
    rig.assert_empty();
}

#[test]
fn a_lookup_needs_the_whole_range_and_the_access() {
    let (rig, other) = (Rig::new(MIB), Rig::new(MIB));
    let start = NonNull::from(&private_pages(UNIT)[10]);
    // SAFETY: the pages stay mapped, and the fake reaches nothing.
    let _kept = unsafe { rig.domain.register_raw(start, 100, Access::REMOTE_READ) }.unwrap();
    let finds = |domain: &Domain<Fake>, offset, len, access| {
        domain.lookup(start.as_ptr().wrapping_offset(offset), len, access).unwrap().is_some()
    };
    for (offset, len, found) in
        [(0, 100, true), (99, 0, true), (100, 0, false), (-1, 2, false), (1, 100, false)]
    {
        assert_eq!(finds(&rig.domain, offset, len, Access::REMOTE_READ), found, "{offset} {len}");
    }
    assert!(!finds(&rig.domain, 0, 1, Access::LOCAL_WRITE));
    assert!(!finds(&other.domain, 0, 1, Access::LOCAL_READ));
}

#[test]
fn memory_above_the_largest_region_is_made_of_pieces() {
    let rig = Rig::with_limits(MIB, Limits::default().with_max_region_len(UNIT + 100));
    let memory = rig.domain.register(&mut private_pages(4 * UNIT)[8..3 * UNIT + 200]).unwrap();
    let registration = memory.registration();
    let lens: Vec<_> = registration.regions().iter().map(|hold| hold.region().len()).collect();
    assert_eq!(lens, [UNIT - 8, UNIT, UNIT, 200]);
    assert_eq!(rig.pinned(), 3 * UNIT + page(), "no page is charged twice");
    let border = UNIT - 8;
    for range in [0..border, border..border + UNIT, 3 * UNIT..memory.len()] {
        assert!(registration.key_for(range.clone()).unwrap().covers(&memory[range]));
    }
    for range in [border - 1..border + 1, 3 * UNIT..memory.len() + 1, 1..usize::MAX] {
        assert_eq!(registration.key_for(range), None);
    }
    drop(memory);
    rig.assert_empty();
}

#[test]
fn pieces_that_can_never_fit_evict_nothing() {
    let rig = Rig::with_limits(4 * UNIT, Limits::default().with_max_region_len(UNIT));
    let pool = rig.pool();
    drop(pool.get(UNIT));
    assert_says(&rig.domain.register(private_pages(MIB)).unwrap_err(), "cannot pin 1 MiB");
    assert_eq!((rig.fake.registrations(), pool.stats().slabs()), (1, 1));
}

#[test]
fn a_hold_keeps_a_region_registered_but_out_of_sight() {
    let rig = Rig::new(MIB);
    let bytes = private_pages(UNIT);
    let start = NonNull::from(&*bytes).cast();
    // SAFETY: the pages stay mapped, and the fake reaches nothing.
    let registration = unsafe { rig.domain.register_raw(start, UNIT, Access::LOCAL_WRITE) };
    // So many that they cannot all be in the thread's own record.
    let holds: Vec<_> = (0..2000).map(|_| find(&rig.domain, bytes).unwrap()).collect();
    assert_fails(registration.unwrap().deregister(), ErrorKind::Busy, "still held");
    assert!(find(&rig.domain, bytes).is_none());
    on_another_thread(|| holds.into_iter().for_each(|hold| assert!(rig.fake.is_live(hold.key()))));
    rig.assert_empty();
}

#[test]
fn an_adopted_region_is_found_but_never_touched_or_charged() {
    let rig = Rig::new(UNIT);
    // Nothing is mapped there, as with a GPU's memory, so any touch would be fatal.
    let (address, len) = (0x7000_0000_1000_0000, 40 << 30);
    let start = NonNull::new(ptr::without_provenance_mut(address)).unwrap();
    let key = FakeKey { id: 77, range: address..address + len, access: Access::REMOTE_WRITE };
    // SAFETY: the fake reaches nothing.
    let adopted = unsafe { rig.domain.adopt(start, len, key.access, key.clone()) }.unwrap();
    let key_at = |offset| {
        let found = rig.domain.lookup(start.as_ptr().wrapping_add(offset), 1, key.access);
        found.unwrap().map(|hold| hold.key().clone())
    };
    assert_eq!([0, len / 3, len - 1].map(key_at), [(); 3].map(|()| Some(key.clone())));
    assert_eq!((key_at(len), rig.domain.stats().explicit_regions()), (None, 1));
    rig.assert_empty();
    adopted.deregister().unwrap();
    assert_eq!((key_at(0), rig.domain.stats().deregistrations()), (None, 0));
}

#[test]
fn domains_share_a_budget_and_give_way_to_each_other() {
    let budget = Budget::new(4 * UNIT);
    let domain = || Domain::builder(Fake::new()).shared_budget(&budget).build().unwrap();
    let (one, other) = (domain(), domain());
    let [first, second] = [&one, &other].map(|domain| Pool::builder(domain).build().unwrap());
    let mut buffers = take(&first, 3, UNIT);
    assert_fails(second.get(2 * UNIT), ErrorKind::Exhausted, "has 192 KiB pinned");
    buffers.pop();
    let _large = second.get(2 * UNIT).unwrap();
    assert_eq!([&one, &other].map(|domain| domain.stats().pinned_bytes()), [2 * UNIT; 2]);
    assert_eq!((budget.pinned(), budget.available()), (4 * UNIT, 0));
}

#[test]
fn impossible_domains_and_ranges_are_errors() {
    let build = |limits, budget| Domain::builder(Fake::with_limits(limits)).budget(budget).build();
    let none = Limits::default();
    assert_fails(build(none, page() - 1), ErrorKind::InvalidInput, "even one page");
    assert_fails(build(none.with_max_regions(0), MIB), ErrorKind::InvalidInput, "no room");
    assert_fails(build(none.with_max_region_len(1), MIB), ErrorKind::InvalidInput, "no room");

    let rig = Rig::new(usize::MAX);
    let (low, high) =
        (NonNull::dangling(), NonNull::without_provenance(usize::MAX.try_into().unwrap()));
    let key = FakeKey { id: 0, range: 0..0, access: Access::LOCAL_READ };
    for (start, len) in [(low, usize::MAX), (low, usize::MAX / 2 + 1), (high, 1)] {
        let (invalid, words) = (ErrorKind::InvalidInput, "address space");
        assert_fails(rig.domain.lookup(start.as_ptr(), len, key.access), invalid, words);
        // SAFETY: the fake reaches nothing.
        unsafe {
            assert_fails(rig.domain.register_raw(start, len, key.access), invalid, words);
            assert_fails(rig.domain.adopt(start, len, key.access, key.clone()), invalid, words);
        }
    }
    rig.assert_empty();
}

#[test]
fn a_registration_under_way_counts_against_overlaps_and_revoking() {
    let rig = Rig::with_limits(MIB, Limits::default().without_overlap());
    let caches = [(); 2].map(|()| pinhold::Cache::builder(&rig.domain).build().unwrap());
    let bytes = &*private_pages(3 * UNIT);
    let register = |part: &[u8]| {
        // SAFETY: the pages stay mapped, and the fake reaches nothing.
        unsafe {
            rig.domain.register_raw(NonNull::from(part).cast(), part.len(), Access::REMOTE_READ)
        }
    };
    let (begun, resume) =
        rig.stall(|call| matches!(call, Call::Register(it) if it.len() == UNIT + 1));
    std::thread::scope(|scope| {
        let first = scope.spawn(|| register(&bytes[..=UNIT]).unwrap());
        begun.recv().unwrap();
        assert_fails(register(&bytes[UNIT + 1..]), ErrorKind::Busy, "overlaps");
        assert_fails(caches[0].get(&bytes[UNIT..]), ErrorKind::Busy, "overlaps");
        assert_fails(caches[1].revoke(bytes.as_ptr_range()), ErrorKind::Busy, "can still reach");
        register(&bytes[2 * UNIT..]).unwrap();
        drop(resume);
        first.join().unwrap();
    });
    // A registration that was refused leaves nothing in the way.
    rig.fake.on_call(|_| Err(std::io::Error::other("on purpose")));
    assert_fails(register(bytes), ErrorKind::Registrar, "on purpose");
    rig.fake.on_call(|_| Ok(()));
    register(bytes).unwrap();
}

#[test]
fn a_share_of_memory_counts_a_page_once_for_all_cards() {
    let cards = || Several::new((0..8).map(|_| Fake::new())).unwrap();
    let default = Domain::builder(cards()).build().unwrap();
    let len = default.budget().limit() / 4 / UNIT * UNIT;
    let pages = map_for_good(len, PRIVATE | libc::MAP_NORESERVE, -1);
    // SAFETY: the pages stay mapped, and the fakes never touch them.
    let _all = unsafe { default.register_raw(pages, len, Access::LOCAL_WRITE) }.unwrap();
    assert_eq!(default.budget().pinned(), len);
    // A limit that the program has set may stand for the kernel's, which counts each card.
    let set = Domain::builder(cards()).budget(MIB).build().unwrap();
    assert_eq!(set.cost(pages.as_ptr(), UNIT).unwrap(), 8 * UNIT);
}
