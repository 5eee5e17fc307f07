//! Keeping a new view back during a fork, so that a child never gets a view without a hazard.
//!
//! A reader takes its hazard and then reads the count of forks. A fork raises the count and then
//! copies the hazards. All four are SeqCst, so one side sees the other.

use std::thread;
use std::time::Duration;

use crate::arena::format::Word;
use crate::arena::shared::{Segment, poll};
use crate::sys::sync::Padded;
use crate::{Error, ErrorKind, Result};

/// A view waits at least this long for a fork, which may in turn be waiting for its thread.
const LONG_FORK: Duration = Duration::from_secs(10);

/// Counts the starts and the ends of forks, so it is odd during one.
static FORKS: Padded<Word> = Padded(Word::zero());

pub(super) fn count_start_or_end() {
    FORKS.bump();
}

/// The count, if a fork is under way that may have missed a hazard which was just taken.
#[inline(always)]
pub(super) fn fork_under_way() -> Option<u64> {
    Some(FORKS.get()).filter(|count| !count.is_multiple_of(2))
}

/// Waits for such a fork to end. Call it between taking a hazard and handing out its view.
#[inline(always)]
pub(crate) fn outlast_fork(segment: &Segment) -> Result<()> {
    fork_under_way().map_or(Ok(()), |seen| wait_for_fork(segment, seen))
}

#[cold]
fn wait_for_fork(segment: &Segment, seen: u64) -> Result<()> {
    let limit = segment.lock_timeout.max(LONG_FORK);
    let pause = |_| thread::sleep(Duration::from_micros(100));
    poll(limit, pause, || (FORKS.get() != seen).then_some(())).ok_or_else(|| {
        let message = format!(
            "cannot take a view: a fork of this process has not ended after {limit:?}. \
             Take none in a fork handler, or under a lock that one waits for."
        );
        Error::new(ErrorKind::TimedOut, message)
    })
}
