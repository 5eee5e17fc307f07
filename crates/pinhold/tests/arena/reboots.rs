//! An arena's file that has outlasted a reboot.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use pinhold::{Arena, ErrorKind};

use crate::script::set_setting;
use crate::support::*;

/// Makes the arena `a` one from another boot. Says whether it had the mark of this one.
fn reboot(folder: &Path) -> bool {
    let file = File::options().read(true).write(true).open(folder.join("pinhold.a")).unwrap();
    let mut mark = [0; 8];
    file.read_exact_at(&mut mark, 14 * 8).unwrap();
    set_setting(&file, 14, 0xb007 << 48 | 1);
    u64::from_ne_bytes(mark) >> 48 == 0xb007
}

#[test]
fn an_arena_in_memory_has_no_mark_and_one_from_another_boot_is_refused() {
    pinhold_testkit::alone(|| {
        let (folder, builder) = named();
        let builder = builder.size(MIB);
        let arena = builder.create().unwrap();
        assert!(!reboot(folder.path()));
        // A living client shows that only the id differs, as between some containers.
        drop((builder.open().unwrap(), arena));
        assert_fails(builder.open_or_create(), ErrorKind::Corrupt, "before a reboot");
        builder.remove().and_then(|()| builder.create()).unwrap();
    });
}

#[test]
#[cfg(feature = "disk")]
fn an_arena_with_a_disk_is_rebuilt_from_it() {
    pinhold_testkit::alone(|| {
        let ((folder, by_name), disk) = (named(), named().0);
        let builder = by_name.clone().size(MIB).disk(disk.path(), MIB);
        builder.create().unwrap().put("key", "value").unwrap();
        reboot(folder.path());
        assert_fails(by_name.open(), ErrorKind::Corrupt, "before a reboot");
        assert_eq!(*builder.open_or_create().unwrap().get("key").unwrap().unwrap(), *b"value");
        by_name.open().unwrap();
    });
}

#[test]
fn an_arena_records_its_boot_unless_its_folder_is_in_memory() {
    let folder = tempfile::tempdir().unwrap();
    let builder = Arena::builder("a").folder(folder.path()).size(MIB);
    drop(builder.create().unwrap());
    builder.open().unwrap();
    let kind = Command::new("stat").args(["-f", "-c", "%T"]).arg(folder.path()).output().unwrap();
    assert_eq!(reboot(folder.path()), kind.stdout != b"tmpfs\n");
}
