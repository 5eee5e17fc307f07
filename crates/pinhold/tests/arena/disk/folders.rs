//! Which folders a disk takes, and whose they are.

use std::os::unix::fs::PermissionsExt;

use pinhold::ErrorKind::{Busy, Corrupt, InvalidInput, Unsupported};
use pinhold_testkit::alone;

use super::*;

fn contents(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    files(folder, "").into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[test]
fn opening_by_name_gives_the_disk_and_a_folder_has_one_arena() {
    alone(|| {
        let ((_names, by_name), (folder, other)) = (named(), in_shm(MIB, MIB));
        let builder = by_name.clone().size(MIB).disk(folder.path(), MIB);
        let arena = builder.open_or_create().unwrap();
        put(&arena, 1, 100).unwrap();
        let second = by_name.open().unwrap();
        assert_eq!(second.disk_folder(), Some(folder.path()));
        put(&second, 2, 100).unwrap();
        let before = contents(folder.path());
        assert_fails(by_name.clone().disk(folder.path(), 2 * MIB).open(), InvalidInput, "1 MiB");
        assert_fails(by_name.clone().disk("/elsewhere", MIB).open(), InvalidInput, "it has 1 MiB");

        // A copy is another folder, also while the first is in use.
        let copy = copy_of(folder.path());
        assert_has(&other.clone().disk(copy.path(), MIB).create().unwrap(), 2, 100);
        let view = arena.get(1u64.to_le_bytes()).unwrap();
        drop(arena);
        by_name.remove().unwrap();
        assert_fails(other.create(), Busy, "has it open");
        assert_eq!(contents(folder.path()), before);
        drop(second);
        drop(builder.create().unwrap());
        assert_fails(other.create(), Busy, "pinhold.a");
        assert_has(&by_name.open().unwrap(), 2, 100);
        assert_filled(&view.unwrap(), 1);
    });
}

#[test]
fn an_arena_whose_folder_has_changed_hands_is_refused() {
    alone(|| {
        let ((_names, by_name), (folder, other)) = (named(), in_shm(MIB, MIB));
        let first = other.create().unwrap();
        let descriptor = std::os::fd::AsFd::as_fd(&first).try_clone_to_owned().unwrap();
        drop(first);
        drop(by_name.clone().size(MIB).disk(folder.path(), MIB).create().unwrap());
        assert_fails(Arena::from_fd(descriptor), Corrupt, "taken by another arena");

        let (copy, path) = (copy_of(folder.path()), folder.path().to_owned());
        drop(folder);
        assert_fails(by_name.open(), Corrupt, "Remove the arena");
        fs::rename(copy.path(), &path).unwrap();
        assert_fails(by_name.open(), Corrupt, "replaced");
        fs::rename(&path, copy.path()).unwrap();
    });
}

#[test]
fn other_files_a_newer_format_and_too_small_a_size_are_refused_and_left_alone() {
    alone(|| {
        let (folder, builder) = in_shm(MIB, 8 * MIB);
        let refused = |builder: &ArenaBuilder, kind, words| {
            let data = || {
                Vec::from_iter(
                    contents(folder.path()).into_iter().filter(|it| it.0.extension().is_some()),
                )
            };
            let (before, count) = (data(), files(folder.path(), "").len());
            assert_fails(builder.create(), kind, words);
            assert!(data() == before && files(folder.path(), "").len() == count);
        };
        let (thesis, newer) =
            (folder.path().join("thesis.tex"), folder.path().join("pinhold-disk-2"));
        fs::write(&thesis, "years of work").unwrap();
        refused(&builder, InvalidInput, "thesis.tex");
        refused(&builder.clone().disk(&thesis, MIB), InvalidInput, "not a file");
        refused(&builder.clone().disk("", MIB), InvalidInput, "give a path");
        refused(
            &builder.clone().disk(folder.path().join("a"), 100),
            InvalidInput,
            "1 MiB to 8 TiB",
        );
        refused(&builder.clone().disk(folder.path().join("a"), MIB).size(1), InvalidInput, "1 MiB");
        fs::remove_file(thesis).unwrap();

        let arena = builder.create().unwrap();
        (0..100).for_each(|key| put(&arena, key, 30_000).unwrap());
        arena.flush().unwrap();
        drop(arena);
        refused(&builder.clone().disk(folder.path(), 6 * MIB), InvalidInput, "at least 8 MiB");
        fs::write(&newer, "").unwrap();
        refused(&builder, Unsupported, "format 2");
        fs::remove_file(newer).unwrap();
        for size in [7 * MIB + MIB / 2, 1 << 40] {
            let arena = builder.clone().size(4 * MIB).disk(folder.path(), size).create().unwrap();
            (0..100).for_each(|key| assert_has(&arena, key, 30_000));
        }
    });
}

#[test]
fn a_copy_made_of_hard_links_outlasts_the_original() {
    alone(|| {
        let ((folder, builder), copy) = (in_shm(MIB, MIB), named().0);
        put(&builder.create().unwrap(), 0, 1000).unwrap();
        for path in files(folder.path(), "") {
            fs::hard_link(&path, copy.path().join(path.file_name().unwrap())).unwrap();
        }
        builder.create().unwrap().clear().unwrap();
        assert_has(&builder.disk(copy.path(), MIB).create().unwrap(), 0, 1000);
    });
}

#[test]
fn an_arena_without_a_disk_says_so() {
    let ((_names, by_name), folder) = (named(), named().0);
    let arena = by_name.clone().size(MIB).create().unwrap();
    assert!(arena.disk_folder().is_none() && arena.disk_stats().is_none() && arena.flush().is_ok());
    assert_fails(by_name.disk(folder.path(), MIB).open_or_create(), InvalidInput, "it has none");
}

#[test]
fn the_files_are_as_private_as_the_arena() {
    alone(|| {
        let (parent, builder) = in_shm(MIB, MIB);
        let folder = parent.path().join("new/disk");
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        for wanted in [0o660, 0o600] {
            let arena = builder.clone().disk(&folder, MIB).mode(wanted).create().unwrap();
            put(&arena, 1, 100).unwrap();
            assert!(files(&folder, "").iter().all(|path| mode(path) == wanted));
        }
        assert_eq!(mode(&folder), 0o770);
    });
}

/// Disk format 1, which every release must open. The files in `format-1` must never change.
#[test]
fn format_1_still_opens() {
    let copy = named().0;
    for (name, bytes) in include!("format-1/list.in") {
        fs::write(copy.path().join(name), bytes).unwrap();
    }
    let arena = Arena::anonymous().size(MIB).disk(copy.path(), MIB).create().unwrap();
    let keys = ["kept", "replaced", "removed", "moved", "", "unflushed"];
    let found =
        keys.map(|key| arena.get(key).unwrap().map(|it| String::from_utf8(it.to_vec()).unwrap()));
    let long = "long ".repeat(100);
    let wanted = [Some(&*long), Some("new"), None, Some("copied"), Some(""), Some("last")];
    assert_eq!(found.each_ref().map(Option::as_deref), wanted);
    assert_eq!((arena.key_count().unwrap(), stats(&arena).damaged()), (5, 0));
    arena.check().unwrap();
}

#[test]
fn no_flush_succeeds_into_files_that_were_removed() {
    let (folder, builder) = in_shm(MIB, MIB);
    let arena = builder.create().unwrap();
    put(&arena, 1, 100).unwrap();
    fs::remove_file(files(folder.path(), "values").remove(0)).unwrap();
    assert_fails(arena.flush(), pinhold::ErrorKind::NotFound, "removed while in use");
}
