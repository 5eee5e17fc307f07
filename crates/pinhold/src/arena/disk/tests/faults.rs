//! Each change to the files fails in turn, as on a full or a failing device.

use std::io;

use super::super::files::FileStep;
use super::super::files::watch::WATCHER;
use super::{Contents, assert_lasts, contents, new_folder, on, put};
use crate::ErrorKind;
use crate::arena::{Arena, WhenFull};

/// Puts, removes, flushes and compacts. Returns the errors, and what the calls that succeeded made.
fn work(arena: &Arena, mut made: Contents) -> (Vec<crate::Error>, Contents) {
    let mut errors = Vec::new();
    for (key, len) in [(0, 30_000), (1, 30_000), (9, 100), (2, 0), (3, 100)] {
        let outcome = match len {
            0 => arena.remove_key([key]).map(|_| made.remove(&key)),
            _ => put(arena, key, 2, len).map(|()| made.insert(key, (2, len))),
        };
        errors.extend(outcome.err());
    }
    errors.extend([arena.flush(), arena.compact()].into_iter().filter_map(Result::err));
    (errors, made)
}

/// Fails the steps that `picks` counts, from each in turn on. Returns how many runs had an error.
fn fail_from_each(code: i32, picks: fn(FileStep<'_>) -> bool, after: impl Fn(&Arena)) -> usize {
    let mut failed = 0;
    for sound in 0.. {
        let folder = new_folder();
        let builder = on(folder.path(), WhenFull::Refuse);
        let arena = builder.create().unwrap();
        (0..5).for_each(|key| put(&arena, key, 1, 15_000).unwrap());
        let (before, mut steps) = (contents(&arena), 0);
        WATCHER.set(Some(Box::new(move |step| {
            steps += usize::from(picks(step));
            let fails = picks(step) && steps > sound;
            if fails { Err(io::Error::from_raw_os_error(code)) } else { Ok(()) }
        })));
        let (errors, made) = work(&arena, before);
        WATCHER.set(None);
        if errors.is_empty() {
            break;
        }
        for error in errors {
            let kind = if code == libc::ENOSPC { ErrorKind::Exhausted } else { ErrorKind::Os };
            assert_eq!((error.kind(), error.raw_os_error()), (kind, Some(code)), "{error}");
            assert!(error.to_string().contains(folder.path().to_str().unwrap()), "{error}");
        }
        assert_eq!(contents(&arena), made);
        after(&arena);
        drop(arena);
        let arena = builder.create().unwrap();
        assert_eq!(contents(&arena), made);
        assert_lasts(arena, folder.path());
        failed += 1;
    }
    failed
}

#[test]
fn a_call_that_fails_changes_nothing_and_the_disk_goes_on() {
    crate::testkit::alone(|| {
        let is_change = |step: FileStep<'_>| matches!(step, FileStep::Change);
        let goes_on = |arena: &Arena| {
            arena.flush().and_then(|()| arena.compact()).and_then(|()| arena.check()).unwrap();
        };
        assert!(fail_from_each(libc::ENOSPC, is_change, goes_on) > 10);
    });
}

#[test]
fn after_a_sync_has_failed_no_flush_claims_success() {
    crate::testkit::alone(|| {
        let is_sync = |step: FileStep<'_>| matches!(step, FileStep::Sync(_));
        let is_refused = |arena: &Arena| {
            for error in
                [arena.flush(), put(arena, 0, 3, 10), arena.check()].map(Result::unwrap_err)
            {
                assert!(error.to_string().contains("did not reach its device"), "{error}");
            }
        };
        assert!(fail_from_each(libc::EIO, is_sync, is_refused) > 5);
    });
}
