//! What a pinned pool adds to a fork, at which the kernel copies every pinned page at once.

use std::time::Instant;
use std::{io, ptr};

use anyhow::{Result, ensure};
use io_uring::IoUring;
use peers::Figure;
use pinhold::registrar::Uring;
use pinhold::{Domain, Pool};

use crate::BUDGET;

const BUFFER: usize = 64 << 10;
const TURNS: usize = 9;

/// Milliseconds for one fork beside a pool that io_uring has pinned. The pool has half of the
/// default budget, up to [`BUDGET`].
fn time_a_fork(wipe: bool) -> Result<f64> {
    let ring = IoUring::new(1)?;
    let domain = Domain::builder(Uring::weak(&ring, 0..1024)?).build()?;
    let count = BUDGET.min(domain.budget().limit() / 2) / BUFFER;
    let _pool = Pool::builder(&domain).preallocate(BUFFER, count).wipe_on_fork(wipe).build()?;
    let start = Instant::now();
    // SAFETY: the child only leaves.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: the call takes only a number.
        unsafe { libc::_exit(0) };
    }
    let time = start.elapsed();
    ensure!(child > 0, "cannot fork: {}", io::Error::last_os_error());
    // SAFETY: the status may be null.
    unsafe { libc::waitpid(child, ptr::null_mut(), 0) };
    Ok(time.as_secs_f64() * 1e3)
}

/// The median fork with `wipe_on_fork`, against the median without.
pub fn wiped_against_copied() -> Result<Figure> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..TURNS {
        times[0].push(time_a_fork(true)?);
        times[1].push(time_a_fork(false)?);
    }
    let [wiped, copied] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[TURNS / 2]
    });
    Ok(Figure::excess(wiped, "a copied pool", copied, "ms"))
}
