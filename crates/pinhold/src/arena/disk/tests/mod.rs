//! Kills, stops, power cuts and failing calls, at each step of the disk's protocols.

mod cuts;
mod faults;
mod kills;
mod power;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::arena::{Arena, ArenaBuilder, WhenFull};

/// What an arena has: for each key, the version and the length of its value.
type Contents = BTreeMap<u8, (u8, usize)>;

fn value(key: u8, (version, len): (u8, usize)) -> Vec<u8> {
    [key, version].repeat(len / 2)
}

fn put(arena: &Arena, key: u8, version: u8, len: usize) -> crate::Result<()> {
    arena.put([key], value(key, (version, len)))
}

/// Reads every value, and asserts that each is whole.
#[track_caller]
fn contents(arena: &Arena) -> Contents {
    let read = |key: crate::Result<Vec<u8>>| {
        let key = key.unwrap()[0];
        let view = arena.get([key]).unwrap().expect("a listed key has a value");
        let found = (view[1], view.len());
        assert!(*view == value(key, found), "the value of {key} is torn");
        (key, found)
    };
    let all = Contents::from_iter(arena.keys().map(read));
    assert_eq!(all.len(), arena.key_count().unwrap());
    all
}

fn new_folder() -> TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

/// The smallest arena on the smallest disk, whose segments have 64 KiB.
fn on(folder: &Path, when_full: WhenFull) -> ArenaBuilder {
    Arena::anonymous().size(1 << 20).nodes([0]).when_full(when_full).disk(folder, 1 << 20)
}

/// The name and the bytes of each file.
fn files_in(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let read = |entry: std::io::Result<fs::DirEntry>| {
        let entry = entry.unwrap();
        (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
    };
    fs::read_dir(folder).unwrap().map(read).collect()
}

fn write_all(folder: &Path, files: &BTreeMap<String, Vec<u8>>) {
    files.iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
}

/// Asserts that a flush keeps exactly what the arena has, and that no dead value ever comes back.
#[track_caller]
fn assert_lasts(arena: Arena, folder: &Path) {
    let before = contents(&arena);
    arena.check().unwrap();
    arena.flush().unwrap();
    let bytes: usize = files_in(folder).values().map(Vec::len).sum();
    assert!(bytes <= arena.disk_stats().unwrap().used_bytes());
    // Removals alone leave the older segments in place, with any value that nothing has killed.
    let removed = Vec::from_iter(before.keys().copied().filter(|key| key % 4 != 3));
    let copy = new_folder();
    write_all(copy.path(), &files_in(folder));
    assert_eq!(contents(&on(copy.path(), WhenFull::Refuse).create().unwrap()), before);
    removed.iter().for_each(|&key| assert!(arena.remove_key([key]).unwrap()));
    drop(arena);
    let arena = on(folder, WhenFull::Refuse).create().unwrap();
    assert!(
        contents(&arena).into_iter().eq(before.into_iter().filter(|it| !removed.contains(&it.0)))
    );
    assert_eq!(arena.disk_stats().unwrap().damaged(), 0);
}
