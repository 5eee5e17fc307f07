//! An arena of format 1, which every release must open and go on with.
//!
//! It has two sub-pools, values, exports, a frozen block and a retired entry, and a dead client
//! that owns, keeps and holds blocks. `format-1.runs` must never change.

use std::fs;
use std::os::unix::fs::FileExt;

use pinhold::Arena;
use tempfile::TempDir;

use crate::script::{IMAGE, handle_at, set_setting};
use crate::support::*;

const SMALL_KEYS: u32 = 600;

/// Bytes that are mostly zero, to keep the file small.
fn sparse(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    (bytes[0], bytes[len - 1]) = (1, 2);
    bytes
}

/// A copy of the fixture, as the arena `a` of a new folder.
pub fn unpack() -> (TempDir, fs::File) {
    let folder = named().0;
    let path = folder.path().join("pinhold.a");
    fs::write(&path, &*IMAGE).unwrap();
    (folder, fs::File::options().read(true).write(true).open(path).unwrap())
}

#[test]
fn format_1_still_works() {
    let (folder, _) = unpack();
    let arena = Arena::builder("a").folder(folder.path()).size(MIB).open().unwrap();
    arena.check().unwrap();
    assert_eq!(arena.key_count().unwrap(), SMALL_KEYS as usize + 5);
    for key in 0..SMALL_KEYS {
        assert_eq!(*arena.get(format!("sample/{key}")).unwrap().unwrap(), key.to_le_bytes());
    }
    for (key, len) in [("k", 8192), ("across", 400_000)] {
        assert_eq!(*arena.get(key).unwrap().unwrap(), sparse(len));
    }
    for (key, len) in [("small export", 100), ("large export", 20_000)] {
        assert_eq!(*arena.claim(handle_at(&arena, key).unwrap()).unwrap(), sparse(len));
    }
    arena.reclaim().unwrap();
    assert!(arena.view(handle_at(&arena, "frozen").unwrap()).is_err(), "its reader is dead");
    assert_all_free(&arena);
}

#[test]
fn what_format_1_leaves_spare_is_ignored_and_kept() {
    let (folder, file) = unpack();
    set_setting(&file, 3, !31);
    set_setting(&file, 14, u64::MAX);
    // In the header, the first sub-pool and the first lane.
    let spare = [232..256, 280..384, 472..512, 528..640, 656..1920, 8248..8256, 8312..8320];
    let spare = spare.into_iter().chain([10_320..10_368, 10_376..12_288]);
    let spare = Vec::from_iter(spare.chain([16_400..16_512, 16_528..16_640]));
    // What the first release left spare and is now a hint may have any value too.
    let hints = [168..232, 456..472, 1920..4096, 8232..8248, 16_392..16_400, 20_096..20_480];
    for bytes in spare.iter().cloned().chain(hints) {
        file.write_all_at(&vec![0xa5; bytes.len()], bytes.start as u64).unwrap();
    }
    let arena = Arena::from_fd(&file).unwrap();
    for key in ["small export", "large export"] {
        arena.claim(handle_at(&arena, key).unwrap()).unwrap();
    }
    for key in 0..100 {
        let made = arena.get_or_put([key], || Ok::<_, pinhold::Error>([key])).unwrap();
        assert_eq!(*made, [key]);
    }
    assert_all_free(&arena);
    let after = fs::read(folder.path().join("pinhold.a")).unwrap();
    assert!(spare.into_iter().flatten().all(|at| after[at] == 0xa5));
}
