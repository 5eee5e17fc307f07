//! Before Linux 6.4, the kernel gives an emptied slot's pages back to the memlock limit about a
//! second late, and no call hurries them. Without a wait, a domain that has just made room would
//! still be refused.

use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::runtime::fork::PerProcess;
use crate::sys::sync::lock;

/// The kernel's second, with as much again for a busy machine.
const LONGEST: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(10);

/// All rings share this time, as they draw on one limit.
static LAST_RELEASE: PerProcess<Mutex<Option<Instant>>> = PerProcess::new();

/// Notes that a slot was emptied just now, on a kernel that lags.
pub(super) fn note_release() {
    *lock(LAST_RELEASE.get()) = Some(Instant::now());
}

/// Calls `pin`, and again while it lacks room that may be on its way back.
pub(super) fn outwait(pin: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let lacks_room = |outcome: &io::Result<()>| {
        outcome.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOMEM))
    };
    let mut outcome = pin();
    // The time is read once, so that later releases cannot make the wait endless.
    let released = lacks_room(&outcome).then(|| *lock(LAST_RELEASE.get())).flatten();
    while lacks_room(&outcome) && released.is_some_and(|then| then.elapsed() < LONGEST) {
        thread::sleep(PAUSE);
        outcome = pin();
    }
    outcome
}
