//! The ways in which values are read from a disk.

use pinhold::ErrorKind::Exhausted;
use pinhold_testkit::{alone, assert_says, logged, open_descriptors, refuse_system_calls};

use super::*;

const LENS: [usize; 8] = [0, 1, 463, 4096, 9000, 150_000, 262_144, 700_001];

/// Stores values, and reads them in a batch and singly through a new arena each.
fn assert_reads_all(builder: &ArenaBuilder) -> DiskStats {
    let len = |key: u64| if key < 8 { LENS[key as usize] } else { 1000 };
    let arena = builder.create().unwrap();
    (0..200).for_each(|key| put(&arena, key, len(key)).unwrap());
    drop(arena);
    let arena = builder.create().unwrap();
    (0..200).for_each(|key| assert_has(&arena, key, len(key)));
    drop(arena);
    let arena = builder.create().unwrap();
    let keys = Vec::from_iter((0..200).chain([5, 200]));
    for (key, view) in
        keys.iter().zip(arena.get_many(keys.iter().map(|it| u64::to_le_bytes(*it))).unwrap())
    {
        assert!(view.as_deref() == (*key < 200).then(|| pattern(*key, len(*key))).as_deref());
    }
    stats(&arena)
}

#[test]
fn batches_and_single_values_come_back_whole() {
    alone(|| {
        let before = open_descriptors();
        assert_eq!(assert_reads_all(&on_disk(8 * MIB, 16 * MIB).1).reads(), 201);
        assert_eq!(open_descriptors(), before);
        let ring = io_uring::IoUring::new(1).is_ok();
        assert_eq!(assert_reads_all(&in_shm(8 * MIB, 16 * MIB).1).uses_io_uring(), ring);
    });
}

#[test]
fn without_io_uring_threads_read_and_it_is_reported() {
    alone(|| {
        logged();
        refuse_system_calls(&[libc::SYS_io_uring_setup]);
        assert!(!assert_reads_all(&on_disk(8 * MIB, 16 * MIB).1).uses_io_uring());
        assert_says(&logged(), "io_uring is refused");
    });
}

#[test]
#[ignore = "needs the guest"]
fn in_the_guest_a_file_system_without_direct_reads_is_reported() {
    alone(|| {
        logged();
        // Before Linux 6.6, tmpfs refuses `O_DIRECT`.
        assert!(!assert_reads_all(&in_shm(8 * MIB, 16 * MIB).1).uses_direct_io());
        assert_says(&logged(), "refuses O_DIRECT");
    });
}

#[test]
fn a_batch_that_does_not_fit_fails_and_keeps_nothing() {
    let (_folder, builder) = in_shm(MIB, 16 * MIB);
    let arena = builder.create().unwrap();
    (0..40).for_each(|key| put(&arena, key, 100_000).unwrap());
    assert_fails(arena.get_many((0..40).map(u64::to_le_bytes)), Exhausted, "larger arena");
    (0..40).for_each(|key| assert_has(&arena, key, 100_000));
    arena.alloc(700_000).unwrap();
}

#[test]
fn many_segments_need_few_descriptors() {
    alone(|| {
        let (_folder, builder) = in_shm(8 * MIB, 8 * MIB);
        let limit = libc::rlimit { rlim_cur: 48, rlim_max: 48 };
        // SAFETY: the call only reads `limit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let arena = builder.create().unwrap();
        (0..90).for_each(|key| put(&arena, key, 70_000).unwrap());
        drop(arena);
        let views = builder.create().unwrap().get_many((0..90).map(u64::to_le_bytes)).unwrap();
        (0..).zip(views).for_each(|(key, view)| assert_filled(&view.unwrap(), key));
    });
}

#[test]
fn reopening_and_listing_read_no_value() {
    alone(|| {
        let read = || {
            let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
            counts
                .lines()
                .next()
                .unwrap()
                .strip_prefix("rchar: ")
                .unwrap()
                .parse::<usize>()
                .unwrap()
        };
        let (_folder, builder) = on_disk(MIB, 64 * MIB);
        let arena = builder.create().unwrap();
        (0..200).for_each(|key| put(&arena, key, 100_000).unwrap());
        arena.flush().unwrap();
        drop(arena);
        let before = read();
        assert_eq!(builder.create().unwrap().keys().count(), 200);
        assert!(read() - before < 100_000, "{}", read() - before);
    });
}
