//! NUMA nodes, huge pages and verbs.

use std::{io, ptr};

use pinhold::registrar::{Both, Mlock, Uring, Verbs, VerbsKey};
use pinhold::{Access, Buffer, Domain, ErrorKind, HugePages, Pool, PoolBuilder, Registrar};
use pinhold_loopback::{Loopback, VerbsLoopback};
use pinhold_testkit::{Mappings, alone, move_to_node, page, restrict_memlock};

use crate::support::*;

const HUGE: usize = 2 * MIB;

fn locking(budget: usize) -> PoolBuilder<Mlock> {
    Pool::builder(&Domain::builder(Mlock::new()).budget(budget).build().unwrap())
}

/// Asserts that the kernel has every page of these buffers on `node`.
#[track_caller]
fn assert_on<R: Registrar>(buffers: &[Buffer<R>], node: u32) {
    let pages = buffers.iter().flat_map(|buffer| buffer.chunks(page()).map(<[u8]>::as_ptr));
    let pages: Vec<_> = pages.collect();
    let (mut nodes, stay) = (vec![-1i32; pages.len()], ptr::null::<i32>());
    // SAFETY: with no target nodes, the call only fills `nodes`, which is long enough.
    let status = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            0,
            pages.len(),
            pages.as_ptr(),
            stay,
            nodes.as_mut_ptr(),
            0,
        )
    };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());
    nodes.dedup();
    assert_eq!(nodes, [node as i32]);
}

/// The size of this name, in bytes, that `smaps` gives for the mapping that contains `bytes`.
fn smaps(bytes: &[u8], name: &str) -> usize {
    Mappings::detailed().containing(bytes.as_ptr()).size(name)
}

#[test]
#[ignore = "needs the guest"]
fn slabs_land_on_the_calling_threads_node() {
    let pool = locking(256 * MIB).build().unwrap();
    // In later turns, the other node has free buffers of each class.
    for node in [0, 1, 0, 1] {
        on_another_thread(|| {
            move_to_node(node);
            for (count, len) in [(300, KIB), (80, UNIT), (1, 5 * MIB)] {
                assert_on(&take(&pool, count, len), node);
            }
        });
    }
    assert_eq!(pool.stats().unbound_bytes(), 0);
    assert!(pool.stats().classes().iter().all(|class| class.used() == 0));
    pool.trim().unwrap();
    assert_eq!(pool.stats().slabs(), 0);
}

#[test]
#[ignore = "needs the guest"]
fn the_node_is_bound_and_not_left_to_the_first_touch() {
    // The fake touches no page.
    let pool = Pool::builder(&Rig::new(MIB).domain).build().unwrap();
    let mut buffers = on_another_thread(|| (move_to_node(1), take(&pool, 2, UNIT)).1);
    move_to_node(0);
    buffers.iter_mut().for_each(|buffer| buffer.fill(1));
    assert_on(&buffers, 1);
}

#[test]
#[ignore = "needs the guest"]
fn a_stash_keeps_the_buffers_of_its_threads_node() {
    let pool = locking(16 * MIB).build().unwrap();
    on_another_thread(|| {
        move_to_node(1);
        let mut stash = pool.stash(KIB, 8).unwrap();
        stash.put(pool.get(KIB).unwrap());
        assert_eq!(pool.stats().class_for(KIB).used(), 1);
        let far = on_another_thread(|| {
            move_to_node(0);
            pool.get(KIB).unwrap()
        });
        stash.put(far);
        assert_on(&[stash.get().unwrap(), stash.get().unwrap()], 1);
    });
}

#[test]
#[ignore = "needs the guest"]
fn a_buffer_freed_on_another_node_goes_home() {
    let pool = locking(64 * MIB).build().unwrap();
    let far = on_another_thread(|| (move_to_node(1), take(&pool, 256, KIB)).1);
    move_to_node(0);
    drop(far);
    assert_on(&take(&pool, 256, KIB), 0);
}

#[test]
#[ignore = "needs the guest"]
fn another_nodes_buffer_is_better_than_none() {
    let pool = locking(MIB).class(UNIT, 4).temporary(false).build().unwrap();
    on_another_thread(|| (move_to_node(1), take(&pool, 4, UNIT)));
    move_to_node(0);
    assert_on(&[pool.try_get(UNIT).unwrap()], 1);
    assert_eq!(take_all(&pool, UNIT).len(), 4);
}

#[test]
#[ignore = "needs the guest"]
fn slabs_land_on_a_chosen_node() {
    for (node, huge_pages) in [(0, HugePages::Never), (1, HugePages::Auto), (1, HugePages::Always)]
    {
        move_to_node(1 - node);
        let builder = locking(64 * MIB).node(node).huge_pages(huge_pages);
        let pool = builder.preallocate(UNIT, 40).build().unwrap();
        for (count, len) in [(100, KIB), (50, UNIT), (1, 6 * MIB)] {
            assert_on(&take(&pool, count, len), node);
        }
        let _one = pool.get(KIB).unwrap();
        assert_eq!(pool.stats().class_for(KIB).used(), 1);
    }
    assert_fails(locking(MIB).node(2).build(), ErrorKind::InvalidInput, "one of [0, 1]");
}

#[test]
#[ignore = "needs the guest"]
fn huge_pages_are_used_as_the_setting_says() {
    // Returns whether the pages are reserved huge pages, whether they are transparent huge pages,
    // and the pool's `huge_bytes`.
    let huge_bytes = |builder: PoolBuilder<Mlock>, len| {
        let pool = builder.build().unwrap();
        let buffer = pool.get(len).unwrap();
        let set_aside = smaps(&buffer, "KernelPageSize") == HUGE;
        (set_aside, smaps(&buffer, "AnonHugePages") >= HUGE, pool.stats().huge_bytes())
    };
    move_to_node(0);
    let with = |when| locking(64 * MIB).huge_pages(when);
    assert_eq!(huge_bytes(with(HugePages::Always), KIB), (true, false, HUGE));
    assert_eq!(huge_bytes(with(HugePages::Auto), KIB), (false, false, 0));
    assert_eq!(huge_bytes(with(HugePages::Auto), HUGE), (false, true, HUGE));
    assert_eq!(huge_bytes(with(HugePages::Auto).preallocate(KIB, 2048), KIB), (false, true, HUGE));
    assert_eq!(huge_bytes(with(HugePages::Never), HUGE), (false, false, 0));
    assert_eq!(huge_bytes(locking(8 * MIB).huge_pages(HugePages::Always), HUGE), (false, false, 0));
}

#[test]
#[ignore = "needs the guest"]
fn more_huge_pages_than_are_set_aside_are_transparent_ones() {
    let pool = locking(512 * MIB).huge_pages(HugePages::Always).build().unwrap();
    let buffer = pool.get(65 * HUGE).unwrap();
    assert!(smaps(&buffer, "KernelPageSize") == page() && smaps(&buffer, "AnonHugePages") > 0);
}

fn nic_domain() -> (VerbsLoopback, Domain<Verbs>) {
    let verbs = Verbs::open_first().unwrap();
    (VerbsLoopback::new(&verbs).unwrap(), Domain::builder(verbs).budget(64 * MIB).build().unwrap())
}

#[test]
#[ignore = "needs the guest"]
fn a_nic_reaches_buffers_and_explicit_memory() {
    let (mut nic, domain) = nic_domain();
    let pool = Pool::builder(&domain).class(KIB, 2).class(HUGE, 1).build().unwrap();
    for mut buffer in [1, KIB, KIB, UNIT, HUGE + 1].map(|len| pool.get(len).unwrap()) {
        assert_reaches_buffer(&mut nic, &domain, &mut buffer);
    }
    let mut memory = domain.register(vec![0u8; 5000]).unwrap();
    let hold = find(&domain, &memory).unwrap();
    assert_reaches(&mut nic, &mut memory, hold.key());
}

#[test]
#[ignore = "needs the guest"]
fn the_callers_own_memory_region_is_adopted_and_left_as_it_is() {
    let (mut nic, domain) = nic_domain();
    let (bytes, access) = (private_pages(UNIT), Access::LOCAL_WRITE);
    let start = ptr::NonNull::from(&mut *bytes).cast();
    // SAFETY: the pages stay mapped, and the region is never deregistered.
    let (own, adopted) = unsafe {
        assert_fails(VerbsKey::from_mr(ptr::null_mut()), ErrorKind::InvalidInput, "null");
        let own = domain.registrar().register(start, UNIT, access).unwrap();
        let key = VerbsKey::from_mr(own.mr()).unwrap();
        (own, domain.adopt(start, UNIT, access, key).unwrap())
    };
    let hold = find(&domain, &bytes[5..9]).unwrap();
    assert_reaches(&mut nic, bytes, hold.key());
    assert_eq!((hold.key().rkey(), domain.budget().pinned()), (own.rkey(), 0));
    drop(hold);
    adopted.deregister().unwrap();
    assert_reaches(&mut nic, bytes, &own);
}

#[test]
#[ignore = "needs the guest"]
fn a_peer_has_only_the_access_that_its_pool_gives() {
    let (mut nic, domain) = nic_domain();
    let builder = || Pool::builder(&domain);
    // SAFETY: no reference to the bytes is alive while the peer writes.
    let writable = unsafe { builder().access(Access::REMOTE_WRITE) };
    for (builder, expected) in [
        (builder(), [false, false]),
        (builder().remote_read(), [true, false]),
        (writable, [false, true]),
    ] {
        let pool = builder.build().unwrap();
        let mut buffer = pool.get(4).unwrap();
        buffer.copy_from_slice(b"ours");
        let (start, rkey) = (buffer.as_mut_ptr(), buffer.key().rkey());
        let read = nic.read_as_peer(start, 4, rkey).is_ok_and(|seen| seen == b"ours");
        let _ = nic.write_as_peer(start, rkey, b"peer");
        assert_eq!([read, *buffer == *b"peer"], expected);
        drop((buffer, pool));
        assert!(nic.read_as_peer(start, 4, rkey).is_err(), "the key outlives its pool");
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_nic_and_a_ring_share_one_buffer() {
    let (verbs, mut ring) = (Verbs::open_first().unwrap(), ring_with(|_| ()).unwrap());
    let mut nic = VerbsLoopback::new(&verbs).unwrap();
    let both = Both::new(verbs, Uring::new(&ring, 0..8).unwrap()).unwrap();
    let pool = Pool::builder(&Domain::builder(both).build().unwrap()).build().unwrap();
    let mut buffer = pool.get(5).unwrap();
    let start = buffer.as_mut_ptr();
    // SAFETY: the buffer is ours, and nothing refers to its bytes.
    unsafe { ring.write(start, &buffer.key().1, b"hello") }.unwrap();
    assert_eq!(nic.read(start, 5, &buffer.key().0).unwrap(), b"hello");
}

#[test]
#[ignore = "needs the guest"]
fn a_nic_names_the_memlock_limit() {
    alone(|| {
        let verbs = Verbs::open_first().unwrap();
        restrict_memlock(4 * MIB);
        crate::kernel::run_into_the_kernels_limit(verbs);
    });
}
