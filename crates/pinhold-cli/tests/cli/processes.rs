//! The pools and caches that processes show, and what becomes of them as processes come and go.

use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use pinhold::{Cache, Pool, TrackedRange};
use pinhold_testkit::{
    Fake, ForkedChild, alone, assert_says, eventually, exit_after, logged, open_descriptors, skip,
};
use serde_json::{Value, json};

use crate::arena::Folder;
use crate::support::text;

/// Runs `test` in a process whose metrics have a folder of their own.
pub fn in_own_folder(setting: &str, test: impl FnOnce(&Folder)) {
    alone(|| {
        let folder = Folder::new();
        // SAFETY: no other thread of this process reads the environment.
        unsafe {
            env::set_var("PINHOLD_DIR", folder.0.path());
            env::set_var("PINHOLD_METRICS", setting);
        }
        test(&folder);
    });
}

pub fn shown_pool(name: &str) -> Pool<Fake> {
    Pool::builder(&Fake::default().domain(16 << 20)).name(name).metrics(true).build().unwrap()
}

impl Folder {
    fn files(&self) -> Vec<PathBuf> {
        fs::read_dir(self.0.path()).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    fn pools(&self, field: &str) -> Value {
        self.top()["pools"].as_array().unwrap().iter().map(|pool| pool[field].clone()).collect()
    }

    #[track_caller]
    fn await_pools(&self, field: &str, values: Value) {
        eventually(&format!("the pools have {values}"), || self.pools(field) == values);
    }
}

/// A child that has done `work`, and lives on with the result.
fn child_with<T>(work: impl FnOnce() -> T) -> ForkedChild {
    let (mut hear, mut tell) = io::pipe().unwrap();
    let Some(child) = ForkedChild::fork() else {
        exit_after(|| {
            let _kept = work();
            tell.write_all(&[0]).unwrap();
            loop {
                thread::park();
            }
        })
    };
    drop(tell);
    hear.read_exact(&mut [0]).expect("the child has failed");
    child
}

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn only_what_opts_in_is_shown_and_only_while_it_lives() {
    in_own_folder("", |folder| {
        let (before, domain) = ((threads(), open_descriptors()), Fake::default().domain(1 << 20));
        let _named = Pool::builder(&domain).name("hidden").build().unwrap();
        let _cache = Cache::builder(&domain).name("hidden").build().unwrap();
        assert_eq!((folder.files().len(), (threads(), open_descriptors())), (0, before));

        let first = shown_pool("first").clone();
        assert_eq!(folder.pools("name"), json!(["first"]));
        assert_eq!(fs::metadata(&folder.files()[0]).unwrap().mode() & 0o777, 0o600);
        let second = shown_pool("second");
        folder.await_pools("name", json!(["first", "second"]));
        assert_eq!((threads(), open_descriptors()), (before.0 + 1, before.1 + 1));
        drop(first);
        folder.await_pools("name", json!(["second"]));
        assert_eq!(folder.top()["caches"], json!([]));
        drop(second);
        assert_eq!(folder.files().len(), 0);
        eventually("the thread ends", || (threads(), open_descriptors()) == before);
        let _third = shown_pool("third");
        assert_eq!(folder.pools("name"), json!(["third"]));
    });
}

#[test]
fn the_setting_hides_what_the_program_shows() {
    in_own_folder("off", |folder| {
        let _pool = shown_pool("rx");
        assert_eq!(folder.files().len(), 0);
    });
}

#[test]
fn the_setting_shows_every_pool_and_cache_with_its_figures() {
    in_own_folder("1", |folder| {
        let (fake, mut room) = (Fake::default(), vec![0u8; 2 << 16]);
        let offset = room.as_ptr().align_offset(1 << 16);
        let memory = &mut room[offset..][..1 << 16];
        let domain = fake.domain(16 << 20);
        let pool = || Pool::builder(&domain).name("rx\x1b").class(1 << 16, 1).build().unwrap();
        let (pool, twin, cache) = (pool(), pool(), Cache::builder(&domain).build().unwrap());
        let held = (pool.get(1).unwrap(), pool.get(1 << 20).unwrap());
        assert!(pool.try_get(1).is_err());
        let start = std::ptr::NonNull::new(memory.as_mut_ptr()).unwrap();
        // SAFETY: the range is dropped before the memory.
        let _tracked = unsafe { TrackedRange::new(start, 1 << 16) }.unwrap();
        (0..4).for_each(|_| drop(cache.get(memory).unwrap()));
        eventually("the cache is shown", || folder.top()["caches"][0]["hits"] == 3);

        let (words, pid) = (folder.once(), std::process::id());
        assert_says(&words, &format!(r"rx\u{{1b}} {pid} 1.06 MiB 1.06 MiB 2 0 1 exe 1 16 MiB"));
        assert_says(&words, &format!("\n- {pid} 75.0% 4 64 KiB 1 0 exe 0\n"));
        let (metrics, ids) = (text(&mut folder.pinhold("metrics")), folder.pools("id"));
        for (id, bytes) in [(&ids[0], 17 << 16), (&ids[1], 0)] {
            let labels = format!(r#"pool="rx\\u{{1b}}",program="exe",pid="{pid}",id={id}"#);
            assert_says(&metrics, &format!("pinhold_pool_used_bytes{{{labels}}} {bytes}\n"));
        }
        assert_says(&metrics, "pinhold_cache_hits_total{program=\"exe\",");
        drop((held, pool, twin, cache));
        assert_eq!((fake.live().len(), folder.files().len()), (0, 0));
    });
}

#[test]
fn a_killed_process_vanishes_though_its_child_lives() {
    in_own_folder("", |folder| {
        let (mut hear, tell) = io::pipe().unwrap();
        let mut tell = Some(tell);
        let mut parent = child_with(|| {
            drop(tell.take());
            let pool = shown_pool("parent");
            // This child lives until the test closes the pipe.
            (pool, ForkedChild::fork().unwrap_or_else(|| exit_after(|| _ = hear.read(&mut [0]))))
        });
        assert_eq!(folder.pools("pid"), json!([parent.pid()]));
        parent.kill();
        assert_eq!((folder.pools("pid"), folder.files().len()), (json!([]), 0));
    });
}

#[test]
fn the_next_process_removes_what_the_dead_have_left() {
    in_own_folder("", |folder| {
        (0..3).for_each(|_| child_with(|| shown_pool("killed")).kill());
        assert_eq!(folder.files().len(), 1);
    });
}

#[test]
fn a_forked_child_shows_only_its_own() {
    in_own_folder("", |folder| {
        let mut inherited = Some(shown_pool("parent"));
        let child = child_with(|| (drop(inherited.take()), shown_pool("child")));
        let mut expected = [(std::process::id(), "parent"), (child.pid(), "child")];
        expected.sort();
        assert_eq!(folder.pools("pid"), json!(expected.map(|(pid, _)| pid)));
        assert_eq!(folder.pools("name"), json!(expected.map(|(_, name)| name)));
    });
}

#[test]
fn exec_ends_what_a_process_shows() {
    in_own_folder("", |folder| {
        let Some(mut child) = ForkedChild::fork() else {
            exit_after(|| drop((shown_pool("before"), Command::new("sleep").arg("60").exec())))
        };
        let name = format!("/proc/{}/comm", child.pid());
        eventually("it has called exec", || fs::read(&name).unwrap() == b"sleep\n");
        folder.await_pools("name", json!([]));
        child.kill();
    });
}

#[test]
fn a_process_in_another_pid_namespace_has_the_readers_id_for_it() {
    in_own_folder("", |folder| {
        let mut outer = child_with(|| {
            // SAFETY: the call takes only a number.
            let may = unsafe { libc::unshare(libc::CLONE_NEWPID) } == 0;
            may.then(|| {
                child_with(|| {
                    // SAFETY: the call takes only numbers.
                    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
                    assert_eq!(std::process::id(), 1);
                    shown_pool("inner")
                })
            })
        });
        let Some(pid) = folder.pools("pid")[0].as_u64() else {
            return skip("PID namespaces are refused");
        };
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        assert_says(&status, &format!("PPid:\t{}\n", outer.pid()));
        outer.kill();
        folder.await_pools("name", json!([]));
    });
}

#[test]
fn a_stopped_process_is_shown_with_its_age_and_a_damaged_file_is_named() {
    in_own_folder("", |folder| {
        let mut child = child_with(|| shown_pool("rx"));
        child.stop();
        let warnings = || String::from_utf8(folder.pinhold("top --once").output().unwrap().stderr);
        eventually("its figures are old", || {
            thread::sleep(std::time::Duration::from_millis(300));
            warnings().unwrap().contains("It may be stopped")
        });
        assert_eq!(folder.pools("name"), json!(["rx"]));
        for (first, words) in [(1, "it is damaged"), (2, "newer release")] {
            fs::write(&folder.files()[0], [first, 0, 0, 0, 0, 0, 0, 0, 9]).unwrap();
            assert_says(&folder.top()["errors"][0], words);
            assert_says(&warnings().unwrap(), words);
        }
        child.resume();
        folder.await_pools("name", json!(["rx"]));
    });
}

#[test]
fn a_file_that_is_removed_or_closed_comes_back() {
    in_own_folder("", |folder| {
        let _pool = shown_pool("rx");
        fs::remove_file(&folder.files()[0]).unwrap();
        folder.await_pools("name", json!(["rx"]));

        // A daemon may close all descriptors, and then get the same numbers for its own files.
        let (path, own) = (folder.files().remove(0), tempfile::tempfile().unwrap());
        let leads_there =
            |fd: &i32| fs::read_link(format!("/proc/self/fd/{fd}")).is_ok_and(|it| it == path);
        let fd = (3..1024).find(leads_there).unwrap();
        // SAFETY: the library must put up with this.
        assert_eq!(unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&own), fd) }, fd);
        folder.await_pools("name", json!(["rx"]));
        assert_eq!(
            fs::metadata(format!("/proc/self/fd/{fd}")).unwrap().ino(),
            own.metadata().unwrap().ino()
        );
        assert_eq!((own.metadata().unwrap().len(), folder.files().len()), (0, 1));
    });
}

#[test]
fn the_files_of_others_are_neither_shown_nor_removed() {
    in_own_folder("", |folder| {
        let mut child = child_with(|| shown_pool("theirs"));
        child.stop();
        let file = folder.files().remove(0);
        let beside = |end: &str| folder.0.path().join(format!("pinhold-metrics.{end}"));
        std::os::unix::fs::symlink(&file, beside("0000000000000001")).unwrap();
        fs::create_dir(beside("0000000000000002")).unwrap();
        fs::write(beside("txt"), "notes").unwrap();
        assert_eq!((folder.pools("name"), folder.files().len()), (json!(["theirs"]), 4));
        if chown(&file, Some(12345), None).is_err() {
            return skip("another user's metrics: only root can make them");
        }
        assert_eq!(
            crate::support::json(&mut folder.pinhold("top --owner 12345"))["pools"],
            json!([])
        );
        child.kill();
        assert_eq!((&folder.top()["errors"], folder.files().len()), (&json!([]), 4));
    });
}

#[test]
fn a_folder_that_fails_is_logged_once_and_the_pool_works() {
    in_own_folder("", |folder| {
        fs::remove_dir(folder.0.path()).unwrap();
        logged();
        drop(shown_pool("rx").get(1).unwrap());
        let _pool = shown_pool("rx");
        assert_eq!(logged().matches("WARN `pinhold top` cannot see this process").count(), 1);
        fs::create_dir(folder.0.path()).unwrap();
        folder.await_pools("name", json!(["rx"]));
    });
}
