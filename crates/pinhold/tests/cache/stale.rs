//! Never stale: after every way of replacing pages, a real device must see the new ones.

use std::collections::HashSet;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{io, ptr, slice, thread};

use libc::{MAP_FIXED, MREMAP_FIXED, MREMAP_MAYMOVE};
use pinhold::{ErrorKind, Registrar};
use pinhold_testkit::{alone, in_child, refuse_system_calls};

use crate::support::{PRIVATE, Pages, Rig, can_watch, eventually, map, page};

const COUNT: usize = 4;
/// Leaves new pages in at least a part of `len` bytes at `start`.
type Way = (&'static str, unsafe fn(start: *mut u8, len: usize));

/// # Safety
///
/// The range is the caller's, and nothing refers to it.
unsafe fn advise(start: *mut u8, len: usize, advice: libc::c_int) {
    // SAFETY: by the contract.
    let done = unsafe { libc::madvise(start.cast(), len, advice) } == 0;
    // An older kernel that lacks the advice replaces nothing.
    assert!(done || io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL));
}

#[allow(clippy::undocumented_unsafe_blocks)] // Each is called on pages that nothing refers to.
const WAYS: &[Way] = &[
    ("munmap", |start, len| unsafe {
        libc::munmap(start.cast(), len);
        map(start, len, PRIVATE | libc::MAP_FIXED_NOREPLACE, -1);
    }),
    ("a partial munmap", |start, _| unsafe {
        libc::munmap(start.add(page()).cast(), page());
        map(start.add(page()), page(), PRIVATE | libc::MAP_FIXED_NOREPLACE, -1);
    }),
    ("a raw munmap", |start, len| unsafe {
        libc::syscall(libc::SYS_munmap, start, len);
        map(start, len, PRIVATE | libc::MAP_FIXED_NOREPLACE, -1);
    }),
    ("MAP_FIXED", |start, _| unsafe {
        map(start.add(page()), page(), PRIVATE | MAP_FIXED, -1);
    }),
    ("a shared MAP_FIXED", |start, len| unsafe {
        map(start, len, libc::MAP_SHARED | libc::MAP_ANONYMOUS | MAP_FIXED, -1);
    }),
    ("mremap from it", |start, len| unsafe {
        let other = Pages::untracked(COUNT);
        assert_eq!(
            libc::mremap(start.cast(), len, len, MREMAP_MAYMOVE | MREMAP_FIXED, other.start),
            other.start.cast()
        );
        map(start, len, PRIVATE | libc::MAP_FIXED_NOREPLACE, -1);
    }),
    ("MREMAP_DONTUNMAP", |start, len| unsafe {
        let (other, flags) =
            (Pages::untracked(COUNT), MREMAP_MAYMOVE | MREMAP_FIXED | libc::MREMAP_DONTUNMAP);
        assert_eq!(libc::mremap(start.cast(), len, len, flags, other.start), other.start.cast());
    }),
    ("mremap onto it", |start, len| unsafe {
        let other = map(ptr::null_mut(), len, PRIVATE, -1);
        assert_eq!(
            libc::mremap(other.cast(), len, len, MREMAP_MAYMOVE | MREMAP_FIXED, start),
            start.cast()
        );
    }),
    ("shrinking and growing it", |start, len| unsafe {
        assert_eq!(libc::mremap(start.cast(), len, page(), 0), start.cast());
        assert_eq!(libc::mremap(start.cast(), page(), len, 0), start.cast());
    }),
    ("MADV_DONTNEED", |start, _| unsafe { advise(start.add(page()), page(), libc::MADV_DONTNEED) }),
    ("MADV_DONTNEED_LOCKED", |start, len| unsafe {
        advise(start, len, libc::MADV_DONTNEED_LOCKED)
    }),
    ("MADV_FREE", |start, len| unsafe {
        advise(start, len, libc::MADV_FREE);
        advise(start, len, libc::MADV_PAGEOUT);
    }),
];

fn mappings<R: Registrar>(rig: &mut Rig<R>, watching: bool) {
    // The library's threads start and get to work here, so that they fill none of the holes below.
    rig.assert_current(&mut Pages::untracked(1), "mmap");
    rig.domain.maintain().unwrap();
    let before = rig.cache.stats().invalidations();
    rig.assert_current(&mut Pages::tracked(1), "mmap");
    eventually("the reaper ran", || rig.cache.stats().invalidations() > before);
    for &(way, replace) in WAYS {
        let mut memory = Pages::untracked(COUNT);
        // The second round finds the memory as the first has left it.
        for round in 0..2 {
            rig.assert_current(&mut memory, "mmap");
            let hits = rig.cache.stats().watched_hits();
            rig.assert_current(&mut memory, "a hit");
            if watching && round == 0 {
                assert!(rig.cache.stats().watched_hits() > hits, "{way} has no entry to outdate");
            }
            // SAFETY: nothing refers to the pages.
            unsafe { replace(memory.start, memory.len()) };
            rig.assert_current(&mut memory, way);
        }
    }
}

fn program_break<R: Registrar>(rig: &mut Rig<R>) {
    let len = COUNT * page();
    // SAFETY: this thread's `malloc` does not use the break, and the harness's is asleep.
    unsafe {
        libc::sbrk(libc::sbrk(0).align_offset(page()) as isize);
        let start = libc::sbrk(0);
        for _ in 0..3 {
            assert_eq!(libc::sbrk(len as isize), start);
            rig.assert_current(slice::from_raw_parts_mut(start.cast(), len), "brk");
            libc::sbrk(-(len as isize));
        }
    }
}

/// userfaultfd would miss these, so the memory must not be watched in the first place.
fn shared_memory<R: Registrar>(rig: &mut Rig<R>) {
    let len = COUNT * page();
    // SAFETY: all of it is made here, and nothing refers to pages while they are replaced.
    unsafe {
        let file = OwnedFd::from_raw_fd(libc::memfd_create(c"stale".as_ptr(), libc::MFD_CLOEXEC));
        let fd = file.as_raw_fd();
        assert_eq!(libc::ftruncate(fd, len as i64), 0);
        for flags in [libc::MAP_SHARED, libc::MAP_PRIVATE] {
            let mut memory = Pages::with(COUNT, flags, fd);
            rig.assert_current(&mut memory, "mapping a file");
            let punch = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            assert_eq!(libc::fallocate(fd, punch, 0, len as i64), 0);
            rig.assert_current(&mut memory, "punching a hole");
            assert_eq!((libc::ftruncate(fd, 0), libc::ftruncate(fd, len as i64)), (0, 0));
            rig.assert_current(&mut memory, "truncating");
        }
        let mut start = ptr::null_mut();
        for _ in 0..2 {
            let segment = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
            start = libc::shmat(segment, start, 0);
            assert_eq!(libc::shmctl(segment, libc::IPC_RMID, ptr::null_mut()), 0);
            let bytes = slice::from_raw_parts_mut(start.cast(), len);
            // Linux 6.1's io_uring takes no System V memory, and so can have no stale key for it.
            match rig.cache.get(bytes).map(drop) {
                Ok(()) => rig.assert_current(bytes, "shmdt"),
                Err(error) => pinhold_testkit::assert_says(&error, "Operation not supported"),
            }
            assert_eq!(libc::shmdt(start), 0);
        }
    }
}

/// What no witness sees, `invalidate` mends. This also shows that these tests can fail.
fn unseen<R: Registrar>(rig: &mut Rig<R>) {
    let mut memory = Pages::tracked(COUNT);
    rig.assert_current(&mut memory, "declaring");
    // SAFETY: nothing refers to the pages. It breaks the declaration's promise, on purpose.
    unsafe { advise(memory.start, memory.len(), libc::MADV_DONTNEED) };
    assert!(!rig.device_sees(&mut memory));
    rig.cache.invalidate(memory.as_ptr_range()).unwrap();
    rig.assert_current(&mut memory, "invalidate");
    // SAFETY: as above.
    unsafe { advise(memory.start, memory.len(), libc::MADV_DONTNEED) };
    memory.track();
    rig.assert_current(&mut memory, "declaring it anew");
}

fn heap<R: Registrar>(rig: &mut Rig<R>) {
    // SAFETY: these only make `malloc` give pages back to the kernel at once.
    let give_back =
        || unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) + libc::malloc_trim(0) };
    for len in [100, 3000, 5000, 40_000, 200_000] {
        let (mut starts, mut c_starts) = (HashSet::new(), HashSet::new());
        for _ in 0..8 {
            let mut block = vec![0; len];
            starts.insert(block.as_ptr());
            rig.assert_current(&mut block, "dropping a Vec");
            for len in [2 * len, len / 2, len] {
                block.resize(len, 0);
                block.shrink_to_fit();
                give_back();
                starts.insert(block.as_ptr());
                rig.assert_current(&mut block, "resizing a Vec");
            }
            drop(block);
            give_back();
        }
        for _ in 0..8 {
            // SAFETY: the block is used only up to its size, and is written before it is read.
            unsafe {
                let mut block = libc::calloc(len, 1);
                c_starts.insert(block);
                rig.assert_current(slice::from_raw_parts_mut(block.cast(), len), "free");
                for len in [2 * len, len / 2, len] {
                    block = libc::realloc(block, len);
                    block.write_bytes(0, len);
                    c_starts.insert(block);
                    give_back();
                    rig.assert_current(slice::from_raw_parts_mut(block.cast(), len), "realloc");
                }
                libc::free(block);
            }
            give_back();
        }
        assert!(
            starts.len() < 32 && c_starts.len() < 32,
            "no block of {len} came at an old address"
        );
    }
}

/// The C library keeps an ended thread's stack for the next thread, but drops its pages.
fn stacks<R: Registrar>(rig: &mut Rig<R>) {
    let mut starts = HashSet::new();
    for _ in 0..6 {
        let on_the_stack = || {
            let mut bytes = [0; 200_000];
            rig.assert_current(&mut bytes, "a thread's end");
            bytes.as_ptr().addr()
        };
        starts.insert(thread::scope(|scope| scope.spawn(on_the_stack).join().unwrap()));
    }
    assert!(starts.len() < 6, "no stack was used again");
}

fn fork<R: Registrar>(rig: &mut Rig<R>, new_rig: fn() -> Option<Rig<R>>) {
    let (mut untracked, mut tracked) = (Pages::untracked(COUNT), vec![0; 50_000]);
    let mut read_only = Pages::tracked(COUNT);
    for memory in [&mut untracked[..], &mut tracked] {
        rig.assert_current(memory, "allocating");
    }
    // Pages that were never written, and so are the kernel's shared zero page until they are pinned.
    drop(rig.cache.get(&read_only).unwrap());
    in_child(|| {
        let mut own = new_rig().unwrap();
        for memory in [&mut untracked[..], &mut tracked] {
            own.assert_current(memory, "fork, in the child");
            assert_eq!(rig.cache.get(memory).unwrap_err().kind(), ErrorKind::Forked);
        }
        assert_eq!(rig.cache.flush().unwrap_err().kind(), ErrorKind::Forked);
        // SAFETY: the child never returns to the code that would drop it again.
        drop(unsafe { ptr::read(rig) });
        mappings(&mut own, false);
    });
    for memory in [&mut untracked[..], &mut tracked, &mut read_only] {
        rig.assert_current(memory, "fork, in the parent");
    }
}

fn every_way<R: Registrar>(new_rig: fn() -> Option<Rig<R>>, watching: bool) {
    alone(|| {
        if !watching {
            refuse_system_calls(&[libc::SYS_userfaultfd]);
        }
        let Some(mut rig) = new_rig().filter(|_| !watching || can_watch()) else { return };
        mappings(&mut rig, watching);
        program_break(&mut rig);
        shared_memory(&mut rig);
        unseen(&mut rig);
        heap(&mut rig);
        stacks(&mut rig);
        fork(&mut rig, new_rig);
        assert_eq!(rig.cache.stats().watched_hits() > 0, watching);
        rig.cache.flush().unwrap();
        assert_eq!(rig.domain.budget().pinned(), 0);
    });
}

#[test]
fn io_uring() {
    every_way(Rig::ring, true);
}

#[test]
fn io_uring_without_userfaultfd() {
    every_way(Rig::ring, false);
}

#[test]
#[ignore = "needs the guest"]
fn guest_io_uring() {
    every_way(Rig::ring, true);
}

#[test]
#[ignore = "needs the guest"]
fn guest_verbs() {
    every_way(Rig::verbs, true);
}

#[test]
#[ignore = "needs the guest"]
fn guest_verbs_without_userfaultfd() {
    every_way(Rig::verbs, false);
}

#[cfg(feature = "cuda")]
mod cuda {
    use pinhold::registrar::Cuda;
    use pinhold_testkit::FakeCuda;

    use super::*;
    use crate::cuda_copies::Copies;
    use crate::support::fill_fresh;

    fn with_rig(registrar: fn(Cuda) -> Cuda, test: fn(&mut Rig<Cuda>, FakeCuda)) {
        alone(|| {
            let fake = FakeCuda::load().and_then(FakeCuda::hold_pages).filter(|_| can_watch());
            let Some(fake) = fake else { return };
            let mut rig = Rig::new(registrar(Cuda::open(0).unwrap()), Copies::new(fake));
            test(&mut rig, fake);
            rig.cache.flush().unwrap();
            assert_eq!((rig.domain.budget().pinned(), fake.get(c"REGISTERED")), (0, 0));
        });
    }

    #[test]
    fn with_caching() {
        // SAFETY: the test copies only what it holds.
        let caching = |cuda: Cuda| unsafe { cuda.allow_caching() };
        with_rig(caching, |rig, _| {
            mappings(rig, true);
            program_break(rig);
            shared_memory(rig);
            unseen(rig);
            heap(rig);
            stacks(rig);
        });
    }

    /// The copy without a hold comes at once, so a reaper would be too late for it.
    #[test]
    fn by_default_the_programs_own_copies_are_never_stale_either() {
        with_rig(
            |cuda| cuda,
            |rig, fake| {
                for &(way, replace) in WAYS {
                    let mut memory = Pages::untracked(COUNT);
                    rig.assert_current(&mut memory, "mmap");
                    // SAFETY: nothing refers to the pages.
                    unsafe { replace(memory.start, memory.len()) };
                    fill_fresh(&mut memory);
                    assert!(!fake.copies_pinned(&memory), "after {way}");
                    rig.assert_current(&mut memory, way);
                }
                heap(rig);
            },
        );
    }
}
