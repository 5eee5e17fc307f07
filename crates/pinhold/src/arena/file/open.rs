//! Checking a file that was opened, and reporting the system's errors.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::arena::format::{Geometry, SETTINGS_LEN, Unreadable, boot_mark};
use crate::sys::shm::ByteLock;
use crate::{Error, ErrorKind, Result};

/// An error of the system, of the kind that fits it.
pub(crate) fn failed(what: impl std::fmt::Display, cause: &io::Error) -> Error {
    let kind = match cause.kind() {
        io::ErrorKind::NotFound => ErrorKind::NotFound,
        io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
        io::ErrorKind::AlreadyExists => ErrorKind::AlreadyExists,
        io::ErrorKind::TimedOut => ErrorKind::TimedOut,
        io::ErrorKind::OutOfMemory | io::ErrorKind::StorageFull => ErrorKind::Exhausted,
        _ => ErrorKind::Os,
    };
    Error::caused(kind, format!("cannot {what}: {cause}"), cause)
}

/// Reads and checks the settings of the file that `what` describes.
pub(crate) fn read_geometry(file: &File, what: &str) -> Result<Geometry> {
    let refuse = |kind, why: &str| Error::new(kind, format!("cannot open {what}: {why}"));
    let no_arena = || refuse(ErrorKind::InvalidInput, "it is not a pinhold arena.");
    let metadata = file.metadata().map_err(|cause| failed(format_args!("open {what}"), &cause))?;
    let mut bytes = [0; SETTINGS_LEN];
    if !metadata.is_file() || file.read_exact_at(&mut bytes, 0).is_err() {
        return Err(no_arena());
    }
    let start_again = "Remove it and create it again.";
    let geometry = Geometry::from_bytes(&bytes).map_err(|why| match why {
        Unreadable::NoArena => no_arena(),
        Unreadable::Newer(version) => refuse(
            ErrorKind::Unsupported,
            &format!("it has format {version}, from a newer release than this. Upgrade pinhold."),
        ),
        Unreadable::Damaged => {
            refuse(ErrorKind::Corrupt, &format!("its header is damaged. {start_again}"))
        }
    })?;
    if metadata.len() < geometry.size as u64 {
        let (has, needs) = (metadata.len(), geometry.size);
        let why = format!("it is cut short, to {has} of {needs} bytes. {start_again}");
        return Err(refuse(ErrorKind::Corrupt, &why));
    }
    Ok(geometry)
}

/// The mark of the present boot, if the kernel tells its id.
pub(crate) fn this_boot() -> Option<u64> {
    fs::read("/proc/sys/kernel/random/boot_id").ok().map(|id| boot_mark(&id))
}

/// Whether an arena's file has outlasted a reboot, after which any of its pages may be an old one.
/// Some containers have a boot id of their own, so a file with any client's lock is of this boot.
pub(crate) fn is_of_an_earlier_boot(file: &File, geometry: &Geometry) -> bool {
    geometry.boot.is_some_and(|made_in| this_boot().is_some_and(|now| now != made_in))
        && !ByteLock::is_any_taken(file, 1).unwrap_or(false)
}

/// Whether `path` still leads to `file`.
pub(super) fn is_at(file: &File, path: &std::path::Path) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    let there = fs::symlink_metadata(path).map(identity).ok();
    there.is_some() && there == file.metadata().map(identity).ok()
}
