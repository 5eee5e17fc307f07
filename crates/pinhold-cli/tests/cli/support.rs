//! Running the program and reading what it says.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output};

use pinhold_testkit::assert_says;
use serde_json::Value;

/// `pinhold` with these arguments, which are separated by spaces.
pub fn pinhold(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pinhold"));
    command.args(arguments.split_whitespace());
    command
}

/// The standard output of a run that must succeed.
#[track_caller]
pub fn text(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&text(command.arg("--json"))).unwrap()
}

/// Asserts that the run prints no data, exits with `code`, and says `words`.
#[track_caller]
pub fn assert_fails(command: &mut Command, code: i32, words: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert_says(&String::from_utf8(stderr).unwrap(), words);
    assert_eq!((status.code(), &*stdout), (Some(code), &[][..]));
}

/// Asserts that a report of `bench` has a verified row for each of `sizes` in every strategy.
#[track_caller]
pub fn assert_rows(report: &Value, sizes: &[u64]) {
    const STRATEGIES: [&str; 5] = ["register-each", "pool", "cache", "copy", "arena"];
    let rows = report["rows"].as_array().unwrap();
    assert!(rows.iter().all(|row| row["verified"] == true), "{report:#}");
    assert!(rows.iter().all(|row| row["bytes_per_second"].as_u64().unwrap() > 0), "{report:#}");
    for strategy in STRATEGIES {
        let rows = rows.iter().filter(|row| row["strategy"] == strategy);
        let found: Vec<_> = rows.map(|row| row["size"].as_u64().unwrap()).collect();
        assert_eq!(found, sizes, "{strategy}");
    }
}

/// The entry of that name in a report of `doctor`.
pub fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
}

/// Lets the program lock only `bytes`, even if it runs as root.
pub fn with_memlock(command: &mut Command, bytes: u64) -> &mut Command {
    const CAP_IPC_LOCK: libc::c_ulong = 14;
    let restrict = move || {
        // SAFETY: the calls touch no memory but the limit. `prctl` fails harmlessly without root.
        let status = unsafe {
            libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK);
            libc::setrlimit(
                libc::RLIMIT_MEMLOCK,
                &libc::rlimit { rlim_cur: bytes, rlim_max: bytes },
            )
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // SAFETY: the closure only makes system calls, which a forked child may do.
    unsafe { command.pre_exec(restrict) }
}
