//! Which witness each kind of memory gets, and that freed memory is let go.

use std::alloc::{GlobalAlloc, Layout, System};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::slice;

use pinhold::{Access, CacheStats, TrackedRange, TrackingAllocator};
use pinhold_testkit::{
    alone, assert_says, in_child, logged, pretend_an_old_kernel, refuse_system_calls,
};

use crate::support::{
    PRIVATE, Pages, can_watch, eventually, fake_cache, key_id, open_userfaultfd, page, userfaultfds,
};

/// The statistics of a new cache after three requests for `bytes`.
fn thrice(bytes: &[u8]) -> CacheStats {
    let (fake, cache) = fake_cache();
    (0..3).for_each(|_| drop(cache.get(bytes).unwrap()));
    assert_eq!(fake.live().len(), cache.stats().regions());
    cache.stats()
}

#[test]
fn each_kind_of_memory_gets_the_best_witness() {
    alone(|| {
        assert_eq!(thrice(&vec![0; 4096]).tracked_hits(), 2);
        assert_eq!(thrice(&Pages::tracked(1)).tracked_hits(), 2);
        if !can_watch() {
            return;
        }
        let on_the_stack = [0; 100];
        for bytes in [&Pages::untracked(3)[..], &on_the_stack, &vec![0; 4095]] {
            let stats = thrice(bytes);
            assert_eq!((stats.misses(), stats.watched_hits()), (1, 2));
            assert_says(&stats.advice().unwrap(), "TrackingAllocator");
        }
        let file = tempfile::tempfile().unwrap();
        file.set_len(page() as u64).unwrap();
        let shared_anonymous = (libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1);
        let fd = file.as_raw_fd();
        for (flags, fd) in [shared_anonymous, (libc::MAP_SHARED, fd), (libc::MAP_PRIVATE, fd)] {
            let mut pages = Pages::with(1, flags, fd);
            let stats = thrice(&pages);
            assert_eq!((stats.uncached_not_private(), stats.regions()), (3, 0));
            assert_says(&stats.advice().unwrap(), "TrackedRange");
            pages.track();
            assert_eq!(thrice(&pages).tracked_hits(), 2);
        }
    });
}

/// A GPU's driver reserves addresses with such a mapping, and changes the memory behind them
/// without an event.
#[test]
fn addresses_that_the_processor_cannot_reach_are_uncached() {
    alone(|| {
        if !can_watch() {
            return;
        }
        let ((_fake, cache), pages) = (fake_cache(), Pages::untracked(1));
        // SAFETY: the page is this test's, and neither it nor the fake touches it.
        unsafe {
            assert_eq!(libc::mprotect(pages.start.cast(), page(), libc::PROT_NONE), 0);
            (0..3).for_each(|_| drop(cache.get_raw(pages.start, 1, Access::LOCAL_READ).unwrap()));
        }
        assert_eq!((cache.stats().uncached_not_private(), cache.stats().regions()), (3, 0));
    });
}

#[test]
fn watched_memory_that_is_then_declared_gets_the_fast_hit() {
    alone(|| {
        let ((fake, cache), mut memory) = (fake_cache(), Pages::untracked(2));
        key_id(&cache, &memory);
        memory.track();
        (0..3).for_each(|_| drop(cache.get(&memory).unwrap()));
        assert_eq!((cache.stats().tracked_hits(), fake.live().len()), (2, 1));
    });
}

#[test]
fn without_userfaultfd_untracked_memory_is_uncached() {
    alone(|| {
        refuse_system_calls(&[libc::SYS_userfaultfd]);
        let stats = thrice(&Pages::untracked(1));
        assert_eq!((stats.uncached_no_userfaultfd(), stats.hits()), (3, 0));
        assert_says(&stats.advice().unwrap(), "pinhold doctor");
        assert_eq!(thrice(&vec![0; 5000]).tracked_hits(), 2);
    });
}

#[test]
fn so_it_is_on_an_old_kernel_which_is_reported() {
    alone(|| {
        logged();
        pretend_an_old_kernel();
        assert_eq!(thrice(&Pages::untracked(1)).uncached_no_userfaultfd(), 3);
        assert_says(&logged(), "only from Linux 5.15");
    });
}

#[test]
fn a_mapping_that_has_another_userfaultfd_is_uncached() {
    alone(|| {
        if !can_watch() {
            return;
        }
        let memory = Pages::untracked(1);
        let mut register = [memory.start as u64, page() as u64, 2, 0];
        let request = libc::_IOWR::<[u64; 4]>(0xAA, 0);
        // SAFETY: the argument has the layout of `uffdio_register`.
        assert_eq!(unsafe { libc::ioctl(open_userfaultfd(), request, &raw mut register) }, 0);
        assert_eq!(thrice(&memory).uncached_watch_refused(), 3);
    });
}

#[test]
fn a_watched_mapping_can_still_grow() {
    alone(|| {
        let ((_, cache), mut memory) =
            (fake_cache(), std::mem::ManuallyDrop::new(Pages::untracked(8)));
        memory.fill(5);
        key_id(&cache, memory.pages(2..3));
        // SAFETY: the pages are ours, and `memory` is not used again.
        let grown = unsafe {
            libc::mremap(memory.start.cast(), memory.len(), 1 << 26, libc::MREMAP_MAYMOVE)
        };
        assert_ne!(grown, libc::MAP_FAILED);
    });
}

#[test]
fn freed_memory_is_released_though_nobody_calls_the_cache() {
    alone(|| {
        let (fake, cache) = fake_cache();
        let mut all: Vec<Box<dyn std::ops::Deref<Target = [u8]>>> =
            vec![Box::new(vec![0; 5000]), Box::new(vec![0; 1 << 20]), Box::new(Pages::tracked(2))];
        if can_watch() {
            all.push(Box::new(Pages::untracked(2)));
        }
        all.iter()
            .for_each(|memory| drop([cache.get(memory).unwrap(), cache.get(memory).unwrap()]));
        let count = all.len();
        while all.pop().is_some() {
            eventually("the region was deregistered", || fake.live().len() == all.len());
        }
        assert_eq!(cache.stats().invalidations(), count as u64);
    });
}

#[test]
fn more_frees_than_the_log_holds_are_all_released() {
    alone(|| {
        let (fake, cache) = fake_cache();
        let watched = can_watch();
        let memory =
            |index| if watched && index % 2 == 0 { Pages::untracked(1) } else { Pages::tracked(1) };
        let mut all: Vec<_> = (0..10_000).map(memory).collect();
        all.iter().for_each(|pages| drop(cache.get(pages).unwrap()));
        // The reaper is held up in its first deregistration until everything else is freed.
        let gate = std::sync::Arc::new(std::sync::Mutex::new(()));
        let (closed, for_hook) = (gate.lock().unwrap(), gate.clone());
        fake.on_call(move |_| for_hook.lock().map(drop).map_err(|_| std::io::Error::other("")));
        let kept = all.pop().unwrap();
        drop(all);
        drop(closed);
        eventually("all were deregistered", || fake.live().len() == 1);
        assert!(fake.live()[0].covers(&kept));
    });
}

#[test]
fn a_failed_realloc_leaves_the_block_tracked() {
    let (heap, layout) = (TrackingAllocator::new(System), Layout::new::<[u8; 8192]>());
    // SAFETY: the block is allocated, used and freed with one layout.
    unsafe {
        let block = heap.alloc_zeroed(layout);
        assert!(std::hint::black_box(heap.realloc(block, layout, 1 << 60)).is_null());
        assert_eq!(thrice(slice::from_raw_parts(block, 8192)).tracked_hits(), 2);
        heap.dealloc(block, layout);
    }
}

#[test]
fn a_range_that_cannot_be_declared_says_why() {
    let memory = Pages::tracked(2);
    for len in [0, 4095, page(), usize::MAX] {
        // SAFETY: each is refused: for its length, or because the range is declared already.
        let error =
            unsafe { TrackedRange::new(NonNull::new(memory.start).unwrap(), len) }.unwrap_err();
        assert_says(&error, "4 KiB to 1 TiB");
    }
    assert_eq!(thrice(&memory).tracked_hits(), 2);
}

#[test]
fn a_child_closes_the_userfaultfd_and_can_start_its_own() {
    let open = || userfaultfds().len();
    alone(|| {
        if !can_watch() {
            return;
        }
        let memory = Pages::with(1, PRIVATE, -1);
        assert_eq!((thrice(&memory).watched_hits(), open()), (2, 1));
        in_child(|| {
            assert_eq!(open(), 0);
            assert_eq!((thrice(&memory).watched_hits(), open()), (2, 1));
            in_child(|| assert_eq!(open(), 0));
        });
    });
}
