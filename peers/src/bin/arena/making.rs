//! Creating an arena, against reserving as much memory with `fallocate` on one thread.

use std::os::fd::AsRawFd;
use std::time::Instant;
use std::{io, thread};

use anyhow::{Result, ensure};
use peers::{Figure, Rows, median};
use pinhold::Arena;

use crate::GIB;

pub fn add(rows: &Rows) {
    for (gibs, turns) in [(1, 9), (10, 3)] {
        rows.add(&format!("making/{gibs}GiB"), || against_fallocate(gibs * GIB, turns));
    }
}

/// Milliseconds to make something. Dropping it is not timed.
fn time<T>(make: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    make().map(|_made| start.elapsed().as_secs_f64() * 1e3)
}

fn against_fallocate(size: usize, turns: usize) -> Result<Figure> {
    let folder = tempfile::tempdir_in("/dev/shm")?;
    let builder = Arena::builder("made").folder(folder.path()).size(size).temporary(true);
    let fallocate = || {
        let file = tempfile::tempfile_in(&folder)?;
        // SAFETY: the call takes only numbers.
        let status = unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, size as libc::off_t) };
        ensure!(status == 0, "cannot reserve the memory: {}", io::Error::last_os_error());
        Ok(file)
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..turns {
        // The arena goes first, since it refuses a size that the machine has no memory for.
        ours.push(time(|| Ok(builder.create()?))?);
        theirs.push(time(fallocate)?);
    }
    let against = format!("fallocate, on one of {} CPUs", thread::available_parallelism()?);
    Ok(Figure::speedup(median(ours), &against, median(theirs), "ms").at_least(1.0))
}
