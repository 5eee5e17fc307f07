//! What `top --once`, `top --json` and `metrics` say of arenas.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, chown, symlink};
use std::process::Command;

use pinhold::Arena;
use pinhold::arena::{ArenaBuilder, WhenFull};
use pinhold_testkit::{ForkedChild, alone, assert_says, exit_after, skip};
use serde_json::{Value, json};

use crate::arena::Folder;
use crate::support::{assert_fails, json, pinhold, text};

impl Folder {
    pub fn pinhold(&self, arguments: &str) -> Command {
        let mut command = pinhold(arguments);
        command.env("PINHOLD_DIR", self.0.path());
        command
    }

    pub fn builder(&self, name: &str) -> ArenaBuilder {
        Arena::builder(name).folder(self.0.path()).size(2 << 20)
    }

    pub fn top(&self) -> Value {
        json(&mut self.pinhold("top"))
    }

    /// The text of `top --once`, with one space between its words.
    pub fn once(&self) -> String {
        let text = text(&mut self.pinhold("top --once"));
        String::from_iter(
            text.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" ") + "\n"),
        )
    }
}

#[test]
fn an_empty_machine_is_no_failure_but_a_missing_folder_is() {
    let folder = Folder::new();
    let output = folder.pinhold("top --once").output().unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(0), &[][..]));
    assert_says(&String::from_utf8(output.stderr).unwrap(), "PINHOLD_METRICS=1");
    assert_eq!(text(&mut folder.pinhold("metrics")), "");
    assert_eq!(json(&mut folder.pinhold("top --once"))["arenas"], json!([]));
    for arguments in ["top", "top --once", "top --json", "metrics"] {
        assert_fails(pinhold(arguments).env("PINHOLD_DIR", "/no/such"), 1, "/no/such");
    }
    for interval in ["0", "nan", "1e99", "fast"] {
        assert_fails(pinhold("top --interval").arg(interval), 2, "0.1 to 86400");
    }
}

#[test]
fn the_figures_are_those_of_the_arena() {
    let folder = Folder::new();
    let arena = folder.builder("train").when_full(WhenFull::Evict).create().unwrap();
    (0..40).for_each(|at| arena.put(format!("filler/{at}"), [0; 100_000]).unwrap());
    arena.clear().unwrap();
    let token = format!("py1.job:{}0123456789abcdef/9/0", "0".repeat(32));
    for key in ["py1.dataset:a%2Fb/9/0", "py1.dataset:a%2Fb/9/1", "py1.dataset:a%2Fb/9/2", &token] {
        arena.put(key, [0; 100]).unwrap();
    }
    let _held = ([(); 3].map(|()| arena.get(&token).unwrap()), arena.alloc(1 << 20).unwrap());
    assert!(arena.get("none").unwrap().is_none());
    let stat = json(&mut folder.arena("stat train"));
    arena.remove_key("py1.dataset:a%2Fb/9/2").unwrap();

    let top = &folder.top()["arenas"][0];
    for field in ["name", "id", "size", "capacity", "hits", "misses", "evictions", "clients"] {
        assert_eq!(top[field], stat[field], "{field}");
    }
    let used = arena.capacity() - stat["free_bytes"].as_u64().unwrap() as usize;
    assert_eq!((&top["used_bytes"], &top["keys"]), (&json!(used), &json!(3)));
    let datasets = json!([
        { "name": "a/b", "job": null, "samples": 2, "bytes": 200, "samples_in_memory": 2 },
        { "name": null, "job": "0123456789abcdef", "samples": 1, "bytes": 100, "samples_in_memory": 1 },
    ]);
    assert_eq!(top["datasets"], datasets);

    let (words, evictions, pid) = (folder.once(), arena.counters().evictions(), std::process::id());
    let fill = 100.0 * used as f64 / arena.capacity() as f64;
    assert!(evictions > 0);
    assert_says(&words, &format!("train {fill:.1}% 2 MiB 75.0% 4 {evictions} 3 1\n"));
    assert_says(&words, "a/b train 2 200 B 2\n(job 0123456789abcdef) train 1 100 B 1\n");
    assert_says(&words, &format!("train {pid} alive 1 MiB 1 3\n"));
    let metrics = text(&mut folder.pinhold("metrics"));
    assert_says(&metrics, "counter\npinhold_arena_hits_total{arena=\"train\"} 3\n");
    assert_says(&metrics, &format!("gauge\npinhold_arena_used_bytes{{arena=\"train\"}} {used}\n"));
    assert_says(&metrics, "pinhold_dataset_samples{arena=\"train\",dataset=\"a/b\"} 2\n");
    assert_says(&metrics, &format!("pinhold_client_views{{arena=\"train\",pid=\"{pid}\"}} 3\n"));
}

#[test]
fn a_disk_has_its_traffic_and_its_whole_datasets() {
    let (folder, parent) = (Folder::new(), tempfile::tempdir().unwrap());
    let disk = parent.path().join("disk");
    let arena = folder.builder("big").disk(&disk, 16 << 20).create().unwrap();
    let key = |at| format!("py1.dataset:images/100/{at}");
    (0..100).for_each(|at| arena.put(key(at), [1; 40_000]).unwrap());
    arena.flush().unwrap();
    // These are in no summary yet.
    arena.put(key(0), [2; 7]).unwrap();
    arena.remove_key(key(1)).unwrap();
    (2..100).for_each(|at| assert!(arena.get(key(at)).unwrap().is_some()));

    let (top, stats) = (&folder.top()["arenas"][0], arena.disk_stats().unwrap());
    let stat = json(&mut folder.arena("stat big"));
    top["disk"]
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(it, value)| assert_eq!(*value, stat["disk"][it]));
    let (reads, in_memory) = (stats.reads(), stats.keys_in_memory());
    assert!(reads > 0 && in_memory < 99);
    let mut dataset = json!({ "name": "images", "job": null, "samples": 99,
        "bytes": 98 * 40_000 + 7, "samples_in_memory": in_memory });
    assert_eq!((&top["keys"], &top["datasets"][0]), (&json!(99), &dataset));
    assert_says(&folder.once(), &format!("% 16 MiB {reads} 3.8"));
    let metrics = text(&mut folder.pinhold("metrics"));
    assert_says(&metrics, &format!("pinhold_disk_reads_total{{arena=\"big\"}} {reads}\n"));

    // This is how the arena looks from a container that lacks the folder.
    fs::rename(&disk, parent.path().join("elsewhere")).unwrap();
    (dataset["samples"], dataset["bytes"]) = (Value::Null, Value::Null);
    assert_eq!(folder.top()["arenas"][0]["datasets"][0], dataset);
}

#[test]
fn it_needs_no_seat_and_no_lock_and_changes_nothing() {
    alone(|| {
        let folder = Folder::new();
        let arena = folder.builder("a").max_clients(1).create().unwrap();
        arena.put("py1.dataset:d/1/0", "sample").unwrap();
        // The locks of the census, the keys and the first sub-pool get the living client's id.
        let path = folder.0.path().join("pinhold.a");
        let file = File::options().write(true).open(&path).unwrap();
        let hold_locks = |holder: u64| {
            [128, 384, 8192].map(|offset| file.write_all_at(&holder.to_ne_bytes(), offset).unwrap())
        };
        hold_locks(1 << 16);
        let before = fs::read(&path).unwrap();
        assert_eq!(folder.top()["arenas"][0]["datasets"][0]["samples"], 1);
        assert_says(&text(&mut folder.pinhold("metrics")), "pinhold_arena_clients{arena=\"a\"} 1");
        assert!(fs::read(&path).unwrap() == before);
        hold_locks(0);
        assert_fails(&mut folder.arena("stat a"), 1, "all the 1 clients");
    });
}

#[test]
fn a_deserted_temporary_arena_shows_its_dead_client() {
    alone(|| {
        let folder = Folder::new();
        let Some(mut child) = ForkedChild::fork() else {
            exit_after(|| {
                let arena = folder.builder("a").temporary(true).create().unwrap();
                std::mem::forget((arena.alloc(1 << 20).unwrap(), arena));
            })
        };
        child.join();
        assert_says(&folder.once(), &format!("a {} dead 1 MiB 1 0\n", child.pid()));
        assert_says(&text(&mut folder.pinhold("metrics")), "dead_clients{arena=\"a\"} 1\n");
    });
}

#[test]
fn what_cannot_be_read_is_named_and_the_rest_is_shown() {
    let folder = Folder::new();
    let path = |name: &str| folder.0.path().join(format!("pinhold.{name}"));
    drop(["cut", "good", "theirs"].map(|name| folder.builder(name).create().unwrap()));
    File::options().write(true).open(path("cut")).unwrap().set_len(8192).unwrap();
    fs::write(path("junk"), "no arena").unwrap();
    symlink(path("good"), path("link")).unwrap();
    let arenas = &folder.top()["arenas"];
    for (at, words) in [(0, "cut short"), (2, "not a pinhold arena"), (3, "symbolic link")] {
        assert_says(&arenas[at]["error"], words);
    }
    let output = folder.pinhold("metrics").output().unwrap();
    assert!(output.status.success());
    assert_says(
        &String::from_utf8(output.stderr).unwrap(),
        "warning: cannot open the arena \"cut\"",
    );
    let metrics = String::from_utf8(output.stdout).unwrap();
    assert_says(
        &metrics,
        "pinhold_arena_up{arena=\"cut\"} 0\npinhold_arena_up{arena=\"good\"} 1\n",
    );
    assert_says(&folder.once(), "cut - - - - - - -\ngood 0.0% 2 MiB - 0 0 0 0\n");

    if chown(path("theirs"), Some(12345), None).is_err() {
        return skip("another user's arena: only root can make one");
    }
    assert_says(&folder.top()["arenas"][4]["error"], "another user (12345)");
    assert_eq!(json(&mut folder.pinhold("top --owner 12345"))["arenas"][4]["keys"], 0);
}

#[test]
fn names_stay_text() {
    let folder = Folder::new();
    let arena = folder.builder("a\"\\\u{202e}").create().unwrap();
    // The last two are not UTF-8, and are shown alike.
    for name in ["%1B%5B2J%0A%0D%C2%9B%7F", "%FE", "%FF"] {
        arena.put(format!("py1.dataset:{name}/1/0"), "sample").unwrap();
    }
    let [once, json, metrics] = ["top --once", "top --json", "metrics"].map(|arguments| {
        let text = text(&mut folder.pinhold(arguments));
        assert!(!text.contains(|it: char| it.is_control() && it != '\n' || it == '\u{202e}'));
        text
    });
    assert_says(&once, r"\u{1b}[2J\n\r\u{9b}\u{7f}");
    let arena = &serde_json::from_str::<Value>(&json).unwrap()["arenas"][0];
    assert_eq!(arena["datasets"][0]["name"], "\x1b[2J\n\r\u{9b}\x7f");
    let start = r#"pinhold_dataset_samples{arena="a\"\\\\u{202e}",dataset="#;
    assert_says(&metrics, &format!(r#"{start}"\\u{{1b}}[2J\n\\r\\u{{9b}}\\u{{7f}}"}} 1"#));
    assert_says(&metrics, &format!("{start}\"\u{fffd}\"}} 2\n"));
}
