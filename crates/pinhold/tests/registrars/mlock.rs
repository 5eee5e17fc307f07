use std::ops::Range;
use std::{io, thread};

use pinhold::registrar::Mlock;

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

#[test]
fn a_lock_that_mremap_moved_or_extended_ends_with_its_region() {
    const SLACK: usize = 16;
    for (moves, programs_flags) in [(0, None), (1, None), (3, None), (0, Some(0)), (2, Some(0))] {
        in_child(|| {
            let (memory, programs, mlock) = (Memory::new(5 * SLACK), Memory::new(2), Mlock::new());
            programs_flags.inspect(|&flags| lock_as_the_program(&programs, 0..2, flags));
            let region = memory.pin(&mlock, pages(0..2));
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
            region.end();
            assert_eq!(memory.locked_pages(), []);
            assert_eq!(programs.locked_pages().len(), programs_flags.map_or(0, |_| 2));
        });
    }
}

#[test]
fn the_search_for_such_locks_leaves_the_programs_on_fault_locks() {
    for (is_early, is_secret) in [(true, false), (false, true)] {
        in_child(|| {
            let (memory, programs, mlock) = (Memory::new(2), Memory::new(2), Mlock::new());
            if is_secret {
                // SAFETY: the advice changes no contents.
                unsafe {
                    libc::madvise(programs.at(0).as_ptr().cast(), 2 * page(), libc::MADV_DONTDUMP)
                };
            }
            is_early.then(|| lock_as_the_program(&programs, 0..2, libc::MLOCK_ONFAULT));
            let region = memory.pin(&mlock, pages(0..2));
            lock_as_the_program(&programs, 0..2, libc::MLOCK_ONFAULT);
            memory.replace(pages(0..2));
            region.end();
            assert_eq!(programs.locked_pages(), [0, 1]);
        });
    }
}
