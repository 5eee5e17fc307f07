use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::process::Command;

use pinhold::Arena;
use pinhold_testkit::{alone, assert_says, refuse_system_calls};
use tempfile::TempDir;

use crate::support::{assert_fails, json, pinhold, text};

pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    pub fn arena(&self, arguments: &str) -> Command {
        let mut command = pinhold(&format!("arena {arguments}"));
        command.env("PINHOLD_DIR", self.0.path()).current_dir(self.0.path());
        command
    }

    pub fn open(&self, name: &str) -> Arena {
        Arena::builder(name).folder(self.0.path()).open().unwrap()
    }
}

#[test]
fn lists_and_drops_datasets() {
    let folder = Folder::new();
    text(&mut folder.arena("create train --size 1m"));
    assert_eq!(text(&mut folder.arena("datasets train")), "");
    let arena = folder.open("train");
    for key in ["a%2Fb/2/0", "a%2Fb/2/1", "a/1/0", "%1B/1/0"] {
        arena.put(format!("py1.dataset:{key}"), [0; 100]).unwrap();
    }
    arena.put("a/1/0", "no sample").unwrap();

    let listed = &json(&mut folder.arena("datasets train"))["datasets"];
    assert_eq!(listed.as_array().unwrap().len(), 3);
    assert_eq!(listed[2], serde_json::json!({ "name": "a/b", "samples": 2, "bytes": 200 }));
    assert_says(&text(&mut folder.arena("datasets train")), r"\u{1b}");
    assert_says(&text(&mut folder.arena("drop-dataset train a/b")), "2 samples");
    assert_fails(&mut folder.arena("drop-dataset train a/b"), 1, "no dataset \"a/b\"");
    assert_eq!(arena.key_count().unwrap(), 3);
}

#[test]
fn creates_lists_shows_checks_and_removes() {
    let folder = Folder::new();
    assert_eq!(text(&mut folder.arena("ls")), "");
    assert_says(&text(&mut folder.arena("create train --size 8m --when-full evict")), "8 MiB");
    assert_fails(&mut folder.arena("create train --size 8m"), 1, "it exists");
    let arena = folder.open("train");
    let _block = arena.alloc(1 << 20).unwrap();

    let listing = text(&mut folder.arena("ls"));
    let row: Vec<_> = listing.lines().nth(1).unwrap().split_whitespace().collect();
    assert!(matches!(row[..], ["train", "8", "MiB", _, "MiB", "0", "1"]), "{listing}");
    let stat = json(&mut folder.arena("stat train"));
    assert_eq!(json(&mut folder.arena("ls"))["arenas"][0], stat);
    assert_eq!(stat["when_full"], "evict");
    assert_eq!(stat["free_bytes"], arena.capacity() - (1 << 20));
    assert_eq!(stat["clients"][0]["pid"], std::process::id());
    assert_eq!(stat["clients"][0]["owned_bytes"], 1 << 20);
    let words = text(&mut folder.arena("stat train"));
    assert_says(&words, "largest free run");
    assert_says(&words, "alive       1  1 MiB");

    text(&mut folder.arena("check train"));
    let file = File::options().write(true).open(folder.0.path().join("pinhold.train")).unwrap();
    file.write_all_at(&[0xff; 8], 8192 + 64).unwrap();
    assert_fails(&mut folder.arena("check train"), 1, "in sub-pool 0");
    text(&mut folder.arena("rm train"));
    for command in ["rm train", "stat train", "check train", "keys train"] {
        assert_fails(&mut folder.arena(command), 1, "there is no arena \"train\"");
    }
}

#[test]
fn stores_gets_lists_and_deletes_values() {
    let folder = Folder::new();
    text(&mut folder.arena("create a --size 8MiB --nodes 0-0"));
    for len in [0, 1000, 3 << 20] {
        let value: Vec<_> = (0..len).map(|at| (at % 251) as u8).collect();
        fs::write(folder.0.path().join("file"), &value).unwrap();
        text(&mut folder.arena("put a named file"));
        text(folder.arena("put a piped").stdin(File::open(folder.0.path().join("file")).unwrap()));
        for key in ["named", "piped"] {
            assert!(folder.arena("get a").arg(key).output().unwrap().stdout == value);
        }
    }
    text(folder.arena("put a").arg(OsStr::from_bytes(b"\x1b[2J\n\\\xff\xc3\xa9")));
    assert_eq!(text(&mut folder.arena("keys a")), "\\u{1b}[2J\\n\\\\\\xffé\nnamed\npiped\n");
    assert!(folder.arena("keys a -0").output().unwrap().stdout.ends_with(b"\xa9\0named\0piped\0"));

    assert_fails(&mut folder.arena("put a named file"), 1, "no free run that long");
    assert_fails(&mut folder.arena("put a named /dev/zero"), 1, "longer than the arena");
    assert_fails(&mut folder.arena("put a named none"), 1, "cannot read \"none\"");
    assert_fails(&mut folder.arena("put a named ."), 1, "cannot read \".\"");
    text(&mut folder.arena("del a named"));
    for command in ["get a named", "del a named"] {
        assert_fails(&mut folder.arena(command), 1, "has no key \"named\"");
    }
    let stat = json(&mut folder.arena("stat a"));
    assert_eq!([&stat["keys"], &stat["hits"], &stat["misses"], &stat["evictions"]], [2, 6, 1, 0]);
}

#[test]
fn bad_input_names_the_fix() {
    let folder = Folder::new();
    fs::write(folder.0.path().join("pinhold.junk"), "junk").unwrap();
    for (arguments, code, words) in [
        ("create a", 2, "--size"),
        ("create a --size lots", 2, "is not a size"),
        ("create a --size 1M --mode 9", 2, "like 600"),
        ("create a --size 1M --nodes 1-0", 2, "such as 0,1 or 0-3"),
        ("create a --size 1M --nodes 0-4000000000", 2, "such as 0,1 or 0-3"),
        ("create a --size 1M --nodes 0-1,1000-1002", 1, "nodes [0, 1, 1000, 1001, 1002]"),
        ("create a --size 1K", 1, "1 MiB to 8 TiB"),
        ("create a --size 7T", 1, "--shm-size"),
        ("create ../a --size 1M", 1, "cannot name an arena"),
        ("stat junk", 1, "not a pinhold arena"),
    ] {
        assert_fails(&mut folder.arena(arguments), code, words);
    }
    assert_says(&json(&mut folder.arena("ls"))["arenas"][0]["error"], "not a pinhold arena");
}

#[test]
fn an_unbound_arena_says_so() {
    alone(|| {
        refuse_system_calls(&[libc::SYS_mbind]);
        let folder = Folder::new();
        let said = folder.arena("create a --size 1M").output().unwrap().stderr;
        assert_says(&String::from_utf8(said).unwrap(), "not bound to NUMA nodes");
        assert_says(&text(&mut folder.arena("stat a")), "unbound");
    });
}

#[test]
fn a_disk_outlasts_its_arena_and_is_checked() {
    let folder = Folder::new();
    let create = || text(&mut folder.arena("create train --size 1m --disk d --disk-size 8m"));
    assert_fails(&mut folder.arena("create train --size 1m --disk d"), 2, "--disk-size");
    create();
    fs::write(folder.0.path().join("value"), "x".repeat(200_000)).unwrap();
    for key in 0..5 {
        text(&mut folder.arena(&format!("put train {key} value")));
    }
    for verb in ["del train 4", "flush train", "compact train", "check train", "rm train"] {
        text(&mut folder.arena(verb));
    }
    create();
    assert_eq!(text(&mut folder.arena("keys train")), "0\n1\n2\n3\n");
    assert_eq!(text(&mut folder.arena("get train 3")).len(), 200_000);
    let stat = json(&mut folder.arena("stat train"));
    assert_eq!([&stat["keys"], &stat["disk"]["reads"], &stat["disk"]["size"]], [4, 1, 8 << 20]);
    assert_says(&text(&mut folder.arena("stat train")), "4, of which memory has 1");

    let files = fs::read_dir(folder.0.path().join("d")).unwrap().map(|it| it.unwrap().path());
    let first = files.filter(|path| path.extension() == Some("values".as_ref())).min().unwrap();
    File::options().write(true).open(first).unwrap().write_all_at(b"y", 1000).unwrap();
    assert_fails(&mut folder.arena("check train"), 1, "1 of its 4 values are damaged");
    assert_fails(&mut folder.arena("get train 0"), 1, "no key");
    text(&mut folder.arena("create plain --size 1m"));
    assert_fails(&mut folder.arena("flush plain"), 1, "no disk");
}
