//! What the registrars on libfabric and UCX promise, besides conformance.

use std::sync::Arc;
use std::{ptr, thread};

use pinhold::registrar::{Fabric, Ucx};
use pinhold::{Access, Cache, Domain, ErrorKind};
use pinhold_loopback::Loopback;
use pinhold_testkit::{Loop, alone_with_alarm, logged, process_size};

use crate::libraries::{Device, Library, OPEN_TO_PEERS};
use crate::support::{Memory, assert_says, page, pages, restrict_memlock};

fn revoke_shuts_peers_out<R: Library>(flags: u32) {
    let Some(mut device) = Device::<R>::open(flags) else { return };
    let domain = Domain::builder(device.registrar.clone()).build().unwrap();
    let (cache, memory) = (Cache::builder(&domain).build().unwrap(), Memory::new(1));
    let start = memory.at(40).as_ptr().cast_const();
    let offer = |access| {
        // SAFETY: the memory stays mapped, and nothing refers to it.
        R::offer(unsafe { cache.get_raw(start, 1000, access) }.unwrap().key(), start)
    };
    let readable = offer(Access::REMOTE_READ);
    device.as_peer(false, 1000, &readable).unwrap();
    cache.revoke(start..start.wrapping_add(1000)).unwrap();
    // A new region of the same bytes must not bring the old key back.
    let writable = offer(OPEN_TO_PEERS);
    device.as_peer(false, 1000, &readable).unwrap_err();
    device.as_peer(true, 1000, &writable).unwrap();
}

fn deregistering_unpins<R: Library>(flags: u32) {
    let Some(device) = Device::<R>::open(flags) else { return };
    let (memory, before) = (Memory::new(64), process_size("VmPin"));
    let region = memory.pin(&device.registrar, pages(0..64));
    assert_eq!(process_size("VmPin"), before + 64 * page());
    region.end();
    assert_eq!(process_size("VmPin"), before);
}

fn its_own_cache_is_refused_or_warned_of<R: Library>(flags: u32) {
    logged();
    let Some(device) = Device::<R>::open(flags | Loop::CACHED) else { return };
    assert!(device.registrar.is_cached());
    assert_says(&logged(), R::FIX);
    let refusal = R::adopt(&device.ends, false).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    assert_says(&refusal, R::FIX);

    // The warning is true. Meanwhile the cache may drop the few pages of the trials.
    let before = process_size("VmPin");
    Memory::new(64).pin(&device.registrar, pages(0..64)).end();
    assert!(process_size("VmPin") > before + 32 * page());
}

fn a_cache_that_keeps_nothing_is_accepted<R: Library>(flags: u32) {
    logged();
    let Some(device) = Device::<R>::open(flags | Loop::CACHED) else { return };
    assert!(!R::adopt(&device.ends, false).unwrap().is_cached());
    assert_eq!(logged(), "");
}

fn idle_regions_give_way_at_the_memlock_limit<R: Library>(flags: u32) {
    let Some(device) = Device::<R>::open(flags) else { return };
    let domain = Domain::builder(device.registrar.clone()).budget(1 << 30).build().unwrap();
    let (cache, len) = (Cache::builder(&domain).build().unwrap(), 256 * page());
    restrict_memlock(process_size("VmPin") + len * 3 / 2);
    let (one, other) = (vec![1; len], vec![2; len]);
    let held = cache.get(&one).unwrap();
    let full = cache.get(&other).unwrap_err();
    assert_eq!(full.kind(), ErrorKind::Exhausted);
    assert_says(&full, "memlock limit");
    drop(held);
    cache.get(&other).unwrap();
}

fn an_object_for_one_thread_is_used_on_no_other<R: Library>(flags: u32) {
    let Some(device) = Device::<R>::open(flags | Loop::ONE_THREAD) else { return };
    let (registrar, memory) = (&device.registrar, Memory::new(1));
    assert!(registrar.limits().is_single_threaded());
    thread::scope(|scope| {
        scope.spawn(|| assert_says(&memory.refusal(registrar, 0..1), "not thread-safe"));
    });
    memory.pin(registrar, 0..1).end();
}

fn adopts_the_programs_own_region<R: Library>(flags: u32) {
    let Some(mut device) = Device::<R>::open(flags) else { return };
    let (registrar, memory) = (device.registrar.clone(), Memory::new(1));
    let own = memory.register(&registrar, 100..2100, OPEN_TO_PEERS).unwrap();
    let domain = Domain::builder(registrar.clone()).build().unwrap();
    let (bytes, key) = (own.fill(), registrar.rewrap(&own.key, own.start.as_ptr()));
    // SAFETY: the region outlives its adoption.
    let adopted = unsafe { domain.adopt(own.start, own.len, OPEN_TO_PEERS, key) }.unwrap();
    let half = memory.at(1100).as_ptr();
    let hold = domain.lookup(half, 1000, Access::LOCAL_READ).unwrap().unwrap();
    assert!(device.read(half, 1000, hold.key()).unwrap() == bytes[1000..]);
    device.as_peer(false, 1000, &R::offer(hold.key(), half)).unwrap();
    drop((hold, adopted));
    own.assert_reached_by(&mut device);
    own.end();

    let ends = device.ends.clone();
    drop((device, registrar));
    assert_eq!(Arc::strong_count(&ends), 2, "the domain's registrar keeps the loop");
    drop(domain);
    assert_eq!(Arc::strong_count(&ends), 1);
}

macro_rules! on {
    ($(#[$attribute:meta])? $module:ident: $library:ty, $flags:expr => $tests:tt) => {
        mod $module {
            use super::*;
            on!(@all [$(#[$attribute])?] $library, $flags, $tests);
        }
    };
    (@all $attributes:tt $library:ty, $flags:expr, [$($test:ident)*]) => {
        $(on!(@one $attributes $library, $flags, $test);)*
    };
    (@one [$($attribute:tt)*] $library:ty, $flags:expr, $test:ident) => {
        #[test]
        $($attribute)*
        fn $test() {
            alone_with_alarm(|| super::$test::<$library>($flags));
        }
    };
}

on!(on_fabric: Fabric, 0 => [
    revoke_shuts_peers_out
    a_cache_that_keeps_nothing_is_accepted
    an_object_for_one_thread_is_used_on_no_other
    adopts_the_programs_own_region
]);
on!(on_ucx: Ucx, 0 => [
    a_cache_that_keeps_nothing_is_accepted
    an_object_for_one_thread_is_used_on_no_other
    adopts_the_programs_own_region
]);
on!(#[ignore = "needs the guest"] guest_on_fabric: Fabric, Loop::VERBS => [
    revoke_shuts_peers_out
    deregistering_unpins
    its_own_cache_is_refused_or_warned_of
    idle_regions_give_way_at_the_memlock_limit
]);
on!(#[ignore = "needs the guest"] guest_on_ucx: Ucx, Loop::VERBS => [
    revoke_shuts_peers_out
    deregistering_unpins
    its_own_cache_is_refused_or_warned_of
    idle_regions_give_way_at_the_memlock_limit
]);

#[test]
fn null_and_other_objects_are_refused() {
    let (null, mut not_a_domain) = (ptr::null_mut(), [1usize, 0, 0]);
    // SAFETY: null is allowed, and so is any other object that starts as libfabric's do.
    unsafe {
        assert_says(&Ucx::from_context(null, ()).unwrap_err(), "context is null");
        assert_says(&Fabric::from_domain(null, null, ()).unwrap_err(), "fid_domain is null");
        let fabric = not_a_domain.as_mut_ptr().cast();
        assert_says(&Fabric::from_domain(fabric, null, ()).unwrap_err(), "another object");
    }
}
