//! CUDA's host memory over the simulated driver, beside a program that calls that driver itself.

use std::ptr::NonNull;
use std::{env, slice, thread};

use pinhold::registrar::{Both, Cuda, Limits};
use pinhold::{
    Access, Arena, Cache, Domain, Error, ErrorKind, Pool, Registrar, TrackedRange, Uncached,
};
use pinhold_testkit::{Fake, FakeCuda, MIB, alone_with_alarm, assert_fails, eventually};

use crate::support::{Memory, assert_says, in_child, page, pages, restrict_memlock};

fn with_fake(test: fn(FakeCuda)) {
    alone_with_alarm(|| FakeCuda::load().into_iter().for_each(test));
}

fn domain(budget: usize) -> Domain<Cuda> {
    Domain::builder(Cuda::open(0).unwrap()).budget(budget).build().unwrap()
}

fn caching_domain() -> Domain<Cuda> {
    // SAFETY: the tests that use this replace no pages.
    Domain::builder(unsafe { Cuda::open(0).unwrap().allow_caching() }).build().unwrap()
}

/// Bytes that differ from their neighbours, and stay mapped.
fn bytes(count: usize) -> &'static mut [u8] {
    // SAFETY: the memory is new, and is never unmapped.
    let bytes =
        unsafe { slice::from_raw_parts_mut(Memory::new(count).at(0).as_ptr(), count * page()) };
    bytes.iter_mut().enumerate().for_each(|(at, byte)| *byte = (at % 251) as u8);
    bytes
}

/// Registers or deregisters as the program.
fn program_pins(fake: FakeCuda, bytes: &[u8], pins: bool) {
    let name = if pins { c"cuMemHostRegister_v2" } else { c"cuMemHostUnregister" };
    // SAFETY: the bytes stay mapped.
    unsafe { fake.call(name, [bytes.as_ptr().expose_provenance(), bytes.len(), 0]) }.unwrap();
}

#[test]
fn only_the_named_gpu_gets_a_context_and_only_for_the_registrars_life() {
    with_fake(|fake| {
        let contexts = || [c"CONTEXTS_0", c"CONTEXTS_1"].map(|it| fake.get(it));
        let devices = Cuda::devices().unwrap();
        assert_eq!((devices.len(), devices[1].name()), (2, "Simulated GPU 1"));
        assert_eq!((Cuda::driver_version().unwrap(), contexts()), ((13, 2), [0, 0]));
        assert_fails(Cuda::open(2), ErrorKind::NotFound, "no GPU 2: CUDA finds 2");

        let domain = Domain::builder(Cuda::open(1).unwrap()).build().unwrap();
        let registered = domain.register(vec![0; 100]).unwrap();
        assert_eq!((domain.registrar().device().ordinal(), contexts()), (1, [0, 1]));
        drop(domain);
        thread::spawn(|| drop(registered)).join().unwrap();
        assert_eq!((fake.get(c"REGISTRATIONS"), fake.get(c"REGISTERED")), (1, 0));
        assert_eq!(contexts(), [0, 0]);
    });
}

#[test]
fn a_machine_without_a_gpu_and_a_forked_child_are_told_why() {
    with_fake(|fake| {
        // SAFETY: no other thread reads the environment.
        unsafe { env::set_var("CUDA_VISIBLE_DEVICES", "") };
        assert_fails(Cuda::open(0), ErrorKind::Unsupported, "CUDA finds no GPU");
        // SAFETY: as above.
        unsafe { env::remove_var("CUDA_VISIBLE_DEVICES") };
        in_child(|| drop(Cuda::open(0).unwrap()));

        let pool = Pool::builder(&domain(8 * MIB)).build().unwrap();
        let buffer = pool.get(100).unwrap();
        in_child(|| {
            assert_fails(pool.get(MIB), ErrorKind::Forked, "fork");
            // SAFETY: the child ends without using or dropping the originals.
            drop(unsafe { (std::ptr::read(&buffer), std::ptr::read(&pool)) });
            assert_eq!(fake.get(c"CALLS_IN_CHILDREN"), 0);
            assert_fails(Cuda::open(0), ErrorKind::Unsupported, "forked after its parent");
        });
        assert!(fake.copies_pinned(&buffer));
    });
}

#[test]
fn a_pool_needs_no_lockable_memory_and_makes_room_in_a_full_driver() {
    with_fake(|fake| {
        restrict_memlock(0);
        let domain = Domain::builder(Cuda::open(0).unwrap()).build().unwrap();
        let pool = Pool::builder(&domain).build().unwrap();
        for len in [1, 5000, 3 * MIB] {
            let mut buffer = pool.get(len).unwrap();
            buffer.fill(len as u8 | 1);
            assert!(fake.copies_pinned(&buffer));
        }
        fake.set(c"ROOM", 0);
        let held = pool.get(MIB).unwrap();
        assert_fails(pool.get(64 * MIB), ErrorKind::Exhausted, "CUDA_ERROR_OUT_OF_MEMORY");
        assert!(fake.copies_pinned(&held));
    });
}

#[test]
fn what_the_program_has_pinned_is_used_and_stays_pinned() {
    with_fake(|fake| {
        let allocated = fake.make(c"cuMemHostAlloc", MIB, 0) as *const u8;
        // SAFETY: it is never freed.
        let allocated = unsafe { slice::from_raw_parts(allocated, MIB) };
        let around = &*bytes(4);
        let registered = &around[100..3 * page()];
        program_pins(fake, registered, true);
        for domain in [domain(8 * MIB), caching_domain()] {
            let cache = Cache::builder(&domain).build().unwrap();
            for theirs in [allocated, registered] {
                assert!(fake.copies_pinned(&cache.get(&theirs[1..]).unwrap()));
                cache.flush().unwrap();
                assert!(fake.copies_pinned(theirs));
            }
            for across in [&around[..200], &around[200..]] {
                assert_fails(cache.get(across), ErrorKind::Registrar, "a part of it is pinned");
            }
        }
        assert_eq!((fake.get(c"REGISTRATIONS"), fake.get(c"REGISTERED")), (1, 1));
        program_pins(fake, registered, false);
    });
}

#[test]
fn a_cache_is_never_in_the_way_of_the_programs_copies_and_registrations() {
    with_fake(|fake| {
        let cache = Cache::builder(&domain(8 * MIB)).build().unwrap();
        let all = &*bytes(4);
        let (first, second, rest) = (&all[..100], &all[100..200], &all[200..]);
        let holds = [first, second].map(|part| cache.get(part).unwrap());
        assert_eq!(holds[0].hold().uncached(), Some(Uncached::NotAllowed));
        assert!(fake.copies_pinned(first) && fake.copies_pinned(second));
        assert!(!fake.copies_pinned(rest));
        assert_fails(cache.get(first), ErrorKind::Busy, "refuses overlaps");
        drop(holds);
        assert!(!fake.copies_pinned(all));
        program_pins(fake, all, true);
        program_pins(fake, all, false);
        assert_eq!(cache.stats().uncached_not_allowed(), 2);
        assert_says(&cache.stats().advice().unwrap(), "allow_caching");
    });
}

#[test]
fn empty_slices_can_be_held_together() {
    with_fake(|fake| {
        let cache = Cache::builder(&domain(8 * MIB)).build().unwrap();
        assert_eq!(cache.get_many(&[&[], &[]]).unwrap().len(), 2);
        assert_eq!(fake.get(c"REGISTERED"), 0);
    });
}

#[test]
fn an_entry_is_exactly_its_block_and_the_reaper_ends_it() {
    with_fake(|fake| {
        let (cache, all) = (Cache::builder(&caching_domain()).build().unwrap(), &*bytes(8));
        let (before, block) = (&all[..100], &all[100..7 * page()]);
        // SAFETY: the bytes keep their pages.
        let tracked = unsafe { TrackedRange::new(NonNull::from(block).cast(), block.len()) };
        for part in block.chunks(5000) {
            assert!(fake.copies_pinned(&cache.get(part).unwrap()));
        }
        assert!(fake.copies_pinned(block) && !fake.copies_pinned(before));
        assert_eq!(fake.get(c"REGISTRATIONS"), 1);
        drop(tracked.unwrap());
        eventually("the reaper deregistered it", || fake.get(c"REGISTERED") == 0);
    });
}

#[test]
fn read_only_memory_needs_a_gpu_that_can_pin_it() {
    with_fake(|fake| {
        let (writable, memory) = (Memory::new(1), Memory::new(1));
        let cuda = Cuda::open(0).unwrap();
        let region = writable.register(&cuda, pages(0..1), Access::LOCAL_READ).unwrap();
        // SAFETY: both ranges are the test's. The program may still copy into what is writable.
        unsafe { fake.relay(bytes(1).as_ptr(), region.start.as_ptr(), page()) }.unwrap();
        region.end();

        memory.make_read_only();
        memory.register(&cuda, pages(0..1), Access::LOCAL_READ).unwrap().end();
        assert_says(&memory.refusal(&cuda, pages(0..1)), "writable");
        fake.set(c"READ_ONLY", 0);
        let lesser = Cuda::open(0).unwrap();
        let error = memory.register(&lesser, pages(0..1), Access::LOCAL_READ).err().unwrap();
        assert_says(&error, "this GPU cannot pin read-only memory");
    });
}

#[test]
fn device_memory_and_ranges_that_are_too_long_are_refused_with_the_cause() {
    with_fake(|fake| {
        let cuda = Cuda::open(0).unwrap();
        for allocate in [c"cuMemAlloc_v2", c"cuMemAllocManaged"] {
            let start = NonNull::new(fake.make(allocate, 100, 1) as *mut u8).unwrap();
            // SAFETY: it is refused.
            let error = unsafe { cuda.register(start, 100, Access::LOCAL_READ) }.unwrap_err();
            assert_says(&error, "only host memory can be pinned");
        }
        assert!(cuda.limits().max_region_len() < 512 << 30);
        fake.set(c"MAX_LEN", 2 << 30);
        assert_says(&Memory::new((3 << 30) / page()).refusal(&cuda, 0..3 << 30), "6.11 to 6.13");
    });
}

#[test]
fn deregistering_counts_as_done_once_the_driver_has_let_go() {
    with_fake(|fake| {
        let domain = domain(MIB);
        let [reset, restarted, at_exit] = [(); 3].map(|()| domain.register(vec![0; 100]).unwrap());
        // SAFETY: the call takes the GPU's ordinal.
        unsafe { fake.call(c"cuDevicePrimaryCtxReset_v2", [0]) }.unwrap();
        drop(reset);
        assert!(!fake.copies_pinned(&restarted));
        drop(restarted);
        fake.set(c"SHUT_DOWN", 1);
        drop(at_exit);
        assert_eq!((domain.stats().pinned_bytes(), domain.stats().failures()), (0, 0));
    });
}

#[test]
fn another_domains_region_that_is_ending_is_not_taken_for_the_programs() {
    with_fake(|fake| {
        let (all, caches) = (&*bytes(1), [MIB; 2].map(|it| Cache::builder(&domain(it)).build()));
        let [first, second] = caches.map(Result::unwrap);
        let held = first.get(all).unwrap();
        fake.set(c"STALL", 1);
        let outcome = thread::scope(|scope| {
            let racer = scope.spawn(|| second.get(all));
            eventually("it has an answer", || racer.is_finished() || fake.get(c"STALL") == 2);
            drop(held);
            fake.set(c"STALL", 0);
            racer.join().unwrap()
        });
        assert_fails(outcome, ErrorKind::Registrar, "another domain has pinned");
    });
}

#[test]
fn a_registration_is_never_cut_for_another_members_limit() {
    with_fake(|fake| {
        let short = Fake::with_limits(Limits::default().with_max_region_len(2 * page()));
        let both = Both::new(short, Cuda::open(0).unwrap()).unwrap();
        let domain = Domain::builder(both).build().unwrap();
        assert!(fake.copies_pinned(&domain.register(vec![7; 2 * page()]).unwrap()));
        let refused = domain.register(vec![7; 3 * page()]).map_err(Error::from);
        assert_fails(refused, ErrorKind::InvalidInput, "as one region");
    });
}

#[test]
fn an_arena_is_one_region_that_is_never_given_up() {
    with_fake(|fake| {
        let arena = Arena::anonymous().size(16 * MIB).create().unwrap();
        assert_fails(arena.attach(&domain(8 * MIB)), ErrorKind::Exhausted, "budget");
        // Any other registrar would get windows of 2 MiB from this budget.
        let domain = domain(17 * MIB);
        let attachment = arena.attach(&domain).unwrap();
        assert!(Pool::builder(&domain).build().unwrap().get(4 * MIB).is_err());

        let mut block = arena.alloc(arena.capacity()).unwrap();
        block.fill(7);
        assert!(fake.copies_pinned(&block));
        drop(block);
        arena.put("key", [9; 100_000]).unwrap();
        let view = arena.get("key").unwrap().unwrap();
        let pinned = attachment.hold(&view).unwrap();
        // SAFETY: these are the view's bytes.
        let same = unsafe { slice::from_raw_parts(pinned.as_ptr(), view.len()) };
        assert!(fake.copies_pinned(same) && *same == *view);
        drop((pinned, attachment));
        assert_eq!((fake.get(c"REGISTRATIONS"), fake.get(c"REGISTERED")), (1, 0));
    });
}
