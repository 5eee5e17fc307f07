//! Pools and registrations on real io_uring and mlock. The kernel counts a user's rings together,
//! so each test pins little.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use pinhold::registrar::{Both, Limits, Mlock, Uring, UringKey};
use pinhold::{Access, Arena, Budget, Cache, Domain, ErrorKind, Pool};
use pinhold_loopback::{Loopback, PipeLoopback, RingLoopback};
use pinhold_testkit::{
    Fake, alone, assert_says, page, refuse_system_calls, restrict_memlock, skip,
};

use crate::support::*;

/// The bytes that the kernel counts as locked by this process.
fn locked_bytes() -> usize {
    pinhold_testkit::process_size("VmLck")
}

#[test]
fn a_ring_reaches_every_kind_of_buffer_as_slots_are_used_again() {
    let Some((mut ring, domain)) = ring_domain(4, MIB) else { return };
    let pool = Pool::builder(&domain).class(KIB, 2).class(UNIT, 9).build().unwrap();
    for _ in 0..5 {
        for mut buffer in [1, KIB, KIB, UNIT, 2 * UNIT + 1].map(|len| pool.get(len).unwrap()) {
            assert_reaches_buffer(&mut ring, &domain, &mut buffer);
        }
        pool.trim().unwrap();
    }
    assert_eq!(domain.stats().deregistrations(), 20);
}

#[test]
fn one_key_serves_several_rings_which_are_each_charged() {
    let (Some(one), Some(other)) = (ring_with(|_| ()), ring_with(|_| ())) else { return };
    let registrar = Uring::with_rings([&one, &other], 0..64).unwrap();
    let domain = Domain::builder(registrar).budget(8 * UNIT).build().unwrap();
    let pool = Pool::builder(&domain).build().unwrap();
    let mut buffers = take_all(&pool, UNIT);
    assert_eq!((buffers.len(), domain.budget().available()), (4, 0));
    for mut ring in [one, other] {
        buffers.iter_mut().for_each(|buffer| assert_reaches_buffer(&mut ring, &domain, buffer));
    }
}

#[test]
fn a_single_issuer_ring_serves_other_threads_with_what_is_registered() {
    let Some(mut ring) = ring_with(|settings| _ = settings.setup_single_issuer()) else { return };
    let domain = Domain::builder(Uring::new(&ring, 0..8).unwrap()).budget(MIB).build().unwrap();
    let pool = Pool::builder(&domain).class(UNIT, 9).preallocate(UNIT, 1).build().unwrap();
    let [first, second] = [(); 2].map(|()| pool.get(2 * UNIT).unwrap());
    let mut buffer = on_another_thread(|| {
        let buffer = pool.get(UNIT).unwrap();
        assert_fails(pool.get(UNIT), ErrorKind::WrongThread, "SINGLE_ISSUER");
        assert_fails(pool.get_timeout(2 * UNIT, LONG), ErrorKind::WrongThread, "Preallocate");
        assert_fails(domain.maintain(), ErrorKind::WrongThread, "SINGLE_ISSUER");
        drop(first);
        buffer
    });
    assert_reaches_buffer(&mut ring, &domain, &mut buffer);
    let waiting_and_pinned = || (domain.stats().deferred(), domain.budget().pinned() / UNIT);
    assert_eq!(waiting_and_pinned(), (1, 5));
    domain.maintain().unwrap();
    assert_eq!(waiting_and_pinned(), (0, 3));
    on_another_thread(|| drop(second));
    let _slow_path = pool.get(UNIT).unwrap();
    assert_eq!((waiting_and_pinned(), domain.stats().failures()), ((0, 2), 0));
}

#[test]
fn the_issuer_is_woken_to_deregister_what_it_waits_for() {
    let rig = Rig::with_limits(2 * UNIT, Limits::default().on_this_thread_only());
    let pool = rig.builder().class(64, 1).build().unwrap();
    let all = pool.get(2 * UNIT).unwrap();
    let mut request = Request::waiting(&pool, UNIT);
    on_another_thread(|| drop(all));
    request.outcome().unwrap();
}

#[test]
fn a_full_slot_table_is_an_error_until_a_slab_is_idle() {
    let Some((mut ring, domain)) = ring_domain(2, MIB) else { return };
    let pool = Pool::builder(&domain).build().unwrap();
    let (small, _large) = (pool.get(1).unwrap(), pool.get(UNIT).unwrap());
    let (slot, pinned) = (small.key().index(), domain.budget().pinned());
    assert_fails(pool.get(5000), ErrorKind::Exhausted, "give it more slots");
    assert_eq!(domain.budget().pinned(), pinned);
    drop(small);
    let mut buffer = pool.get(5000).unwrap();
    assert_eq!(buffer.key().index(), slot);
    assert_reaches_buffer(&mut ring, &domain, &mut buffer);
}

#[test]
fn a_ring_reaches_a_shared_mapping_in_pieces() {
    let Some(mut ring) = ring_with(|_| ()) else { return };
    let small_regions = Fake::with_limits(Limits::default().with_max_region_len(UNIT));
    let both = Both::new(Uring::new(&ring, 0..8).unwrap(), small_regions).unwrap();
    let domain = Domain::builder(both).budget(MIB).build().unwrap();
    // SAFETY: the name is a C string, and the new descriptor is nobody else's.
    let file = unsafe { File::from_raw_fd(libc::memfd_create(c"shared".as_ptr(), 0)) };
    file.set_len(3 * UNIT as u64).unwrap();
    let start = map_for_good(3 * UNIT, libc::MAP_SHARED, file.as_raw_fd());
    // SAFETY: the pages stay mapped, and nothing refers to them.
    let registration =
        unsafe { domain.register_raw(start, 3 * UNIT, Access::LOCAL_WRITE) }.unwrap();
    assert_eq!(registration.regions().len(), 3);
    for (offset, word) in [(0, b"one"), (2 * UNIT - 3, b"two"), (2 * UNIT, b"end")] {
        let (key, mut seen) = (&registration.key_for(offset..offset + 3).unwrap().0, [0; 3]);
        // SAFETY: as above.
        unsafe { ring.write(start.as_ptr().add(offset), key, word) }.unwrap();
        file.read_exact_at(&mut seen, offset as u64).unwrap();
        assert_eq!(&seen, word);
    }
    registration.deregister().unwrap();
    assert_eq!(domain.stats().deregistrations(), 3);
}

#[test]
fn the_callers_own_slot_is_adopted_and_left_as_it_is() {
    let Ok(ring) = io_uring::IoUring::new(8) else { return skip("no io_uring") };
    let bytes = private_pages(UNIT);
    let start = NonNull::from(&mut *bytes).cast::<u8>();
    let own = libc::iovec { iov_base: start.as_ptr().cast(), iov_len: UNIT };
    ring.submitter().register_buffers_sparse(8).unwrap();
    // SAFETY: the pages stay mapped.
    unsafe { ring.submitter().register_buffers_update(7, &[own], None) }.unwrap();
    let domain = Domain::builder(Uring::new(&ring, 0..7).unwrap()).build().unwrap();
    let mut ring = RingLoopback::on(ring).unwrap();
    // SAFETY: the slot keeps that range for as long as the ring lives.
    let adopted =
        unsafe { domain.adopt(start, UNIT, Access::LOCAL_WRITE, UringKey::from_index(7)) };
    let hold = find(&domain, &bytes[5..9]).unwrap();
    assert_reaches(&mut ring, bytes, hold.key());
    assert_eq!(domain.budget().pinned(), 0);
    drop((hold, adopted.unwrap(), domain));
    assert_reaches(&mut ring, bytes, &UringKey::from_index(7));
}

#[test]
fn memory_that_the_kernel_refuses_costs_nothing() {
    let Some((_ring, domain)) = ring_domain(1, MIB) else { return };
    let read_only = NonNull::from(&b"constant"[0]);
    // SAFETY: the bytes are static, and no I/O is started.
    let refused = unsafe { domain.register_raw(read_only, 8, Access::LOCAL_READ) };
    assert_fails(refused, ErrorKind::Registrar, "only writable memory");
    assert_eq!((domain.budget().pinned(), domain.stats().regions()), (0, 0));
    domain.register(vec![0u8; 8]).unwrap();
}

#[test]
fn the_default_budget_is_most_of_an_ordinary_users_memlock_limit() {
    alone(|| {
        restrict_memlock(4 * MIB);
        assert_eq!(Budget::default().limit(), 3 * MIB);
        assert!(Domain::builder(Fake::new()).build().unwrap().budget().limit() > 4 * MIB);
        let domain = Domain::builder(Mlock::new()).build().unwrap();
        let pool = Pool::builder(&domain).build().unwrap();
        for len in [KIB, MIB, UNIT] {
            let mut buffers = take_all(&pool, len);
            assert_eq!((buffers.len() * len, locked_bytes()), (3 * MIB, 3 * MIB));
            assert_reaches_buffer(&mut PipeLoopback::new().unwrap(), &domain, &mut buffers[0]);
        }
        let _half = pool.get(2 * MIB).unwrap();
        let error = pool.get(3 * MIB).unwrap_err();
        for words in ["pin 3 MiB", "memlock limit", "may lock 4 MiB", "2 MiB pinned", "ulimit -l"] {
            assert_says(&error, words);
        }
        assert_eq!(locked_bytes(), 2 * MIB);
    });
}

#[test]
fn default_budgets_together_leave_the_program_lockable_memory() {
    alone(|| {
        restrict_memlock(4 * MIB);
        let domains = [(); 4].map(|()| Domain::builder(Mlock::new()).build().unwrap());
        let pools = domains.each_ref().map(|domain| Pool::builder(domain).build().unwrap());
        for pool in &pools {
            assert!(take_all(pool, UNIT).len() >= MIB / UNIT);
            assert_eq!(locked_bytes(), 3 * MIB);
        }
        let cache = Cache::builder(&domains[1]).build().unwrap();
        let arena = Arena::anonymous().size(MIB).create().unwrap();
        let attachment = arena.attach(&domains[2]).unwrap();
        cache.get(private_pages(UNIT)).unwrap();
        attachment.hold(&arena.alloc(UNIT).unwrap()).unwrap();
        assert_eq!(locked_bytes(), 3 * MIB);

        // One budget may keep what another has given up. A budget makes room for a new class by
        // giving up its own idle regions.
        pools[0].trim().unwrap();
        drop(pools[0].get(MIB).unwrap());
        for len in [UNIT, 2 * UNIT] {
            drop(take_all(&pools[1], len));
            assert_eq!(pools[1].stats().class_for(len).free() * len, 2 * MIB);
        }
    });
}

#[test]
fn the_default_budget_ignores_a_limit_that_does_not_apply() {
    alone(|| {
        let limit = libc::rlimit { rlim_cur: UNIT as u64, rlim_max: UNIT as u64 };
        // SAFETY: the calls touch no memory but `limit`, and lock pages that stay mapped.
        let exempt = unsafe {
            assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
            libc::mlock(private_pages(MIB).as_ptr().cast(), MIB) == 0
        };
        assert_eq!(Budget::default().limit() > UNIT, exempt);
    });
}

/// With a budget above the memlock limit of 4 MiB, it is the kernel that refuses.
pub fn run_into_the_kernels_limit<R: pinhold::Registrar>(registrar: R) {
    let domain = Domain::builder(registrar).budget(64 * MIB).build().unwrap();
    let pool = Pool::builder(&domain).build().unwrap();
    for len in [UNIT, 2 * UNIT, page()] {
        let buffers = take_all(&pool, len);
        assert!((MIB..=4 * MIB).contains(&(buffers.len() * len)), "{} × {len}", buffers.len());
        let error = pool.get(4 * MIB).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Exhausted);
        for words in ["register 4 MiB", "memlock limit", "may lock 4 MiB", "ulimit -l"] {
            assert_says(&error, words);
        }
    }
    pool.trim().unwrap();
    assert_eq!(domain.budget().pinned(), 0);
}

#[test]
fn idle_slabs_give_way_when_the_kernel_refuses_a_lock() {
    alone(|| {
        restrict_memlock(4 * MIB);
        run_into_the_kernels_limit(Mlock::new());
    });
}

#[test]
fn idle_slabs_give_way_when_the_kernel_refuses_a_fixed_buffer() {
    alone(|| {
        // SAFETY: the call touches no memory. It gives root a user whose limit no other process
        // draws on, and fails for anyone else.
        unsafe { libc::setuid(3_000_000 + std::process::id()) };
        restrict_memlock(4 * MIB);
        let Some(ring) = ring_with(|_| ()) else { return };
        run_into_the_kernels_limit(Uring::new(&ring, 0..1024).unwrap());
    });
}

#[test]
fn a_refused_binding_is_reported_and_harms_nothing() {
    alone(|| {
        refuse_system_calls(&[libc::SYS_mbind]);
        logged();
        let pool = Rig::new(MIB).pool();
        pool.get(UNIT).unwrap().fill(1);
        assert_eq!(pool.stats().unbound_bytes(), UNIT);
        assert_says(&logged(), "is bound to no NUMA node");
    });
}
