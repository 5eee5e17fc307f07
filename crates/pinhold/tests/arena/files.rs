//! Names, files, and what is refused.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, chown, symlink};
use std::time::Duration;

use pinhold::Arena;
use pinhold::ErrorKind::*;
use pinhold_testkit::{alone, in_child, install_filter, process_size};

use crate::support::*;

#[test]
fn a_named_arena_stays_until_it_is_removed() {
    let (folder, builder) = named();
    assert_fails(builder.open(), NotFound, "there is no arena \"a\"");
    assert_fails(builder.open_or_create(), NotFound, "with a size");
    let sized = builder.clone().size(1_500_000);
    sized.create().unwrap().put("key", "value").unwrap();
    let metadata = fs::metadata(folder.path().join("pinhold.a")).unwrap();
    assert_eq!(metadata.mode() & 0o777, 0o600);
    assert!(metadata.blocks() * 512 >= 1_500_000, "the memory is reserved");
    assert_fails(sized.create(), AlreadyExists, "it exists");
    assert_fails(builder.clone().size(2 * MIB).create(), AlreadyExists, "it exists");
    assert_fails(builder.clone().size(2 * MIB).open_or_create(), InvalidInput, "it has 1.44 MiB");
    let arena = sized.open_or_create().unwrap();
    assert_eq!((arena.name(), arena.folder()), (Some("a"), Some(folder.path())));
    builder.remove().unwrap();
    assert_eq!(&*arena.get("key").unwrap().unwrap(), b"value");
    assert_fails(builder.remove(), NotFound, "there is no arena");
    assert_ne!(sized.mode(0o666).create().unwrap().id(), arena.id());
    assert_eq!(fs::metadata(folder.path().join("pinhold.a")).unwrap().mode() & 0o777, 0o666);
}

#[test]
fn bad_names_and_settings_are_refused_and_leave_nothing() {
    let (folder, builder) = named();
    for name in ["", "a/b", "/a", "..", ".", "a..b", "a\nb", "a\0", &"n".repeat(201)] {
        let builder = Arena::builder(name).folder(folder.path()).size(MIB);
        assert_fails(builder.open_or_create(), InvalidInput, "cannot name an arena");
        assert_fails(builder.remove(), InvalidInput, "cannot name an arena");
    }
    let sized = || builder.clone().size(MIB);
    for (builder, words) in [
        (sized().size(MIB - 1), "1 MiB to 8 TiB"),
        (sized().size((8 << 40) + 1), "1 MiB to 8 TiB"),
        (sized().size(usize::MAX), "1 MiB to 8 TiB"),
        (sized().mode(600), "0o600"),
        (sized().nodes([999]), "choose among"),
        (sized().nodes([]), "choose among"),
        (sized().sub_pools_per_node(0), "`sub_pools_per_node`"),
        (sized().sub_pools_per_node(50), "too small"),
        (sized().sub_pools_per_node(257), "`sub_pools_per_node`"),
        (sized().max_clients(65_536), "`max_clients` as 1 to 65535"),
        (sized().max_views((1 << 30) + 1), "`max_views` as 1 to 1073741824"),
        (sized().max_views(1 << 20), "too small"),
    ] {
        assert_fails(builder.create(), InvalidInput, words);
    }
    assert_fails(sized().size(8 << 40).create(), Exhausted, "--shm-size");
    assert_fails(Arena::anonymous().size(8 << 40).create(), Exhausted, "cannot reserve 8 TiB");
    assert_fails(sized().folder(folder.path().join("none")).create(), NotFound, "cannot create");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn files_that_are_no_good_arena_are_refused_and_left_alone() {
    let (folder, builder) = named();
    let (builder, path) = (builder.size(MIB), folder.path().join("pinhold.a"));
    let spoiled = |spoil: &dyn Fn(&File), kind, words| {
        drop(builder.create().unwrap());
        spoil(&File::options().write(true).open(&path).unwrap());
        let before = fs::read(&path).unwrap();
        assert_fails(builder.open_or_create(), kind, words);
        assert_fails(Arena::from_fd(File::open(&path).unwrap()), kind, words);
        assert!(fs::read(&path).unwrap() == before);
        builder.remove().unwrap();
    };
    spoiled(&|file| file.set_len(0).unwrap(), InvalidInput, "not a pinhold arena");
    spoiled(&|file| file.write_all_at(b"text", 0).unwrap(), InvalidInput, "not a pinhold arena");
    spoiled(&|file| file.set_len(500_000).unwrap(), Corrupt, "cut short");
    spoiled(&|file| file.write_all_at(&2u64.to_ne_bytes(), 8).unwrap(), Unsupported, "format 2");
    spoiled(&|file| file.write_all_at(&[1], 41).unwrap(), Corrupt, "header is damaged");

    let target = folder.path().join("target");
    symlink(&target, &path).unwrap();
    assert_fails(builder.open_or_create(), InvalidInput, "symbolic link");
    assert_fails(builder.remove(), InvalidInput, "symbolic link");
    assert!(!target.exists());
    fs::remove_file(&path).unwrap();
    fs::create_dir(&path).unwrap();
    assert_fails(builder.open(), InvalidInput, "not a pinhold arena");
}

#[test]
fn another_users_arena_needs_the_callers_word() {
    let (folder, builder) = named();
    drop(builder.clone().size(MIB).create().unwrap());
    if chown(folder.path().join("pinhold.a"), Some(12345), None).is_err() {
        return pinhold_testkit::skip("it needs to give a file away, as root can");
    }
    assert_fails(builder.open(), PermissionDenied, "another user (12345)");
    assert_fails(builder.remove(), PermissionDenied, "another user (12345)");
    builder.owner(12345).open().unwrap();
}

#[test]
fn a_temporary_arena_goes_with_its_last_client() {
    alone(|| {
        let (folder, builder) = named();
        let (builder, path) = (builder.temporary(true), folder.path().join("pinhold.a"));
        let first = builder.clone().size(MIB).create().unwrap();
        let last = builder.open().unwrap().alloc(1).unwrap();
        drop(first);
        assert!(path.exists());
        drop(last);
        assert!(!path.exists());

        let mut child = Child::ready(|line| {
            let _arena = builder.clone().size(MIB).create().unwrap();
            line.linger();
        });
        let old = builder.open().unwrap().id();
        child.kill();
        assert!(path.exists());
        assert_ne!(builder.clone().size(2 * MIB).open_or_create().unwrap().id(), old);
        assert_fails(builder.open(), NotFound, "there is no arena");
    });
}

#[test]
fn racing_creators_end_in_one_arena_whoever_is_killed() {
    alone(|| {
        for round in 0..30 {
            let (_folder, builder) = named();
            let builder = builder.size(8 * MIB).temporary(round % 2 == 0);
            let race = |line: &mut Line| {
                line.wait();
                let arena = builder.open_or_create().unwrap();
                line.send(&arena.id().to_le_bytes());
                line.wait();
            };
            let mut racers = [(); 5].map(|()| Child::start(race));
            racers.iter_mut().for_each(|racer| racer.line.signal());
            std::thread::sleep(Duration::from_micros(round * 100));
            racers[0].kill();
            let ids: Vec<_> = racers[1..].iter_mut().map(|racer| racer.line.receive()).collect();
            assert_eq!(ids, [builder.open().unwrap().id().to_le_bytes(); 4]);
        }
    });
}

#[test]
fn the_longest_name_works_with_the_most_sub_pools_and_seats() {
    let builder = Arena::builder("n".repeat(200)).size(32 * MIB).max_clients(65_535);
    let folder = named().0;
    let arena = builder.folder(folder.path()).nodes([0]).sub_pools_per_node(256).create().unwrap();
    let stats = arena.stats().unwrap();
    assert_eq!((stats.sub_pools().len(), stats.max_clients()), (256, 65_535));
    assert_all_free(&arena);
}

#[test]
fn limits_on_the_process_are_errors_that_name_the_fix() {
    alone(|| {
        let arena = anonymous(64 * MIB);
        let lower = |resource, most: usize| {
            let limit = libc::rlimit { rlim_cur: most as u64, rlim_max: most as u64 };
            // SAFETY: the call only reads `limit`.
            assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
        };
        in_child(|| {
            lower(libc::RLIMIT_FSIZE, MIB);
            assert_fails(Arena::anonymous().size(2 * MIB).create(), Exhausted, "ulimit -f");
            assert_all_free(&anonymous(MIB));
        });
        in_child(|| {
            // Too little for the arena, but enough for a heap that must grow to word the error.
            lower(libc::RLIMIT_AS, process_size("VmSize") + 32 * MIB);
            assert_fails(Arena::from_fd(&arena), Os, "ulimit -v");
        });
        in_child(|| {
            lower(libc::RLIMIT_NOFILE, 3);
            assert_fails(arena.alloc(1), Os, "ulimit -n");
        });
    });
}

#[test]
fn huge_pages_on_an_old_kernel_name_the_version() {
    alone(|| {
        let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        install_filter(&mut [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_madvise as u32, 1),
            step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0),
            step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        ]);
        if pinhold_testkit::page() == 4 * KIB {
            let (_folder, builder) = named();
            assert_fails(builder.size(8 * MIB).huge_pages(true).create(), Unsupported, "5.14");
        }
    });
}

#[test]
fn what_a_daemon_prints_to_its_closed_streams_stays_out_of_the_arena() {
    alone(|| {
        let (_folder, builder) = named();
        let builder = builder.size(MIB);
        let close_all = || {
            // SAFETY: nothing in the child owns these descriptors.
            (0..3).for_each(|stream| _ = unsafe { libc::close(stream) });
        };
        // The first creates it.
        for _ in 0..2 {
            in_child(|| {
                close_all();
                let _arena = builder.open_or_create().unwrap();
                for stream in 0..3 {
                    // SAFETY: the call only reads the text.
                    unsafe { libc::write(stream, c"hi".as_ptr().cast(), 2) };
                }
                close_all();
                let stats = builder.open().unwrap().stats().unwrap();
                assert_eq!(stats.clients().iter().filter(|it| it.is_alive()).count(), 2);
            });
        }
    });
}

#[test]
fn a_last_client_that_is_stopped_as_it_leaves_keeps_nobody_waiting_for_ever() {
    let (folder, builder) = named();
    let builder = builder.temporary(true).lock_timeout(Duration::from_millis(5));
    let arena = builder.clone().size(MIB).create().unwrap();
    let path = folder.path().join("pinhold.a");
    fs::hard_link(&path, folder.path().join("kept")).unwrap();
    drop(arena);
    fs::rename(folder.path().join("kept"), &path).unwrap();
    let file = File::options().read(true).write(true).open(&path).unwrap();
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    let leaving = libc::flock { l_type, l_whence, l_start: 0, l_len: 1, l_pid: 0 };
    // SAFETY: the call only reads `leaving`.
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &leaving) }, 0);
    assert_fails(builder.open(), TimedOut, "its last client is stopped");
    assert_fails(builder.open_fd(&file), TimedOut, "its last client is stopped");
}

/// Makes `open` answer as gVisor does when it is asked for an unnamed file.
fn refuse_unnamed_files() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let flags = std::mem::offset_of!(libc::seccomp_data, args) as u32 + 16;
    install_filter(&mut [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_openat as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, flags, 0),
        step(BPF_JMP | BPF_JSET, (libc::O_TMPFILE & !libc::O_DIRECTORY) as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EOPNOTSUPP as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ]);
}

#[test]
fn a_named_arena_needs_no_unnamed_file() {
    alone(|| {
        refuse_unnamed_files();
        let (folder, builder) = named();
        let files = || {
            let names = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name());
            Vec::from_iter(names.map(|name| name.into_string().unwrap()))
        };
        let kill_a_creator_of = |name: &str| {
            let slow = Arena::builder(name).folder(folder.path()).size(256 * MIB);
            let draft = folder.path().join(format!("pinhold-draft.{name}"));
            while !draft.exists() {
                let _ = slow.remove();
                let creator = Child::start(|_| drop(slow.create()));
                while !draft.exists() && slow.open().is_err() {}
                drop(creator);
            }
        };
        kill_a_creator_of("a");
        let _ = builder.remove();
        assert_eq!(files(), [""; 0]);

        kill_a_creator_of("other");
        let _ = fs::remove_file(folder.path().join("pinhold.other"));
        let builder = builder.size(MIB).mode(0o640);
        let racers = std::thread::scope(|scope| {
            [(); 4]
                .map(|()| scope.spawn(|| builder.open_or_create()))
                .map(|it| it.join().unwrap().unwrap())
        });
        assert!(racers.iter().all(|arena| arena.id() == racers[0].id()));
        assert_eq!(files(), ["pinhold.a"]);
        let metadata = fs::metadata(folder.path().join("pinhold.a")).unwrap();
        assert_eq!((metadata.mode() & 0o777, metadata.nlink()), (0o640, 1));

        let refused = Arena::builder("b").folder(folder.path()).size(1 << 42).create();
        assert_fails(refused, Exhausted, "cannot reserve");
        assert_eq!(files(), ["pinhold.a"]);
    });
}
