//! A miss in a mapping that is watched already does not watch it again, unless it has changed.

use std::mem::ManuallyDrop;
use std::{fs, ptr};

use libc::MAP_FIXED;
use pinhold::{Access, Cache, Uncached};
use pinhold_testkit::{Fake, alone};

use crate::support::{PRIVATE, Pages, answer_ioctl, can_watch, fake_cache, key_id, map, page};

/// Runs `test` on a mapping of two pages, whose first has had a miss. Its neighbours cannot be
/// written, so a mapping that replaces it has the same bounds.
fn with_a_watched_mapping(test: impl FnOnce(&Cache<Fake>, *mut u8)) {
    alone(|| {
        if !can_watch() {
            return;
        }
        let ((_, cache), pages) = (fake_cache(), ManuallyDrop::new(Pages::untracked(4)));
        for guard in [0, 3].map(|number| pages.start.wrapping_add(number * page())) {
            // SAFETY: the page is this test's.
            assert_eq!(unsafe { libc::mprotect(guard.cast(), page(), libc::PROT_READ) }, 0);
        }
        key_id(&cache, pages.page(1));
        test(&cache, pages.start.wrapping_add(page()));
    });
}

/// The number of the registration that serves the mapping's second page, and why it is uncached.
fn second_page(cache: &Cache<Fake>, start: *mut u8) -> (u64, Option<Uncached>) {
    // SAFETY: the page stays mapped during the call, and the fake never touches it.
    let hold = unsafe { cache.get_raw(start.add(page()), page(), Access::LOCAL_READ) }.unwrap();
    (hold.key().id, hold.uncached())
}

fn replace(start: *mut u8) {
    // SAFETY: nothing refers to the pages.
    unsafe { map(start, 2 * page(), PRIVATE | MAP_FIXED, -1) };
}

fn assert_watched(cache: &Cache<Fake>, start: *mut u8) {
    let entry = second_page(cache, start);
    assert_eq!(second_page(cache, start), (entry.0, None));
    replace(start);
    assert_ne!(second_page(cache, start).0, entry.0, "the entry outlived its memory");
}

#[test]
fn a_second_miss_neither_probes_nor_watches() {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version = Vec::from_iter(release.split(['.', '-']).map_while(|it| it.parse::<u32>().ok()));
    // Older kernels cannot be asked for one mapping, so there each miss watches.
    let uncached = (version < vec![6, 11]).then_some(Uncached::WatchRefused);
    with_a_watched_mapping(|cache, start| {
        answer_ioctl(libc::_IOWR::<[u64; 4]>(0xAA, 0x00), libc::EPERM);
        answer_ioctl(libc::_IOWR::<[u64; 3]>(0xAA, 0x06), libc::EPERM);
        assert_eq!(second_page(cache, start).1, uncached);
        replace(start);
        cache.flush().unwrap();
        assert_eq!(second_page(cache, start).1, Some(Uncached::WatchRefused));
    });
}

#[test]
fn a_new_mapping_with_the_same_bounds_is_watched() {
    with_a_watched_mapping(|cache, start| {
        replace(start);
        assert_watched(cache, start);
    });
}

#[test]
fn a_mapping_that_the_processor_can_no_longer_reach_is_uncached() {
    with_a_watched_mapping(|cache, start| {
        // SAFETY: nothing refers to the pages.
        assert_eq!(unsafe { libc::mprotect(start.cast(), 2 * page(), libc::PROT_NONE) }, 0);
        assert_eq!(second_page(cache, start).1, Some(Uncached::NotPrivate));
    });
}

/// No event reports `shmat`, and what replaces its mapping is not watched.
fn attach_over(start: *mut u8) {
    // SAFETY: the segment is made here, and nothing refers to the pages.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, 2 * page(), 0o600);
        let attached = libc::shmat(segment, start.cast(), libc::SHM_REMAP);
        assert_eq!(libc::shmctl(segment, libc::IPC_RMID, ptr::null_mut()), 0);
        assert_eq!(attached, start.cast());
    }
}

#[test]
fn shared_memory_that_came_unreported_is_uncached() {
    with_a_watched_mapping(|cache, start| {
        attach_over(start);
        assert_eq!(second_page(cache, start).1, Some(Uncached::NotPrivate));
    });
}

#[test]
fn a_mapping_that_came_unreported_is_watched_after_invalidate() {
    with_a_watched_mapping(|cache, start| {
        attach_over(start);
        replace(start);
        cache.invalidate(start.cast_const()..start.wrapping_add(2 * page())).unwrap();
        assert_watched(cache, start);
    });
}
