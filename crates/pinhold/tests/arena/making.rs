//! Reserving a new arena's memory on several threads.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{panic, thread};

use pinhold::arena::ArenaBuilder;
use pinhold::{Arena, ErrorKind};
use pinhold_testkit::{alone, assert_says, eventually, refuse_system_calls};

use crate::support::*;

/// Enough for four threads.
const SIZE: usize = 128 * MIB;

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

/// Creates an arena, asserts that it has every page and that its progress was reported, and
/// returns how many threads were started meanwhile.
fn make(builder: ArenaBuilder) -> usize {
    let (reports, caller, before) = (Arc::new(Mutex::new(vec![])), thread::current(), threads());
    let shared = reports.clone();
    let builder = builder.size(SIZE).progress(move |done, all| {
        assert_eq!((all, thread::current().id()), (SIZE, caller.id()));
        shared.lock().unwrap().push((done, threads()));
    });
    let arena = builder.create().unwrap();
    let file = File::from(arena.as_fd().try_clone_to_owned().unwrap());
    assert!(file.metadata().unwrap().blocks() * 512 >= SIZE as u64, "some pages are missing");
    assert_all_free(&arena);
    eventually("the threads to end", || threads() == before);
    let (done, counts): (Vec<_>, Vec<_>) = reports.lock().unwrap().iter().copied().unzip();
    assert!(done.is_sorted() && done[0] == 0 && done.last() == Some(&SIZE), "{done:?}");
    counts.into_iter().max().unwrap() - before
}

#[test]
fn it_uses_the_allowed_cpus_and_leaves_no_thread() {
    alone(|| {
        let (cpus, (_folder, builder)) = (thread::available_parallelism().unwrap().get(), named());
        // A helper could do all the work before this thread gets to count it.
        let most = (0..5).map(|_| make(Arena::anonymous())).chain([make(builder)]).max();
        assert_eq!(most, Some(cpus.min(4) - 1));
        // SAFETY: zeroes are an empty set, which is as large as the call is told.
        unsafe {
            let mut one = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&one), &one), 0);
        }
        assert_eq!(make(Arena::anonymous()), 0);
    });
}

#[test]
fn it_needs_no_thread() {
    alone(|| {
        refuse_system_calls(&[libc::SYS_clone, libc::SYS_clone3]);
        assert_eq!(make(Arena::anonymous()), 0);
    });
}

#[test]
fn it_needs_no_advice() {
    alone(|| {
        refuse_system_calls(&[libc::SYS_madvise]);
        make(Arena::anonymous());
    });
}

#[test]
fn a_panic_in_the_report_leaves_no_thread_and_no_file() {
    alone(|| {
        let ((folder, builder), before) = (named(), threads());
        let builder = builder.size(SIZE).progress(|done, _| assert_eq!(done, 0));
        assert!(panic::catch_unwind(|| builder.create()).is_err());
        eventually("the threads to end", || threads() == before);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    });
}

#[test]
#[ignore = "needs the guest"]
fn in_the_guest_a_folder_that_is_or_becomes_full_is_named() {
    alone(|| {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        let run = |words: &str| {
            let script = Command::new("sh").args(["-c", words]).arg(folder.path()).output();
            script.unwrap().status.success()
        };
        // SAFETY: the call takes only a number.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
        assert!(run(r#"mount --make-rprivate / && mount -t tmpfs -o size=160m none "$0""#));
        let (builder, other) = (Arena::builder("a").folder(folder.path()), folder.path().join("b"));
        let fill = move |done, _| _ = (done == 0).then(|| fs::write(&other, vec![1; 100 * MIB]));
        let errors = [builder.clone().size(2 * SIZE), builder.size(SIZE).progress(fill)]
            .map(|builder| builder.create().unwrap_err());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        assert!(run(r#"umount "$0""#));
        for error in errors {
            assert_eq!(error.kind(), ErrorKind::Exhausted);
            assert_says(&error, folder.path().to_str().unwrap());
            assert!(!error.to_string().contains("shm"), "{error}");
        }
    });
}
