//! Arenas with a disk. Kills at every write and power cuts are unit tests of the library.
//!
//! A forked child keeps the locks of all open folders, so a test that forks or reopens runs alone.

mod damage;
mod folders;
mod memory;
mod reading;
mod script;
mod sharing;
mod space;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pinhold::Arena;
use pinhold::arena::{ArenaBuilder, DiskStats};
use tempfile::TempDir;

use crate::support::*;

/// A folder on the file system for temporary files, and a builder for an arena on it.
fn on_disk(memory: usize, disk: usize) -> (TempDir, ArenaBuilder) {
    let folder = tempfile::tempdir().unwrap();
    let builder = Arena::anonymous().size(memory).disk(folder.path(), disk);
    (folder, builder)
}

/// The same in `/dev/shm`, where syncs take no time.
fn in_shm(memory: usize, disk: usize) -> (TempDir, ArenaBuilder) {
    let folder = named().0;
    let builder = Arena::anonymous().size(memory).disk(folder.path(), disk);
    (folder, builder)
}

fn stats(arena: &Arena) -> DiskStats {
    arena.disk_stats().unwrap()
}

fn put(arena: &Arena, key: u64, len: usize) -> pinhold::Result<()> {
    arena.put(key.to_le_bytes(), pattern(key, len))
}

#[track_caller]
fn assert_has(arena: &Arena, key: u64, len: usize) {
    let view = arena.get(key.to_le_bytes()).unwrap();
    assert!(view.is_some_and(|view| *view == pattern(key, len)), "{key} is missing or wrong");
}

/// The folder's files whose names end so, in order.
fn files(folder: &Path, end: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut found = Vec::from_iter(all.filter(|path| path.to_str().unwrap().ends_with(end)));
    found.sort();
    found
}

/// The bytes that the folder takes of its file system.
fn footprint(folder: &Path) -> usize {
    let all = files(folder, "").into_iter().chain([folder.into()]);
    let sizes = all.filter_map(|path| fs::metadata(path).ok());
    // `disk_size` is counted in blocks of 4 KiB, and a file system may have larger ones.
    let size = |it: fs::Metadata| match it.blksize() {
        ..=4096 => it.len().max(it.blocks() * 512),
        _ => it.len().next_multiple_of(4096),
    };
    sizes.map(size).sum::<u64>() as usize
}

fn copy_of(folder: &Path) -> TempDir {
    let copy = named().0;
    for path in files(folder, "") {
        fs::copy(&path, copy.path().join(path.file_name().unwrap())).unwrap();
    }
    copy
}
