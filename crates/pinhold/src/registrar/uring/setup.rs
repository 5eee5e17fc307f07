//! Checking a caller's ring and readying its table.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use super::reservation::{Reservation, Reservations};
use super::ring::Ring;
use crate::runtime::background;
use crate::runtime::fork::PerProcess;
use crate::{Error, ErrorKind, Result};

pub(super) fn own(ring: BorrowedFd<'_>) -> Result<Ring> {
    Ok(Ring::Own(ring.try_clone_to_owned().map_err(refusal)?.into()))
}

pub(super) fn weak(ring: BorrowedFd<'_>) -> Result<Ring> {
    // A descriptor that is no ring at all gets its own error first.
    own(ring)?.enter().map_err(refusal)?;
    Ring::weak(ring).ok_or_else(|| {
        let message = "cannot use the ring without keeping it open: before Linux 5.16, it cannot be \
                       told from a later ring with its number. Use a newer kernel, or `Uring::new`.";
        Error::new(ErrorKind::Unsupported, message)
    })
}

/// Reserves `slots`, and makes sure that the ring's table has them.
pub(super) fn attach(ring: Ring, slots: &Range<u16>) -> Result<(Ring, Option<Reservation>)> {
    static RESERVED: PerProcess<Reservations> = PerProcess::new();
    ring.enter().map_err(refusal)?;
    let reservation = ring.identity().map(|ring| RESERVED.get_or_inherit().reserve(ring, slots));
    let reservation = reservation.transpose().map_err(|taken| {
        let message = format!(
            "cannot use slots {slots:?} of the ring: another registrar has slots {taken:?}. \
             Give each registrar slots of its own, and a forked child a ring of its own."
        );
        Error::new(ErrorKind::Busy, message)
    })?;
    match ring.make_table(slots.end) {
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => check_table(&ring, slots)?,
        made => made.map_err(refusal)?,
    }
    Ok((ring, reservation))
}

fn check_table(ring: &Ring, slots: &Range<u16>) -> Result<()> {
    ring.probe(slots.end - 1).map_err(|error| match error.raw_os_error() {
        Some(libc::EINVAL) => Error::invalid(format!(
            "cannot use slots {slots:?} of the ring: it already has a table of fixed buffers, \
             with fewer than {} slots. Ask for slots inside that table, or unregister it first.",
            slots.end
        )),
        _ => refusal(error),
    })
}

/// Whether any ring refuses other threads. No call reports a ring's flags, so a thread tries.
pub(super) fn any_single_issuer(rings: &[Ring], slot: u16) -> Result<bool> {
    let refuses =
        |ring: &Ring| ring.probe(slot).is_err_and(|e| e.raw_os_error() == Some(libc::EEXIST));
    background::on_another_thread(c"pinhold-probe", || rings.iter().any(refuses)).map_err(|error| {
        let message = format!(
            "cannot start the thread that asks whether the ring is SINGLE_ISSUER: {error}. Raise \
             the limit on threads (ulimit -u, or the cgroup's pids.max)."
        );
        Error::caused(ErrorKind::Os, message, &error)
    })
}

fn refusal(error: io::Error) -> Error {
    let (kind, why) = match error.raw_os_error().unwrap_or(0) {
        libc::EOPNOTSUPP => (ErrorKind::InvalidInput, "the descriptor is not an io_uring"),
        libc::EBADFD => (
            ErrorKind::InvalidInput,
            "it is disabled, so the thread that will own it is not known. Enable it first",
        ),
        libc::EEXIST => (
            ErrorKind::WrongThread,
            "it is SINGLE_ISSUER and belongs to another thread. Make its registrar on that thread",
        ),
        libc::EACCES => (
            ErrorKind::PermissionDenied,
            "its restrictions forbid it. Allow IORING_REGISTER_BUFFERS2 and \
             IORING_REGISTER_BUFFERS_UPDATE",
        ),
        libc::EINVAL => (
            ErrorKind::Unsupported,
            "this kernel cannot update a table of fixed buffers. Use Linux 5.13 or later",
        ),
        libc::EPERM | libc::ENOSYS => (
            ErrorKind::Unsupported,
            "this process may not use io_uring. Allow its system calls in the seccomp profile, \
             or use the mlock registrar",
        ),
        _ => return Error::caused(ErrorKind::Os, format!("cannot use the ring: {error}"), &error),
    };
    Error::caused(kind, format!("cannot use the ring: {why}."), &error)
}
