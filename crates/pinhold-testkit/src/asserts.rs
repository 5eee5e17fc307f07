//! Assertions about errors, and about what another thread does.

use std::fmt::Display;
use std::thread;
use std::time::{Duration, Instant};

use pinhold::{Error, ErrorKind};

/// Asserts that the message of `error` contains `words`.
#[track_caller]
pub fn assert_says(error: &dyn Display, words: &str) {
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
}

/// Asserts that `result` is an error of this kind, whose message contains `words`.
#[track_caller]
pub fn assert_fails<T>(result: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("the call should have failed").into();
    assert_says(&error, words);
    assert_eq!(error.kind(), kind, "{error}");
}

/// Polls `done` until it returns true, and fails after a minute.
#[track_caller]
pub fn eventually(what: &str, done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened that {what}");
        thread::sleep(Duration::from_millis(1));
    }
}
