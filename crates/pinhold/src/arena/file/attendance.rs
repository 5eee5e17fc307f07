//! Removing a temporary arena when its last client has gone.

use std::fs::{self, File};
use std::io;
use std::time::Duration;

use super::name::Name;
use super::open::{failed, is_at};
use crate::Result;
use crate::arena::shared::poll;
use crate::sys::shm::{self, ByteLock};

/// Every client of a temporary arena shares a lock on this byte.
const PRESENCE: u64 = 0;

/// Counts an open file among the clients of a temporary arena.
pub(crate) fn attend(file: &File, timeout: Duration) -> Result<()> {
    let attempt = || Ok(ByteLock::Shared.try_take(file, PRESENCE)?.then_some(()));
    outwait_last_client(timeout, attempt).map_err(|cause| failed("join the arena", &cause))
}

/// Ends a client's attendance, and removes the arena if no other attends.
pub(crate) fn remove_if_last(name: Option<&Name>, life: &File) {
    // Release first, so that of two clients that leave at once at least one finds itself alone.
    let _ = ByteLock::Released.try_take(life, PRESENCE);
    if let Some(name) = name {
        let _ = remove_if_unattended(name, life);
    }
}

/// Repeats `attempt` until it gives something. It gives nothing while a last client removes the
/// name.
fn outwait_last_client<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> io::Result<Option<T>>,
) -> io::Result<T> {
    let why = "its last client is stopped. Continue that process, or kill it.";
    poll(timeout, |_| std::thread::sleep(Duration::from_millis(1)), || attempt().transpose())
        .unwrap_or_else(|| Err(io::Error::new(io::ErrorKind::TimedOut, why)))
}

fn remove_if_unattended(name: &Name, file: &File) -> io::Result<()> {
    if !ByteLock::Exclusive.try_take(file, PRESENCE)? {
        return Ok(());
    }
    let removed = if is_at(file, name.path()) { fs::remove_file(name.path()) } else { Ok(()) };
    // Closing would not unlock: a process that is being spawned has a copy of the descriptor.
    ByteLock::Released.try_take(file, PRESENCE).and(removed)
}

/// Keeps a temporary arena from being removed while a client joins it.
pub(crate) struct Attendance(File);

impl Attendance {
    /// Returns `None` if the arena has gone, or is removed here because its clients are all dead.
    pub(crate) fn begin(name: &Name, file: &File, timeout: Duration) -> io::Result<Option<Self>> {
        let own = Self(shm::reopen(file)?);
        outwait_last_client(timeout, || {
            remove_if_unattended(name, &own.0)?;
            let is_gone = !is_at(file, name.path());
            Ok((is_gone || ByteLock::Shared.try_take(&own.0, PRESENCE)?).then_some(is_gone))
        })
        .map(|is_gone| (!is_gone && is_at(file, name.path())).then_some(own))
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        let _ = ByteLock::Released.try_take(&self.0, PRESENCE);
    }
}
