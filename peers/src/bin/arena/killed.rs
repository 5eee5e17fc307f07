//! The wait behind a process that is killed inside a lock. The kernel releases its file locks, and
//! so shows its death, only after it has freed that process's memory.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use anyhow::{Result, ensure};
use peers::{Figure, Mapping, Rows, median};
use pinhold::{Arena, ErrorKind};

use crate::{GIB, MIB};

const TURNS: usize = 3;

pub fn add(rows: &Rows) {
    for gibs in [1, 10] {
        rows.add(&format!("killed-holder/{gibs}GiB"), || {
            let waits = |size| (0..TURNS).map(|_| wait_behind(size)).collect::<Result<Vec<_>>>();
            let (large, small) = (median(waits(gibs * GIB)?), median(waits(MIB)?));
            Ok(Figure::excess(large, "a process of 1 MiB", small, "ms"))
        });
    }
}

/// Takes `size` bytes in ordinary pages, says so, and then writes to the arena for ever.
fn victim(arena: &Arena, size: usize, mut ready: impl Write) -> Result<()> {
    let memory = Mapping::private(size)?;
    for advice in [libc::MADV_NOHUGEPAGE, libc::MADV_POPULATE_WRITE] {
        // SAFETY: the range is the mapping, and the advice changes no contents.
        let status = unsafe { libc::madvise(memory.as_ptr().cast(), size, advice) };
        ensure!(status == 0, "cannot take the memory: {}", io::Error::last_os_error());
    }
    ready.write_all(&[0])?;
    loop {
        arena.put("key", "value")?;
    }
}

/// Milliseconds from the kill of a lock's holder to the end of another client's put.
fn wait_behind(size: usize) -> Result<f64> {
    let arena = Arena::anonymous().size(MIB).create()?;
    let hasty = Arena::anonymous().lock_timeout(Duration::ZERO).open_fd(&arena)?;
    let (mut is_ready, ready) = io::pipe()?;
    // SAFETY: this process has one thread. The calls take only numbers, and a status that may be
    // null. The child leaves by `_exit`, and its id stays its own until the last call reaps it.
    unsafe {
        let child = libc::fork();
        ensure!(child >= 0, "cannot fork: {}", io::Error::last_os_error());
        if child == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            eprintln!("{:?}", victim(&arena, size, ready));
            libc::_exit(1);
        }
        drop(ready);
        is_ready.read_exact(&mut [0])?;
        // The child is stopped again and again, until that finds it inside the keys' lock.
        loop {
            let mut status = 0;
            libc::kill(child, libc::SIGSTOP);
            libc::waitpid(child, &mut status, libc::WUNTRACED);
            ensure!(libc::WIFSTOPPED(status), "the process to be killed has failed");
            if hasty.remove_key("none").is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
                break;
            }
            libc::kill(child, libc::SIGCONT);
            thread::sleep(Duration::from_millis(1));
        }
        let start = Instant::now();
        libc::kill(child, libc::SIGKILL);
        arena.put("key", "value")?;
        let time = start.elapsed();
        libc::waitpid(child, ptr::null_mut(), 0);
        Ok(time.as_secs_f64() * 1e3)
    }
}
