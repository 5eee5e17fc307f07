//! Calling a list's members in turn while they are quick, and in parallel otherwise.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::runtime::reentry::on_helpers_too;
use crate::sys::sync::lock;

/// A call that takes less gains nothing from a thread, which costs about this to start and to join.
const QUICK: Duration = Duration::from_micros(100);

/// Makes one kind of call to the members, and remembers how long that takes.
#[derive(Debug, Default)]
pub(super) struct FanOut {
    /// The longest region whose calls were quick. Relaxed: it is only a guess.
    quick_up_to: AtomicUsize,
}

impl FanOut {
    /// Runs `call`, which does not unwind, on every job for a region of `len` bytes. The results come
    /// in the order of the jobs.
    pub(super) fn each<J: Send, T: Send>(
        &self,
        jobs: Vec<J>,
        len: usize,
        call: impl Fn(J) -> T + Sync,
    ) -> Vec<T> {
        let allowance = QUICK * jobs.len() as u32;
        let (mut jobs, mut results) = (jobs.into_iter(), Vec::new());
        if len <= self.quick_up_to.load(Relaxed) {
            let start = Instant::now();
            while start.elapsed() <= allowance {
                let Some(job) = jobs.next() else { return results };
                results.push(call(job));
            }
            self.quick_up_to.fetch_min(len - 1, Relaxed);
        }
        let (helpers, is_whole) = (jobs.len().saturating_sub(1), results.is_empty());
        let (left, done) = (Mutex::new(jobs.enumerate()), Mutex::new(Vec::new()));
        let next = || lock(&left).next();
        // Where threads cannot be started, those that run take more jobs each.
        on_helpers_too(helpers, &|| {
            while let Some((place, job)) = next() {
                let (start, result) = (Instant::now(), call(job));
                let time = start.elapsed();
                lock(&done).push((place, time, result));
            }
        });
        let mut done = std::mem::take(&mut *lock(&done));
        if is_whole && done.iter().map(|(_, time, _)| time).sum::<Duration>() <= allowance {
            self.quick_up_to.fetch_max(len, Relaxed);
        }
        done.sort_unstable_by_key(|&(place, ..)| place);
        results.extend(done.into_iter().map(|(.., result)| result));
        results
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn after_one_slow_call_the_rest_run_in_parallel() {
        let fan_out = FanOut::default();
        // On a busy machine a quick call can seem slow, but not every time.
        while fan_out.quick_up_to.load(Relaxed) != 100 {
            fan_out.each(vec![(); 4], 100, drop);
        }

        let the_rest = Barrier::new(3);
        let slow = |job| match job {
            0 => (thread::sleep(5 * QUICK), job).1,
            _ => (the_rest.wait(), job).1,
        };
        assert_eq!(fan_out.each(vec![0, 1, 2, 3], 50, slow), [0, 1, 2, 3]);
        assert_eq!(fan_out.quick_up_to.load(Relaxed), 49);
    }
}
