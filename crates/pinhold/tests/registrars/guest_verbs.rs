use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, ptr, thread};

use pinhold::registrar::{Verbs, VerbsKey};
use pinhold::{Access, Arena, Cache, Domain, ErrorKind, Pool, Registrar};
use pinhold_loopback::{Address, Local, Loopback, QueuePair, Remote};
use pinhold_testkit::{alone_with_alarm, logged, open_descriptors, pretend_an_old_kernel};

use crate::rigs::verbs_loopback;
use crate::support::{
    Memory, assert_says, in_child, open_verbs, page, pages, restrict_memlock, without_forks,
};

#[test]
#[ignore = "needs the guest"]
fn opens_a_device_by_name() {
    let devices = without_forks(Verbs::devices).unwrap();
    assert_eq!(without_forks(|| Verbs::open("rxe0")).unwrap().device(), &devices[0]);
    assert_eq!((devices[0].name(), devices[0].numa_node()), ("rxe0", None));
    let error = without_forks(|| Verbs::open("mlx5_9\n")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert_says(&error, r#"named "mlx5_9\n". Use one of ["rxe0"]"#);
}

#[test]
#[ignore = "needs the guest"]
fn closes_the_device_with_its_last_clone() {
    in_child(|| {
        let before = open_descriptors();
        let clone = open_verbs().clone();
        Memory::new(1).pin(&clone, 0..1).end();
        assert!(open_descriptors() > before);
        drop(clone);
        assert_eq!(open_descriptors(), before);
    });
}

#[test]
#[ignore = "needs the guest"]
fn adopts_a_protection_domain_and_never_frees_it() {
    let (theirs, keep_alive) = (open_verbs(), Arc::new(()));
    // SAFETY: `theirs` outlives the registrar.
    let adopted = unsafe { Verbs::from_pd(theirs.pd(), keep_alive.clone()) }.unwrap();
    assert_eq!((adopted.context(), adopted.device()), (theirs.context(), theirs.device()));
    let region = Memory::new(1).pin(&adopted, pages(0..1));
    // SAFETY: an `ibv_mr` begins with its context, its protection domain and its address.
    let head = unsafe { region.key.mr().cast::<[usize; 3]>().read() };
    assert_eq!(head, [theirs.context().addr(), theirs.pd().addr(), region.start.addr().get()]);
    region.assert_reached_by(&mut pinhold_loopback::VerbsLoopback::new(&theirs).unwrap());
    region.end();
    assert_eq!(Arc::strong_count(&keep_alive), 2);
    drop(adopted);
    assert_eq!(Arc::strong_count(&keep_alive), 1);
    Memory::new(1).pin(&theirs, 0..1).end();
    // SAFETY: null is allowed.
    assert_says(&unsafe { Verbs::from_pd(ptr::null_mut(), ()) }.unwrap_err(), "null");
}

#[test]
#[ignore = "needs the guest"]
fn grants_exactly_the_access_that_was_asked() {
    let ((verbs, mut device), memory) = (verbs_loopback(), Memory::new(1));
    for (access, expected) in [
        (Access::LOCAL_READ, [false, false, false]),
        (Access::LOCAL_WRITE, [true, false, false]),
        (Access::REMOTE_READ, [false, true, false]),
        (Access::REMOTE_WRITE, [true, false, true]),
        (Access::REMOTE_ATOMIC, [true, false, false]),
        (Access::REMOTE_READ | Access::REMOTE_WRITE | Access::RELAXED_ORDERING, [true; 3]),
    ] {
        let region = memory.register(&verbs, 8..12, access).unwrap();
        let (start, rkey) = (region.start.as_ptr(), region.key.rkey());
        // SAFETY: nothing refers to the memory.
        let local_write = unsafe { device.write(start, &region.key, b"near") }.is_ok();
        let bytes = region.fill();
        let peer_read = device.read_as_peer(start, 4, rkey).is_ok_and(|seen| seen == bytes);
        let _ = device.write_as_peer(start, rkey, b"peer");
        let peer_write = region.bytes() == b"peer";
        assert_eq!([local_write, peer_read, peer_write], expected, "{access:?}");
        region.end();
        assert!(device.read_as_peer(start, 4, rkey).is_err(), "an ended key still works");
    }
}

#[test]
#[ignore = "needs the guest"]
fn takes_read_only_memory_for_reading_alone() {
    let ((verbs, mut device), memory) = (verbs_loopback(), Memory::new(1));
    let written = memory.pin(&verbs, pages(0..1));
    let bytes = written.fill();
    written.end();
    memory.make_read_only();
    assert_says(&memory.refusal(&verbs, pages(0..1)), "writable");
    let region = memory.register(&verbs, pages(0..1), Access::LOCAL_READ).unwrap();
    assert!(region.seen_by(&mut device) == bytes);
    region.end();
}

#[test]
#[ignore = "needs the guest"]
fn any_memlock_limit_means_no_room() {
    for limit in [0, page()] {
        in_child(|| {
            let verbs = open_verbs();
            restrict_memlock(limit);
            let error = Memory::new(2).refusal(&verbs, pages(0..2));
            assert_eq!(error.kind(), io::ErrorKind::OutOfMemory);
        });
    }
}

/// Connects to whoever does the same at the other end of `socket`, and runs `work`. Gives the four
/// bytes that this side's region ends with, then those that the peer's began with.
fn meet(
    mut socket: &UnixStream,
    access: Access,
    work: impl FnOnce(&mut QueuePair, Local, Remote),
) -> Vec<u8> {
    let verbs = open_verbs();
    let region = Memory::new(1).register(&verbs, 0..4, access).unwrap();
    let mut end = QueuePair::new(&verbs).unwrap();
    let mut swap = |ours: &[u8]| {
        let mut theirs = vec![0; ours.len()];
        socket.write_all(ours).and_then(|()| socket.read_exact(&mut theirs)).unwrap();
        theirs
    };
    let peer = swap(&end.address().to_bytes());
    end.connect(Address::from_bytes(peer.try_into().unwrap())).unwrap();
    let bytes = region.fill();
    let address = swap(&(region.start.addr().get() as u64).to_be_bytes()).try_into().unwrap();
    let rkey = swap(&region.key.rkey().to_be_bytes()).try_into().unwrap();
    let remote = Remote::new(u64::from_be_bytes(address), u32::from_be_bytes(rkey));
    let theirs = swap(&bytes);
    work(&mut end, Local::new(region.start.as_ptr(), 4, &region.key), remote);
    swap(&[0]);
    [region.bytes(), theirs].concat()
}

#[test]
#[ignore = "needs the guest"]
fn connects_two_processes() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            in_child(|| {
                meet(&theirs, Access::REMOTE_READ, |_, _, _| ());
            });
        });
        let both = meet(&ours, Access::LOCAL_WRITE, |end, local, remote| {
            // SAFETY: nothing refers to the memory.
            unsafe { end.read(7, local, remote) }.unwrap();
            assert_eq!(end.wait().unwrap().id, 7);
        });
        assert_eq!(both[..4], both[4..]);
    });
}

#[test]
#[ignore = "needs the guest"]
fn an_old_kernel_gets_a_warning_about_fork() {
    alone_with_alarm(|| {
        logged();
        Verbs::open_first().unwrap();
        assert_eq!(logged(), "");
        pretend_an_old_kernel();
        Verbs::open_first().unwrap();
        assert_says(&logged(), "RDMAV_FORK_SAFE=1");
    });
}

/// A registrar of the program's own that goes through libibverbs, as a registrar on UCX does.
struct Wrapped(Verbs);

impl Registrar for Wrapped {
    type Key = VerbsKey;

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<VerbsKey> {
        // SAFETY: the caller keeps the same contract.
        unsafe { self.0.register(start, len, access) }
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: VerbsKey) -> io::Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe { self.0.deregister(start, len, key) }
    }
}

fn ibv_fork_init() {
    // SAFETY: the library is safe to load, and the function has that type.
    unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        let function = libc::dlvsym(library, c"ibv_fork_init".as_ptr(), c"IBVERBS_1.1".as_ptr());
        assert_eq!(std::mem::transmute::<*mut libc::c_void, extern "C" fn() -> i32>(function)(), 0);
    }
}

/// Whether a forked child has the page at `start`.
fn is_inherited(start: *const u8) -> bool {
    let start = start.map_addr(|address| address / page() * page()).cast_mut();
    // SAFETY: the call changes nothing.
    let is_mapped = || assert_eq!(unsafe { libc::msync(start.cast(), 1, libc::MS_ASYNC) }, 0);
    std::panic::catch_unwind(|| in_child(is_mapped)).is_ok()
}

fn children_get_all_memory<R: Registrar<Key = VerbsKey>>(verbs: &Verbs, registrar: R) {
    let domain = Domain::builder(registrar).build().unwrap();
    let (cache, pool) = (Cache::builder(&domain).build().unwrap(), Pool::builder(&domain).build());
    let arena = Arena::anonymous().size(4 << 20).create().unwrap();
    let _attachment = arena.attach(&domain).unwrap();
    let (buffer, registered) =
        (pool.unwrap().get(8).unwrap(), domain.register(vec![3; 8]).unwrap());
    let mut remembered = vec![1u8; 100_000];
    cache.get(&remembered).unwrap();
    in_child(|| {
        arena.put("key", [remembered[50_000], buffer[0], registered[0]]).unwrap();
    });
    assert_eq!(*arena.get("key").unwrap().unwrap(), [1, 0, 3]);

    // The parent's key still reaches the parent's pages.
    remembered.fill(2);
    let source = cache.get(&remembered[..4000]).unwrap();
    let mut device = pinhold_loopback::VerbsLoopback::new(verbs).unwrap();
    assert_eq!(device.read(source.as_ptr(), 4000, source.key()).unwrap(), [2; 4000]);
    assert_eq!(cache.stats().misses(), 1);
    // The loopback registers heap pages without a domain, so children lack them while it lives.
    drop(device);

    // No fork may come between a registration and the undoing of its `MADV_DONTFORK`.
    let (busy, done) = (vec![4u8; 1 << 20], AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                drop((cache.get(&busy).unwrap(), cache.flush()));
            }
        });
        let always = (0..40).all(|_| is_inherited(&busy[500_000]));
        done.store(true, SeqCst);
        assert!(always);
    });
}

#[test]
#[ignore = "needs the guest"]
fn after_ibv_fork_init_a_child_still_has_all_memory() {
    alone_with_alarm(|| {
        ibv_fork_init();
        let verbs = open_verbs();
        let memory = Memory::new(1);
        let _behind_our_back = memory.pin(&verbs, 0..1);
        if is_inherited(memory.at(0).as_ptr()) {
            return pinhold_testkit::skip("this libibverbs ignores a needless ibv_fork_init");
        }
        children_get_all_memory(&verbs, verbs.clone());
        children_get_all_memory(&verbs, Wrapped(verbs.clone()));

        // Another library registers a block.
        let arena = Arena::anonymous().size(1 << 20).create().unwrap();
        let block = arena.alloc(64).unwrap();
        // SAFETY: the device is never told to use it.
        unsafe { verbs.register(NonNull::from(&block[0]), 64, Access::LOCAL_READ) }.unwrap();
        in_child(|| arena.check().unwrap());
    });
}

#[test]
#[ignore = "needs the guest"]
fn without_it_the_programs_own_mark_stays() {
    alone_with_alarm(|| {
        let (memory, domain) = (Memory::new(1), Domain::builder(open_verbs()).build().unwrap());
        // SAFETY: the advice changes no contents, and the page stays mapped.
        let _registration = unsafe {
            assert_eq!(libc::madvise(memory.at(0).as_ptr().cast(), page(), libc::MADV_DONTFORK), 0);
            domain.register_raw(memory.at(0), page(), Access::LOCAL_WRITE).unwrap()
        };
        assert!(!is_inherited(memory.at(0).as_ptr()));
    });
}
