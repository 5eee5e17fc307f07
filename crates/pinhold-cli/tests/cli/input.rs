//! `bench` on files of every kind.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::thread;

use pinhold_testkit::assert_says;
use serde_json::json;

use crate::support::{assert_fails, assert_rows, json, pinhold, text};

fn bench(file: impl AsRef<Path>, arguments: &str) -> Command {
    let mut command = pinhold(&format!("bench --sizes 1000,64K {arguments}"));
    command.arg(file.as_ref());
    command
}

#[test]
fn a_tiny_file_is_repeated_and_left_unchanged() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(OsStr::from_bytes(b"a\n\xff\x1b.bin"));
    fs::write(&path, b"x").unwrap();
    let modified = || fs::metadata(&path).unwrap().modified().unwrap();
    let before = modified();
    let report = json(&mut bench(&path, "--time-limit 0.1"));
    assert_rows(&report, &[1000, 65536]);
    assert_eq!((&report["file"]["bytes"], &report["file"]["whole"]), (&json!(1), &json!(true)));
    assert_says(&text(&mut bench(&path, "--time-limit 0.1")), r#"a\n\xFF\u{1b}.bin" through"#);
    assert_eq!((fs::read(&path).unwrap(), modified()), (b"x".to_vec(), before));
}

#[test]
fn a_huge_file_is_streamed_in_bounded_memory_until_the_time_limit() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 40).unwrap();
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -d 262144 && exec "$0" bench --time-limit 1 --sizes 64K "$@""#]);
    let report = json(limited.arg(env!("CARGO_BIN_EXE_pinhold")).arg(file.path()));
    assert_rows(&report, &[65536]);
    assert_eq!(report["file"]["whole"], false);
    assert_says(&report["notes"], "--whole-file");
}

#[test]
fn a_pipe_is_read_to_its_end() {
    let (reader, mut writer) = io::pipe().unwrap();
    let feeder =
        thread::spawn(move || (0..=255).try_for_each(|byte| writer.write_all(&[byte; 9999])));
    let report = json(bench("/dev/stdin", "--whole-file").stdin(reader));
    feeder.join().unwrap().unwrap();
    assert_rows(&report, &[1000, 65536]);
    assert_eq!(report["file"], json!({ "path": "/dev/stdin", "bytes": 256 * 9999, "whole": true }));
}

#[test]
fn a_dash_is_the_rest_of_the_standard_input() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[7; 5000]).unwrap();
    file.seek(SeekFrom::Start(1000)).unwrap();
    let report = json(bench("-", "--time-limit 0.1").stdin(file));
    assert_eq!(report["file"], json!({ "path": "-", "bytes": 4000, "whole": true }));
}

#[test]
fn a_pipe_that_stalls_cannot_hold_the_run_past_its_time_limit() {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(b"only this").unwrap();
    let report = json(bench("/dev/stdin", "--time-limit 0.2").stdin(reader));
    assert_eq!(report["file"], json!({ "path": "/dev/stdin", "bytes": 9, "whole": false }));
}

#[test]
fn what_cannot_be_streamed_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    File::create(path("empty")).unwrap();
    text(Command::new("mkfifo").arg(path("fifo")));
    for (path, words) in [
        (path("absent"), "absent\": No such file"),
        (path("empty"), "it is empty"),
        (path("."), "it is a folder"),
        (path("fifo"), "no bytes within the time limit"),
        ("/dev/null".into(), "it is empty"),
        // Not even root may open the first for reading, or read the start of the second.
        ("/proc/sys/vm/drop_caches".into(), "Permission denied"),
        ("/proc/self/mem".into(), "cannot read \"/proc/self/mem\""),
    ] {
        assert_fails(&mut bench(path, "--time-limit 0.2"), 1, words);
    }
}
