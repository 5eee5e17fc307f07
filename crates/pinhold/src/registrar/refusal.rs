//! What a card means when it refuses a region.

use std::io;
use std::ptr::NonNull;

use super::access::Access;
use super::failure::{explain, explain_as, zero_limit_as_no_room};
use crate::sys::{map, page_span, vma};

/// Broadcom's `bnxt_re` answers `EIO` or `EFAULT` when its tables are full. Those count as a lack of
/// room if the device `has_regions` to give up, and nothing is wrong with the memory.
pub(super) fn in_words(
    error: io::Error,
    start: NonNull<u8>,
    len: usize,
    access: Access,
    has_regions: bool,
) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EIO | libc::EFAULT) if has_regions && can_be_pinned(start, len, access) => {
            explain_as(io::ErrorKind::StorageFull, error, "the card seems to have no room for it")
        }
        Some(libc::EFAULT) => explain(
            error,
            "the memory must be mapped and, if the device is to write it, writable and not backed \
             by a disk file",
        ),
        _ => zero_limit_as_no_room(error),
    }
}

pub(super) fn can_be_pinned(start: NonNull<u8>, len: usize, access: Access) -> bool {
    let (pages, writes) =
        (page_span(start.addr().get(), len), access.contains(Access::LOCAL_WRITE));
    let is_on_disk =
        || vma::within(&pages).is_none_or(|all| all.iter().any(|it| it.writes_to_disk));
    !(writes && is_on_disk()) && map::populate(&pages, writes).is_ok()
}
