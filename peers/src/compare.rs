//! Timing two sides against each other on a machine whose speed keeps changing.
//!
//! The sides take turns in short windows, so that both meet the same conditions. A pair of
//! windows counts if every worker kept its CPU and all of them really ran at the same time.

use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};
use std::{io, ptr, slice, thread};

use anyhow::{Result, ensure};

use crate::crew::{self, Lap, Post, Signals, Worker};
use crate::{Mapping, Side};

const WARM_UP_PAIRS: u64 = 100;
const WANTED_PAIRS: usize = 2500;
const FEWEST_PAIRS: usize = 25;
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// The share of a window in which all workers must have been running.
const LEAST_OVERLAP: f64 = 0.9;

/// The pairs of windows that counted.
pub struct Pairs {
    /// The name of the second side.
    pub(crate) against: String,
    /// Nanoseconds per operation and worker, on the first side and on the second.
    pub(crate) times: Vec<[f64; 2]>,
}

/// Times both sides. Worker 0 is the calling thread, and the others are new threads.
pub fn compare<'a>(ours: Side<'a>, theirs: Side<'a>) -> Result<Pairs> {
    with_crew(ours, theirs, |followers, lead| {
        thread::scope(|scope| {
            for (signals, post) in followers {
                scope.spawn(|| signals.follow(post));
            }
            lead()
        })
    })
}

/// Like [`compare`], but the workers after the first are forked processes. What a process must
/// not inherit is best made in the side's setup.
pub fn compare_in_processes<'a>(ours: Side<'a>, theirs: Side<'a>) -> Result<Pairs> {
    with_crew(ours, theirs, |followers, lead| {
        let children: Vec<_> =
            followers.into_iter().map(|(signals, post)| fork(|| signals.follow(post))).collect();
        let pairs = lead();
        for child in children {
            // SAFETY: the status may be null.
            unsafe { libc::waitpid(child, ptr::null_mut(), 0) };
        }
        pairs
    })
}

/// Runs `child` in a process that ends with this one, and returns its id.
pub fn fork(child: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child runs only its worker, which a row writes for that, and leaves by `_exit`.
    unsafe {
        let id = libc::fork();
        assert!(id >= 0, "cannot fork: {}", io::Error::last_os_error());
        if id == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            libc::_exit(panic::catch_unwind(AssertUnwindSafe(child)).is_err().into());
        }
        id
    }
}

type Lead<'a> = Box<dyn FnOnce() -> Result<Pairs> + 'a>;

/// Shares out the work. `start` starts the followers, leads, and waits for the followers' end.
fn with_crew<'a>(
    ours: Side<'a>,
    theirs: Side<'a>,
    start: impl FnOnce(Vec<(&Signals, Post<'a>)>, Lead) -> Result<Pairs>,
) -> Result<Pairs> {
    let shapes = [&ours, &theirs].map(|side| Shape { all: side.workers.len(), timed: side.timed });
    let workers = shapes[0].all.max(shapes[1].all);
    let cpus = crew::allowed_cpus()?;
    ensure!(cpus.len() >= workers, "this row needs {workers} CPUs, and may use {}", cpus.len());

    let shared = Mapping::shared(workers * size_of::<Signals>())?;
    // SAFETY: the mapping is aligned, large enough and all zero, and outlives the workers.
    let signals = unsafe { slice::from_raw_parts(shared.as_ptr().cast::<Signals>(), workers - 1) };
    let epoch = Instant::now();
    let mut setups = [ours.workers.into_iter(), theirs.workers.into_iter()];
    let mut posts = cpus[..workers].iter().map(|&cpu| Post {
        cpu,
        epoch,
        setups: setups.each_mut().map(Iterator::next),
    });
    let leader = posts.next().expect("a side has a worker");
    let followers = signals.iter().zip(posts).collect();

    let lead = || {
        let crew = Crew { signals, shapes };
        Ok(Pairs { against: theirs.name, times: crew.measure(&mut leader.take_up()?)? })
    };
    let pairs = start(followers, Box::new(lead));
    crew::run_on(&cpus)?;
    pairs
}

/// How many workers a side has.
#[derive(Clone, Copy)]
struct Shape {
    all: usize,
    timed: usize,
}

/// The followers, as the leader sees them. Dropping it dismisses them.
struct Crew<'a> {
    signals: &'a [Signals],
    shapes: [Shape; 2],
}

impl Crew<'_> {
    fn measure(&self, leader: &mut Worker) -> Result<Vec<[f64; 2]>> {
        let mut times = Vec::with_capacity(WANTED_PAIRS);
        let mut run_pair = |pair: u64| -> Result<_> {
            Ok(self.window(leader, 2 * pair)?.zip(self.window(leader, 2 * pair + 1)?))
        };
        for pair in 1..=WARM_UP_PAIRS {
            run_pair(pair)?;
        }
        let start = Instant::now();
        for pair in WARM_UP_PAIRS + 1.. {
            times.extend(run_pair(pair)?.map(<[f64; 2]>::from));
            if times.len() == WANTED_PAIRS || start.elapsed() > TIME_LIMIT {
                break;
            }
        }
        let kept = times.len();
        ensure!(kept >= FEWEST_PAIRS, "the machine is too busy: {kept} pairs of windows counted");
        Ok(times)
    }

    fn window(&self, leader: &mut Worker, window: u64) -> Result<Option<f64>> {
        let shape = self.shapes[window as usize % 2];
        let followers = &self.signals[..shape.all - 1];
        let mut ordered = Ok(());
        let order = || ordered = followers.iter().try_for_each(|follower| follower.order(window));
        let mut laps = vec![leader.run(window, order)];
        ordered?;
        for follower in followers {
            laps.push(follower.collect(window)?);
        }
        Ok(time_per_operation(&laps, shape.timed))
    }
}

impl Drop for Crew<'_> {
    fn drop(&mut self) {
        self.signals.iter().for_each(Signals::dismiss);
    }
}

/// The time of the first `timed` workers, if the window counts.
fn time_per_operation(laps: &[Lap], timed: usize) -> Option<f64> {
    let (starts, ends) = (laps.iter().map(|lap| lap.start), laps.iter().map(|lap| lap.end));
    let together = ends.clone().min()?.saturating_sub(starts.clone().max()?);
    let whole = ends.max()? - starts.min()?;
    let time: u64 = laps[..timed].iter().map(|lap| lap.end - lap.start).sum();
    let operations: u64 = laps[..timed].iter().map(|lap| lap.operations).sum();
    let counts = together as f64 >= LEAST_OVERLAP * whole as f64
        && laps.iter().all(|lap| lap.preemptions == 0)
        && operations > 0;
    counts.then(|| time as f64 / operations as f64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::each;

    fn lap(start: u64, operations: u64) -> Lap {
        Lap { start, end: start + 200, operations, preemptions: 0 }
    }

    #[test]
    fn a_window_counts_only_if_its_workers_ran_together() {
        assert_eq!(time_per_operation(&[lap(0, 30), lap(5, 10)], 2), Some(10.0));
        assert_eq!(time_per_operation(&[lap(0, 50), lap(5, 10)], 1), Some(4.0));
        assert_eq!(time_per_operation(&[lap(0, 30), lap(50, 10)], 2), None);
        assert_eq!(time_per_operation(&[lap(0, 30), lap(500, 10)], 1), None);
        assert_eq!(time_per_operation(&[lap(0, 0)], 1), None);
        let preempted = Lap { preemptions: 1, ..lap(0, 10) };
        assert_eq!(time_per_operation(&[lap(0, 30), preempted], 1), None);
    }

    #[test]
    fn a_follower_that_fails_ends_the_comparison() {
        if crew::allowed_cpus().unwrap().len() < 2 {
            return eprintln!("SKIPPED a failing follower: it needs two CPUs");
        }
        let side = || Side::new("failing", 2, |worker| each(move || assert_eq!(worker, 0)));
        let error = compare_in_processes(side(), side()).err().unwrap();
        assert_eq!(error.to_string(), "a worker stopped");
    }
}
