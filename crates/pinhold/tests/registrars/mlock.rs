use std::ops::Range;
use std::{io, thread};

use pinhold::registrar::Mlock;
use pinhold::{Access, Cache, Domain};
use pinhold_testkit::skip;

use crate::support::{Memory, in_child, page, pages, restrict_memlock};

#[test]
fn a_page_stays_locked_until_its_last_region_ends() {
    let (memory, one, other) = (Memory::new(5), Mlock::new(), Mlock::new());
    let low = memory.pin(&one, 1..2 * page() + 1);
    let high = memory.pin(&other, 3 * page() - 1..4 * page());
    assert_eq!(memory.locked_pages(), [0, 1, 2, 3]);
    low.end();
    assert_eq!(memory.locked_pages(), [2, 3]);
    high.end();
    assert_eq!(memory.locked_pages(), []);
}

#[test]
fn a_late_end_leaves_the_next_mapping_locked() {
    let (memory, mlock) = (Memory::new(2), Mlock::new());
    let old = memory.pin(&mlock, pages(0..2));
    memory.replace(pages(0..2));
    let new = memory.pin(&mlock, pages(0..1));
    assert_eq!(memory.locked_pages(), [0]);
    old.end();
    assert_eq!(memory.locked_pages(), [0]);
    new.end();
    assert_eq!(memory.locked_pages(), []);
}

#[test]
fn unlocks_what_lies_beyond_holes() {
    // Few pages and many take different routes. The many may pass a small memlock limit.
    for count in [6, 300].into_iter().filter(|count| count * page() < 4 << 20) {
        in_child(|| {
            let (memory, mlock) = (Memory::new(count), Mlock::new());
            let region = memory.pin(&mlock, pages(0..count));
            memory.unmap(pages(0..1));
            memory.unmap(pages(2..4));
            assert_eq!(memory.locked_pages().len(), count - 3);
            region.end();
            assert_eq!(memory.locked_pages(), []);
        });
    }
}

#[test]
fn a_failure_half_way_unlocks_only_its_own_pages() {
    in_child(|| {
        let (memory, mlock) = (Memory::new(4), Mlock::new());
        let _held = memory.pin(&mlock, pages(0..1));
        memory.unmap(pages(2..3));
        memory.refusal(&mlock, pages(0..4));
        assert_eq!(memory.locked_pages(), [0]);
    });
}

#[test]
fn a_child_counts_for_itself() {
    let (memory, mlock) = (Memory::new(1), Mlock::new());
    let mut inherited = Some(memory.pin(&mlock, pages(0..1)));
    in_child(|| {
        let own = memory.pin(&mlock, pages(0..1));
        inherited.take().unwrap().end();
        assert_eq!(memory.locked_pages(), [0]);
        own.end();
        assert_eq!(memory.locked_pages(), []);
    });
    assert_eq!(memory.locked_pages(), [0]);
    inherited.unwrap().end();
}

#[test]
fn a_region_that_ends_never_unlocks_one_that_begins() {
    let (memory, mlock) = (Memory::new(1), Mlock::new());
    thread::scope(|scope| {
        let checker = scope.spawn(|| {
            for _ in 0..20_000 {
                let region = memory.pin(&mlock, 0..1);
                // SAFETY: it changes nothing. The kernel refuses it exactly on locked pages.
                let synced =
                    unsafe { libc::msync(region.start.as_ptr().cast(), 1, libc::MS_INVALIDATE) };
                assert_eq!(synced, -1, "a registered page is not locked");
                region.end();
            }
        });
        while !checker.is_finished() {
            memory.pin(&mlock, 1..2).end();
        }
    });
}

#[test]
fn any_memlock_limit_means_no_room() {
    for limit in [0, page()] {
        in_child(|| {
            restrict_memlock(limit);
            let error = Memory::new(2).refusal(&Mlock::new(), pages(0..2));
            assert_eq!(error.kind(), io::ErrorKind::OutOfMemory);
        });
    }
}

fn lock_as_the_program(memory: &Memory, numbers: Range<usize>, flags: libc::c_uint) {
    let (start, len) = (memory.at(pages(numbers.clone()).start).as_ptr(), pages(numbers).len());
    // SAFETY: locking changes no contents.
    assert_eq!(unsafe { libc::syscall(libc::SYS_mlock2, start, len, flags) }, 0);
}

#[test]
fn the_programs_own_locks_outlast_a_region() {
    let (memory, mlock) = (Memory::new(6), Mlock::new());
    lock_as_the_program(&memory, 1..3, 0);
    let (low, high) = (memory.pin(&mlock, pages(0..4)), memory.pin(&mlock, pages(2..6)));
    assert_eq!(memory.locked_pages(), [0, 1, 2, 3, 4, 5]);
    low.end();
    high.end();
    assert_eq!(memory.locked_pages(), [1, 2]);
}

/// Caches some pages of `memory`. False if they cannot be watched.
fn cache_pages(cache: &Cache<Mlock>, memory: &Memory, numbers: Range<usize>) -> bool {
    let (start, len) = (memory.at(pages(numbers.clone()).start).as_ptr(), pages(numbers).len());
    // SAFETY: the pages are mapped, and the hold ends here.
    unsafe { cache.get_raw(start, len, Access::LOCAL_WRITE) }.unwrap();
    let is_watched = cache.stats().uncached_no_userfaultfd() == 0;
    if !is_watched {
        skip("locks that stray: no userfaultfd");
    }
    is_watched
}

fn mlock_cache() -> Cache<Mlock> {
    Cache::builder(&Domain::builder(Mlock::new()).build().unwrap()).build().unwrap()
}

#[test]
fn a_lock_that_mremap_moved_or_extended_ends_with_its_entry() {
    const SLACK: usize = 16;
    for (moves, has_own_lock, caches_the_rest) in
        [(0, false, false), (1, false, false), (3, false, true), (0, true, true), (2, true, false)]
    {
        in_child(|| {
            let (memory, programs, cache) = (Memory::new(5 * SLACK), Memory::new(2), mlock_cache());
            has_own_lock.then(|| lock_as_the_program(&programs, 0..2, 0));
            if !cache_pages(&cache, &memory, 0..2) {
                return;
            }
            // SAFETY: the page is mapped, and the key is not used.
            let hold =
                unsafe { cache.get_raw(memory.at(0).as_ptr(), 1, Access::LOCAL_READ) }.unwrap();
            memory.unmap(pages(2..5 * SLACK));
            let at = |step: usize| memory.at(step * SLACK * page()).as_ptr();
            let len = |step: usize| (2 + step) * page();
            // SAFETY: the pages are ours, and nothing refers to them.
            unsafe {
                for step in 0..moves {
                    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                    libc::mremap(at(step).cast(), len(step), len(step + 1), flags, at(step + 1));
                }
                libc::mremap(at(moves).cast(), len(moves), 8 * page(), 0);
            }
            assert_eq!(memory.locked_pages(), Vec::from_iter(moves * SLACK..moves * SLACK + 8));
            assert!(
                !caches_the_rest
                    || cache_pages(&cache, &memory, moves * SLACK + 2..moves * SLACK + 8)
            );
            drop(hold);
            cache.flush().unwrap();
            assert_eq!(memory.locked_pages(), []);
            assert_eq!(programs.locked_pages().len(), if has_own_lock { 2 } else { 0 });
        });
    }
}

#[test]
fn the_search_for_such_locks_leaves_the_programs_on_fault_locks() {
    for case in ["early", "secret", "no move"] {
        in_child(|| {
            let (memory, programs, cache) = (Memory::new(8), Memory::new(4), mlock_cache());
            if case == "secret" {
                // SAFETY: the advice changes no contents.
                unsafe {
                    libc::madvise(programs.at(0).as_ptr().cast(), 4 * page(), libc::MADV_DONTDUMP)
                };
            }
            (case == "early").then(|| lock_as_the_program(&programs, 1..3, libc::MLOCK_ONFAULT));
            if !cache_pages(&cache, &memory, 0..2) {
                return;
            }
            lock_as_the_program(&programs, 1..3, libc::MLOCK_ONFAULT);
            if case == "no move" {
                memory.replace(pages(0..2));
            } else {
                let (len, flags) = (2 * page(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
                let [from, to] = [0, 4 * page()].map(|offset| memory.at(offset).as_ptr());
                // SAFETY: the pages are ours, and nothing refers to them.
                unsafe { libc::mremap(from.cast(), len, len, flags, to) };
            }
            cache.flush().unwrap();
            assert_eq!(programs.locked_pages(), [1, 2]);
        });
    }
}
